import { isIPv4 } from 'node:net';
import { checkOptions, outOfRange, wrongType } from '../base/arguments.js';
import { linkRange } from './addresses.js';
import { isNameEntry, parseNameEntry } from './host-names.js';

/**
 * Entries are IPv4 addresses or CIDR ranges, with an optional port: '10.1.0.0/16', '10.1.2.3:5432'.
 * The longest prefix that matches decides, then an entry with a port, then `deny`.
 */
export interface NetworkOptions {
  /**
   * Opens what is closed by default or by a wider `deny`. By itself it closes nothing. It also takes host
   * names, such as 'pypi.org', '*.example.com' or 'github.com:443', which open the public addresses that
   * they resolve to when `deny` closes everything.
   */
  allow?: string[];
  /** '0.0.0.0/0' closes all that `allow` does not name, DNS included. It takes no host names. */
  deny?: string[];
  /** Name servers to ask instead of the host's, about any name at all. An empty list turns DNS off. */
  dns?: string[];
}

/** Nothing leaves, DNS included. Lookups get "no such name", since musl would wait out `dns: []`. */
export const closedNetwork: NetworkOptions = Object.freeze({
  deny: Object.freeze(['0.0.0.0/0']) as string[],
});

export interface Destination {
  /** The first address of the range, as an unsigned number. */
  base: number;
  prefix: number;
  port: number | undefined;
}

/** No option opens these: they would lead to the namespace itself or to siblings. */
export const neverReachable: readonly string[] = ['0.0.0.0/8', '127.0.0.0/8', '169.254.0.0/30', linkRange];

const maxEntries = 1024;
const maxServers = 8;

export function checkNetworkOptions(value: unknown): NetworkOptions {
  const { allow, deny, dns } = checkOptions('network', value as NetworkOptions, ['allow', 'deny', 'dns']);
  const checked: NetworkOptions = {};
  if (allow !== undefined) checked.allow = checkList('network.allow', allow, maxEntries, checkAllowed);
  if (deny !== undefined) checked.deny = checkList('network.deny', deny, maxEntries, checkDenied);
  if (dns !== undefined) checked.dns = checkList('network.dns', dns, maxServers, checkServer);
  if (checked.dns?.length === 0 && checked.allow?.some(isNameEntry)) {
    throw outOfRange('network.dns', 'left out or name a server, since network.allow has host names', dns);
  }
  return checked;
}

export function parseDestination(value: unknown, name = 'destination'): Destination {
  const expected = "an IPv4 address or range with an optional port, such as '10.1.0.0/16' or '10.1.2.3:443'";
  if (typeof value !== 'string') throw wrongType(name, expected, value);
  const [, address = '', prefixText = '32', portText] =
    /^([\d.]{7,15})(?:\/(\d\d?))?(?::(\d{1,5}))?$/.exec(value) ?? [];
  const prefix = Number(prefixText);
  const port = portText === undefined ? undefined : Number(portText);
  if (!isIPv4(address) || prefix > 32 || port === 0 || (port ?? 0) > 65535) {
    throw outOfRange(name, `${expected} (IPv6 is not supported)`, value);
  }
  const base = address.split('.').reduce((sum, part) => sum * 256 + Number(part), 0);
  // Rounding '10.1.2.3/8' down would open far more than its author may have meant.
  if (base !== firstAddress(base, prefix)) {
    const range = formatRange({ base: firstAddress(base, prefix), prefix, port });
    throw outOfRange(name, `one address, or a range given by its first address such as '${range}'`, value);
  }
  return { base, prefix, port };
}

export function formatRange({ base, prefix }: Destination): string {
  const address = [24, 16, 8, 0].map((shift) => (base >>> shift) & 255).join('.');
  return prefix === 32 ? address : `${address}/${prefix}`;
}

export function contains({ base, prefix }: Destination, address: number): boolean {
  return firstAddress(address, prefix) === base;
}

function firstAddress(address: number, prefix: number): number {
  return address - (address % 2 ** (32 - prefix));
}

function checkList(
  name: string,
  list: unknown,
  max: number,
  check: (name: string, entry: unknown) => string,
): string[] {
  if (!Array.isArray(list)) throw wrongType(name, 'an array of strings', list);
  if (list.length > max) throw outOfRange(name, `a list of at most ${max} entries`, list);
  return [...new Set(Array.from(list, (entry, index) => check(`${name}[${index}]`, entry)))];
}

function checkDestination(name: string, entry: unknown): string {
  const destination = parseDestination(entry, name);
  return formatRange(destination) + (destination.port ? `:${destination.port}` : '');
}

function checkDenied(name: string, entry: unknown): string {
  if (!isNameEntry(entry) && !isUrl(entry)) return checkDestination(name, entry);
  const expected =
    'an IPv4 address or range (a guest can reach a host without looking up its name, ' +
    "so deny '0.0.0.0/0' and allow the host names that it needs)";
  throw outOfRange(name, expected, entry);
}

function isUrl(entry: unknown): entry is string {
  return typeof entry === 'string' && entry.includes('://');
}

function checkAllowed(name: string, entry: unknown): string {
  if (isUrl(entry))
    throw outOfRange(name, "a host without a scheme or a path, such as 'pypi.org:443'", entry);
  if (isNameEntry(entry)) {
    const { pattern, port } = parseNameEntry(entry, name);
    return port ? `${pattern}:${port}` : pattern;
  }
  const { base, prefix } = parseDestination(entry, name);
  for (const range of neverReachable) {
    const closed = parseDestination(range);
    if (prefix >= closed.prefix && contains(closed, base)) {
      const expected = `outside ${range}, which a guest never reaches (for the host, name another of its addresses)`;
      throw outOfRange(name, expected, entry);
    }
  }
  return checkDestination(name, entry);
}

function checkServer(name: string, entry: unknown): string {
  if (typeof entry === 'string' && isIPv4(entry)) return entry;
  throw (typeof entry === 'string' ? outOfRange : wrongType)(name, 'an IPv4 address', entry);
}
