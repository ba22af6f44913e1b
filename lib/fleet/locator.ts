import { setTimeout as sleep } from 'node:timers/promises';
import { VmforkError } from '../base/errors.js';
import { isId } from '../base/ids.js';
import { throwIfAborted } from '../base/waiting.js';
import type { Membership } from './membership.js';
import { notOwner } from './owner.js';
import type { Peers, Target } from './peers.js';
import { isUnavailable, type Queries } from './tables/database.js';
import { getSandbox, idOfName, type SandboxRow } from './tables/sandboxes.js';

export interface LocatorParts {
  db: Queries;
  membership: Pick<Membership, 'id' | 'checkDatabase'>;
  peers: Peers;
  isHere(id: string): boolean;
  targetOf(host: string): Promise<Target>;
}

export interface Visit<Result> {
  atOwner(target: Target): Promise<Result>;
  /** For one that is paused or has ended. Giving `again` has it looked for once more. */
  withoutOwner(row: SandboxRow): Promise<Result | typeof again>;
}

export const again: unique symbol = Symbol('again');

const maxRemembered = 65_536;
const maxMisses = 5;
const firstDelayMs = 10;
const maxLooks = 16;
const searchTimeoutMs = 2000;

/** Finds a sandbox's owner. What it remembers is only a hint, since a host refuses a sandbox that is not its own. */
export class Locator {
  readonly #parts: LocatorParts;
  readonly #owners = new Map<string, string>();

  constructor(parts: LocatorParts) {
    this.#parts = parts;
  }

  /** A whole id needs no database. */
  async idOf(word: string): Promise<string> {
    if (isId('vm', word)) return word;
    this.#parts.membership.checkDatabase();
    return (await idOfName(this.#parts.db, word)) ?? Promise.reject(noSuchVm(word));
  }

  async row(id: string): Promise<SandboxRow> {
    this.#parts.membership.checkDatabase();
    return (await getSandbox(this.#parts.db, id)) ?? Promise.reject(noSuchVm(id));
  }

  remember(id: string, host: string): void {
    this.#owners.set(id, host);
    if (this.#owners.size > maxRemembered) this.#owners.delete(this.#owners.keys().next().value as string);
  }

  async visit<Result>(
    id: string,
    signal: AbortSignal,
    { atOwner, withoutOwner }: Visit<Result>,
  ): Promise<Result> {
    let host = this.#hint(id);
    for (let [looks, misses] = [0, 0]; looks < maxLooks; looks++, host = undefined) {
      throwIfAborted(signal);
      const found = host ?? (await this.#lookUp(id));
      if (typeof found !== 'string') {
        const result = await withoutOwner(found);
        if (result !== again) return result;
        continue;
      }
      this.remember(id, found);
      try {
        return await atOwner(await this.#parts.targetOf(found));
      } catch (error) {
        const { unstarted, vm } = error as VmforkError;
        if (!unstarted) throw error;
        this.#owners.delete(id);
        if (host !== undefined) continue;
        // A host that the database names is worth another try only if it answered.
        if (vm === undefined || ++misses === maxMisses) throw error;
        await sleep(firstDelayMs * 2 ** misses);
      }
    }
    throw notOwner(id);
  }

  #hint(id: string): string | undefined {
    const { membership, peers, isHere } = this.#parts;
    if (isHere(id)) return membership.id;
    const host = this.#owners.get(id);
    return host !== undefined && peers.has(host) ? host : undefined;
  }

  /** Gives its owner, or else its row. While the database is away, every host is asked. */
  async #lookUp(id: string): Promise<string | SandboxRow> {
    const { membership, peers, isHere } = this.#parts;
    try {
      const row = await this.row(id);
      return row.host ?? row;
    } catch (error) {
      if (!isUnavailable(error)) throw error;
      if (isHere(id)) return membership.id;
      const claims = peers
        .askAll(membership.id, 'owns', { id }, searchTimeoutMs)
        .map((asking) => asking.then(({ id, answer }) => (answer?.owns ? id : Promise.reject(error))));
      return Promise.any(claims).catch(() => Promise.reject(error));
    }
  }
}

function noSuchVm(word: string): VmforkError {
  return new VmforkError(
    'NOT_FOUND',
    `The fleet has no VM ${JSON.stringify(word)}. Give its name or its whole id.`,
  );
}
