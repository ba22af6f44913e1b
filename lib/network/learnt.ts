import { isIPv4 } from 'node:net';
import { wrongType } from '../base/arguments.js';
import { anyPort, type Policy } from './policy.js';

export interface LearntAddress {
  /** What the guest asked for, in lower case and without a final dot. */
  readonly name: string;
  readonly address: string;
}

/** The answers that a guest has had, and may still hold. Plain frozen data. */
export type LearntAddresses = readonly LearntAddress[];

/** An address, or an address and a port, written as an element of an nft set. */
export type Opening = string;

interface Lookup {
  pair: LearntAddress;
  ports: readonly number[];
}

/** An address that is open on several ports counts once for each. */
const maxOpenings = 4096;
const maxOtherLookups = 1024;

/**
 * One guest's latest answers. Those that open nothing are kept too, apart, because later rules may allow
 * a name whose address the guest still holds.
 */
export class Lookups {
  readonly #policy: Policy;
  /** Both have their oldest first. */
  readonly #opening = new Map<string, Lookup>();
  readonly #other = new Map<string, Lookup>();
  #openings = 0;
  #list: LearntAddresses | undefined;

  constructor(policy: Policy, pairs: LearntAddresses = []) {
    this.#policy = policy;
    this.add(pairs);
  }

  /** Gives what these pairs open. */
  add(pairs: LearntAddresses): Opening[] {
    return pairs.flatMap(({ name, address }) => {
      const lookup = {
        pair: Object.freeze({ name, address }),
        ports: this.#policy.portsOpened(name, address),
      };
      this.#keep(`${name} ${address}`, lookup);
      return openingsOf(lookup);
    });
  }

  list(): LearntAddresses {
    this.#list ??= Object.freeze(
      [...this.#other.values(), ...this.#opening.values()].map(({ pair }) => pair),
    );
    return this.#list;
  }

  openings(): Set<Opening> {
    return new Set([...this.#opening.values()].flatMap(openingsOf));
  }

  #keep(key: string, lookup: Lookup): void {
    this.#list = undefined;
    const kept = lookup.ports.length > 0 ? this.#opening : this.#other;
    if (!kept.delete(key)) this.#openings += lookup.ports.length;
    kept.set(key, lookup);
    for (const [oldest, { ports }] of kept) {
      if (this.#openings <= maxOpenings && this.#other.size <= maxOtherLookups) break;
      kept.delete(oldest);
      this.#openings -= ports.length;
    }
  }
}

export function opening(address: string, port: number): Opening {
  return port === anyPort ? address : `${address} . ${port}`;
}

function openingsOf({ pair, ports }: Lookup): Opening[] {
  return ports.map((port) => opening(pair.address, port));
}

/** Addresses end up in nft's input. */
export function checkLearnt(addresses: LearntAddresses): LearntAddresses {
  const isPair = (pair: Partial<LearntAddress> | undefined): boolean =>
    typeof pair?.name === 'string' && typeof pair.address === 'string' && isIPv4(pair.address);
  if (Array.isArray(addresses) && addresses.every(isPair)) return addresses;
  throw wrongType('addresses', 'what learnt() gave', addresses);
}
