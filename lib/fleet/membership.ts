import { newId } from '../base/ids.js';
import type { Peers } from './peers.js';
import { type Queries, unavailable } from './tables/database.js';
import { join, type Member, renew } from './tables/hosts.js';

/** Fractions of the lease. A host checks each tick, so it is fenced by 0.8, before others may declare it dead. */
export const timing = { tick: 0.1, stale: 0.4, doubt: 0.5, poll: 0.2 } as const;

/** This host's lease, by its own monotonic clock. */
export class Membership {
  readonly leaseMs: number;
  /** It changes when the host was declared dead, which ends all that it owned. */
  id: string = newId('host');
  readonly #db: Queries;
  readonly #describe: () => Omit<Member, 'id'>;
  #hasJoined = false;
  #renewedAt = Number.NEGATIVE_INFINITY;
  #steadySince: number | undefined;

  /** `db` must be a connection of its own, so that no request delays a renewal. */
  constructor(db: Queries, leaseMs: number, describe: () => Omit<Member, 'id'>) {
    this.#db = db;
    this.leaseMs = leaseMs;
    this.#describe = describe;
  }

  /** For how long it has reached the database without a break. */
  get steadyMs(): number {
    const isStale = this.#ageMs > timing.stale * this.leaseMs;
    return isStale || this.#steadySince === undefined ? 0 : performance.now() - this.#steadySince;
  }

  /** After an outage of the database, every host gets a whole lease to come back. */
  get mayJudgeOthers(): boolean {
    return this.steadyMs > this.leaseMs;
  }

  /** Fails at once where a query would wait for its time limit. */
  checkDatabase(): void {
    if (this.#ageMs > timing.doubt * this.leaseMs)
      throw unavailable(`this host has not reached it for ${Math.round(this.#ageMs / 1000)} s`);
  }

  /** Renews the lease, or joins. Gives false on learning that it was declared dead, and joins again next time. */
  async renew(): Promise<boolean> {
    const [sentAt, wasSteady, member] = [performance.now(), this.steadyMs > 0, this.#describe()];
    try {
      if (!this.#hasJoined) {
        // An earlier try may have committed.
        this.id = newId('host');
        await join(this.#db, { ...member, id: this.id }, this.leaseMs);
        this.#hasJoined = true;
      } else if (!(await renew(this.#db, this.id, member.availableMiB, this.leaseMs))) {
        [this.id, this.#hasJoined, this.#steadySince] = [newId('host'), false, undefined];
        return false;
      }
    } catch (error) {
      this.#steadySince = undefined;
      throw error;
    }
    this.#renewedAt = sentAt;
    if (!wasSteady) this.#steadySince = performance.now();
    return true;
  }

  /**
   * Whether others may soon call this host's sandboxes lost. That is so unless the lease is fresh, or the
   * database is down for all: most hosts answer, and none has had it for long enough to judge.
   */
  async isCutOff(peers: Peers): Promise<boolean> {
    const isFresh = (): boolean => this.#ageMs < timing.doubt * this.leaseMs;
    if (isFresh()) return false;
    const polled = await Promise.all(peers.askAll(this.id, 'status', {}, timing.poll * this.leaseMs));
    const answers = polled.flatMap(({ answer }) => answer ?? []);
    const isMajority = 2 * (answers.length + 1) > polled.length + 1;
    const isOutage = isMajority && answers.every(({ steadyMs }) => steadyMs < timing.doubt * this.leaseMs);
    return !isOutage && !isFresh();
  }

  get #ageMs(): number {
    return performance.now() - this.#renewedAt;
  }
}
