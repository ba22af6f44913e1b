import { isNameEntry, parseNameEntry, patternsCovering } from './host-names.js';
import {
  contains,
  type Destination,
  type NetworkOptions,
  neverReachable,
  parseDestination,
} from './options.js';

export interface Rule extends Destination {
  allows: boolean;
}

/** Stands for every port, and for protocols that have none. */
export const anyPort = 0;

const closedByDefault: readonly Destination[] = [
  '10.0.0.0/8',
  '172.16.0.0/12',
  '192.168.0.0/16',
  '100.64.0.0/10', // carrier-grade NAT
  '169.254.0.0/16', // link-local
  '192.0.0.0/24', // protocol assignments
  '198.18.0.0/15', // benchmarking
  '224.0.0.0/4', // multicast
  '240.0.0.0/4', // reserved, and broadcast
  // Clouds' metadata and credential services are listed singly, so that allowing a range leaves them closed.
  '169.254.169.254',
  '169.254.170.2',
  '169.254.170.23',
  '100.100.100.200',
  '168.63.129.16',
  '192.0.0.192',
].map((entry) => parseDestination(entry));
const alwaysClosed = [...closedByDefault, ...neverReachable.map((entry) => parseDestination(entry))];

/** What checked options mean. rules.ts says the same to the kernel. */
export class Policy {
  /** The first match decides. */
  readonly rules: readonly Rule[];
  /** What no name opens: the defaults, and each `deny` that is narrower than everything. */
  readonly closedToNames: readonly Destination[];
  /** Ports that are denied at every address. Only a name with that port opens one. */
  readonly closedPorts: readonly number[];
  /** Without a denial of everything, or of a whole port, a name has nothing to open. */
  readonly opensByName: boolean;
  readonly hasDns: boolean;
  readonly #relaysAnyName: boolean;
  readonly #portsByPattern = new Map<string, number[]>();

  constructor({ allow = [], deny = [], dns }: NetworkOptions) {
    const denied = deny.map((entry) => parseDestination(entry));
    const allowed = allow.filter((entry) => !isNameEntry(entry)).map((entry) => parseDestination(entry));
    for (const { pattern, port = anyPort } of allow
      .filter(isNameEntry)
      .map((entry) => parseNameEntry(entry))) {
      this.#portsByPattern.set(pattern, [...(this.#portsByPattern.get(pattern) ?? []), port]);
    }

    // The sort is stable, so among equals `deny` beats `allow`, which beats a default.
    const rank = ({ prefix, port }: Rule): number => prefix * 2 + (port ? 1 : 0);
    this.rules = [
      ...denied.map((range) => ({ ...range, allows: false })),
      ...allowed.map((range) => ({ ...range, allows: true })),
      ...closedByDefault.map((range) => ({ ...range, allows: false })),
    ].sort((a, b) => rank(b) - rank(a));

    const ports = [...new Set(denied.map(({ port }) => port))];
    const blanket = new Set(
      ports.flatMap((port) => blanketOf(denied.filter((range) => range.port === port))),
    );
    const blanketPorts = new Set(Array.from(blanket, ({ port = anyPort }) => port));
    this.closedToNames = [...denied.filter((range) => !blanket.has(range)), ...closedByDefault];
    this.closedPorts = [...blanketPorts].filter((port) => port !== anyPort);
    this.opensByName = blanket.size > 0 && this.#portsByPattern.size > 0;
    this.hasDns = dns?.length !== 0;
    this.#relaysAnyName = dns !== undefined || !blanketPorts.has(anyPort);
  }

  /** Whether a query for the name may leave. */
  relays(name: string): boolean {
    return this.hasDns && (this.#relaysAnyName || this.#portsOf(name).length > 0);
  }

  /** The ports that open when `name` resolves to `address`. */
  portsOpened(name: string, address: string): number[] {
    const ports = this.opensByName ? this.#portsOf(name) : [];
    if (ports.length === 0) return ports;
    const { base } = parseDestination(address);
    return alwaysClosed.some((range) => contains(range, base)) ? [] : ports;
  }

  /** The rule for addresses that decides a TCP or UDP destination, if one does. */
  ruleFor(address: number, port: number): Rule | undefined {
    return this.rules.find((rule) => matches(rule, address, port));
  }

  /** Whether a destination is open, given the ports that names have opened at its address. */
  admitsByName(address: number, port: number, opened: (port: number) => boolean): boolean {
    const isOpened = opened(port) || (opened(anyPort) && !this.closedPorts.includes(port));
    return isOpened && !this.closedToNames.some((range) => matches(range, address, port));
  }

  #portsOf(name: string): number[] {
    return [...new Set(patternsCovering(name).flatMap((pattern) => this.#portsByPattern.get(pattern) ?? []))];
  }
}

function matches(range: Destination, address: number, port: number): boolean {
  return contains(range, address) && (range.port ?? port) === port;
}

/** The widest of the ranges, if with the defaults they leave no address open. Otherwise none. */
function blanketOf(ranges: readonly Destination[]): Destination[] {
  const widest: Destination[] = [];
  let end = 0;
  for (const range of [...ranges, ...alwaysClosed].sort((a, b) => a.base - b.base || a.prefix - b.prefix)) {
    if (range.base > end) return [];
    if (range.base < end) continue;
    end += 2 ** (32 - range.prefix);
    if (!alwaysClosed.includes(range)) widest.push(range);
  }
  return end === 2 ** 32 ? widest : [];
}
