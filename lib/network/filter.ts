import { setTimeout as sleep } from 'node:timers/promises';
import { reporting } from '../base/diagnostics.js';
import type { Scope } from '../base/scope.js';
import { abortable, ended, optional, Semaphore, throwIfAborted } from '../base/waiting.js';
import { type Link, linkPrefix } from './addresses.js';
import { listConnections, resetConnections } from './connections.js';
import { DnsRelay, type RelayPorts } from './dns-relay.js';
import { hostNameServers } from './dns-servers.js';
import { type LearntAddresses, Lookups, type Opening, opening } from './learnt.js';
import {
  closedNetwork,
  contains,
  type Destination,
  type NetworkOptions,
  parseDestination,
} from './options.js';
import { Policy } from './policy.js';
import { type Connection, namedSets, namespaceRules } from './rules.js';
import { ip, nft, runInside, runOnHost } from './tools.js';

/** The least time between two runs of nft that a guest causes. */
const refillPauseMs = 100;

/** Keeps one namespace's rules, and its DNS relay, in step with the options and with the guest's lookups. */
export class Filter {
  readonly #path: string;
  readonly #link: Link;
  readonly #scope: Scope;
  readonly #relay: DnsRelay;
  readonly #turns = new Semaphore(1);
  #ports: RelayPorts = { udp: 0, tcp: 0 };
  #policy = new Policy(closedNetwork);
  #lookups = new Lookups(this.#policy);
  /** What the kernel's sets hold. */
  #opened = new Set<Opening>();
  #generation = 0;
  #hasTrusted = false;
  /** Lookups wait for this, or they would be missing from the rules that are being loaded. */
  #change: Promise<void> | undefined;
  /** A refill that has not begun, and so will take in what is added now. */
  #nextRefill: Promise<void> | undefined;
  #lastRefill = Number.NEGATIVE_INFINITY;

  constructor(path: string, link: Link, scope: Scope) {
    this.#path = path;
    this.#link = link;
    this.#scope = scope;
    this.#relay = new DnsRelay(link.trustedSource, (addresses) => this.learn(addresses));
  }

  async start(options: NetworkOptions, signal: AbortSignal | undefined): Promise<void> {
    this.#ports = await this.#relay.listen(this.#link.hostAddress);
    await this.#apply(new Policy(options), options.dns ?? (await hostNameServers()), [], signal);
  }

  update(options: NetworkOptions, signal: AbortSignal): Promise<void> {
    return this.#turns.run(async () => {
      const servers = options.dns ?? (await hostNameServers());
      const hostRanges = this.#hasTrusted ? await listHostRanges(signal) : [];
      throwIfAborted(signal);
      // From here no signal applies: an nft that is stopped may or may not have made the change.
      const change = this.#replace(new Policy(options), servers, hostRanges);
      this.#change = ended(change).then(() => {
        this.#change = undefined;
      });
      await change;
      await this.#resetForbidden(hostRanges).catch(reporting("resetting a guest's connections"));
    }, signal);
  }

  learnt(): LearntAddresses {
    return this.#lookups.list();
  }

  /** Resolves when the guest can connect to those that the rules allow. */
  async learn(addresses: LearntAddresses, signal?: AbortSignal): Promise<void> {
    while (this.#change) await abortable(this.#change, signal);
    const needed = this.#lookups.add(addresses);
    if (needed.every((element) => this.#opened.has(element))) return;
    this.#nextRefill ??= optional(this.#scope.run(undefined, (closing) => this.#refill(closing)));
    await abortable(this.#nextRefill, signal);
  }

  closeRelay(): void {
    this.#relay.close();
  }

  async #replace(policy: Policy, servers: readonly string[], hostRanges: Destination[]): Promise<void> {
    try {
      await this.#apply(policy, servers, hostRanges);
    } catch (error) {
      // An nft that was killed or late may have made the change all the same.
      await this.#load(this.#policy, hostRanges, this.#opened).catch(reporting("restoring a VM's rules"));
      throw error;
    }
  }

  async #apply(
    policy: Policy,
    servers: readonly string[],
    hostRanges: Destination[],
    signal?: AbortSignal,
  ): Promise<void> {
    const lookups = new Lookups(policy, this.#lookups.list());
    const openings = lookups.openings();
    await this.#load(policy, hostRanges, openings, signal);
    this.#policy = policy;
    this.#lookups = lookups;
    this.#opened = openings;
    this.#relay.use(policy, servers);
  }

  async #load(
    policy: Policy,
    hostRanges: Destination[],
    openings: Set<Opening>,
    signal?: AbortSignal,
  ): Promise<void> {
    this.#hasTrusted ||= policy.rules.some(({ allows, prefix }) => allows && prefix === 32);
    const ruleset = {
      link: this.#link,
      relay: this.#ports,
      policy,
      generation: ++this.#generation,
      hostRanges,
    };
    await runInside(this.#path, nft, ['-f', '-'], { input: namespaceRules(ruleset, openings), signal });
  }

  async #refill(signal: AbortSignal): Promise<void> {
    // Even with no pause due, this lets the caller note the refill before it begins.
    const pause = Math.max(0, this.#lastRefill + refillPauseMs - performance.now());
    await ended(sleep(pause, undefined, { signal }));
    await this.#turns.run(async () => {
      this.#nextRefill = undefined;
      this.#lastRefill = performance.now();
      const openings = this.#lookups.openings();
      // What is about to go must not pass for open meanwhile.
      this.#opened = new Set([...this.#opened].filter((element) => openings.has(element)));
      await runInside(this.#path, nft, ['-f', '-'], { input: namedSets(openings), signal });
      this.#opened = openings;
    }, signal);
  }

  async #resetForbidden(hostRanges: Destination[]): Promise<void> {
    const isAllowed = ({ address, port }: Connection): boolean => {
      const { base } = parseDestination(address);
      const rule = this.#policy.ruleFor(base, port);
      if (rule?.allows && rule.prefix === 32) return true;
      if (hostRanges.some((range) => contains(range, base))) return false;
      if (rule?.allows ?? true) return true;
      return this.#policy.admitsByName(base, port, (port) => this.#opened.has(opening(address, port)));
    };
    const forbidden = (await listConnections(this.#path)).filter((connection) => !isAllowed(connection));
    await resetConnections(this.#path, this.#link, forbidden);
  }
}

/** The addresses at which the host takes packets as its own, but for those of VMs' links. */
async function listHostRanges(signal: AbortSignal): Promise<Destination[]> {
  const listing = await runOnHost(ip, ['-json', '-4', 'route', 'show', 'table', 'local'], { signal });
  return (JSON.parse(listing) as { dst: string; dev?: string }[])
    .filter(({ dev }) => !dev?.startsWith(linkPrefix))
    .map(({ dst }) => parseDestination(dst === 'default' ? '0.0.0.0/0' : dst));
}
