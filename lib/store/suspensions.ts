import { attemptAll } from '../base/diagnostics.js';
import { closedError, VmforkError } from '../base/errors.js';
import { isLeaseAlive, type StoreContext } from './context.js';
import type { SuspendedRow } from './database/suspended.js';
import type { Keeper } from './keeper.js';
import { checkLinkedDrives } from './linked-drives.js';
import { noSuchSnapshot, type OpenStates } from './open-states.js';
import type { SavedState } from './saved-state.js';
import type { Json } from './values.js';

/** The sole right to wake a suspended VM. Closing it gives the right back, unless it was committed. */
export interface Claim extends AsyncDisposable {
  readonly vm: string;
  /** Closed with the claim. */
  readonly state: SavedState;
  readonly info: Json;
  /**
   * Durably ends the suspension. The files stay until the state's last handle is closed, so a VM that holds
   * one suspends again by writing only what has changed.
   */
  commit(): Promise<void>;
  close(): Promise<void>;
}

export class Suspensions {
  readonly #context: StoreContext;
  readonly #states: OpenStates;
  readonly #keeper: Keeper;

  constructor(context: StoreContext, states: OpenStates, keeper: Keeper) {
    this.#context = context;
    this.#states = states;
    this.#keeper = keeper;
  }

  async claim(idOrName: string, signal: AbortSignal): Promise<Claim> {
    const { database, activity, lease } = this.#context;
    let row: SuspendedRow;
    do row = await this.#findUnclaimed(idOrName);
    while (!(await database.callNow('setClaim', row, lease)));
    const claimed = { ...row, claim: lease };
    const giveBack = async (): Promise<void> => void (await database.callNow('setClaim', claimed, null));

    let state: SavedState | undefined;
    try {
      state = await this.#states.acquire(row.state, signal);
      if (!state) throw noSuchSnapshot(row.state);
      await checkLinkedDrives(state.linked);
    } catch (error) {
      await Promise.allSettled([state?.close(), giveBack()]);
      throw error;
    }

    const held = state;
    let isCommitted = false;
    let closed: Promise<void> | undefined;
    const commit = (): Promise<void> =>
      activity.finish(async () => {
        if (closed) throw closedError('claim');
        await database.callNow('markWoken', claimed);
        isCommitted = true;
        held.onFreed(
          () => activity.isClosed || activity.finish(() => this.#remove({ ...claimed, woken: 1 })),
        );
      });
    const close = (): Promise<void> =>
      (closed ??= attemptAll('closing a claim', [
        isCommitted || activity.isClosed || giveBack(),
        held.close(),
      ]));
    return {
      vm: row.vm,
      state,
      info: JSON.parse(row.info) as Json,
      commit,
      close,
      [Symbol.asyncDispose]: close,
    };
  }

  async discard(idOrName: string): Promise<void> {
    while (!(await this.#remove(await this.#findUnclaimed(idOrName))));
  }

  /** Frees the states that VMs woke from in processes that have ended. Gives the bytes. */
  async removeWoken({ dryRun = false, ownToo = false }): Promise<number> {
    let bytes = 0;
    for (const row of await this.#context.database.callNow('suspendedRows', 1)) {
      const isOwn = row.claim === this.#context.lease;
      if (isOwn ? !ownToo : await isLeaseAlive(this.#context, row.claim as string)) continue;
      if (dryRun || (await this.#remove(row))) bytes += row.ownBytes;
    }
    return bytes;
  }

  async #remove(row: SuspendedRow): Promise<boolean> {
    const removal = await this.#context.database.callNow('removeSuspended', row);
    await this.#keeper.tidyAfter(removal);
    return removal.found;
  }

  async #findUnclaimed(idOrName: string): Promise<SuspendedRow> {
    const row = await this.#context.database.callNow('findSuspended', idOrName);
    if (row.claim === null || !(await isLeaseAlive(this.#context, row.claim))) return row;
    const where = row.claim === this.#context.lease ? 'this' : 'another';
    throw new VmforkError('INVALID_STATE', `The VM ${row.vm} is being woken by ${where} process.`, {
      vm: row.vm,
    });
  }
}
