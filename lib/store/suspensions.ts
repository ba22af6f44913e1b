import { attemptAll } from '../base/diagnostics.js';
import { closedError, unless, VmforkError } from '../base/errors.js';
import type { Scope } from '../base/scope.js';
import { ended, type WaitOptions, withTimeout } from '../base/waiting.js';
import type { Scratch } from './blobs/scratch.js';
import type { Catalog } from './catalog/catalog.js';
import type { Suspension } from './catalog/records.js';
import { noSuchSnapshot, type OpenStates } from './open-states.js';
import type { SavedState } from './saved-state.js';
import type { StateWriter } from './state-writer.js';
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
  commit(options?: WaitOptions): Promise<void>;
  close(): Promise<void>;
}

type Signal = AbortSignal | undefined;

/** After this, a clean-up goes on in the background, so that another process's lock cannot hold up a kill. */
const maxCleanUpWaitMs = 1000;

export class Suspensions {
  readonly #scope: Scope;
  readonly #catalog: Catalog;
  readonly #scratch: Scratch;
  readonly #states: OpenStates;
  readonly #writer: StateWriter;
  /** The VMs that this process is waking. Any other claim of its own is one that it has yet to give back. */
  readonly #waking = new Set<string>();

  constructor(scope: Scope, catalog: Catalog, scratch: Scratch, states: OpenStates, writer: StateWriter) {
    this.#scope = scope;
    this.#catalog = catalog;
    this.#scratch = scratch;
    this.#states = states;
    this.#writer = writer;
  }

  async claim(idOrName: string, signal: AbortSignal): Promise<Claim> {
    const { lease } = this.#scratch;
    const found = await this.#take(idOrName, (each) => this.#catalog.setClaim(each, lease, signal), signal);
    const claimed = { ...found, claim: lease };
    let state: SavedState | undefined;
    let isCommitted = false;
    let closed: Promise<void> | undefined;

    const giveBack = (): Promise<void> | undefined => {
      if (isCommitted) return undefined;
      this.#waking.delete(claimed.vm);
      return this.#cleanUp('giving a claim back', (signal) => this.#catalog.setClaim(claimed, null, signal));
    };
    const close = (): Promise<void> =>
      (closed ??= attemptAll('closing a claim', [giveBack(), state?.close()]));
    const commit = ({ signal }: WaitOptions = {}): Promise<void> =>
      this.#scope.run(signal, async (signal) => {
        if (closed || !state) throw closedError('claim');
        await using held = state.clone();
        await this.#catalog.markWoken(claimed, signal);
        isCommitted = true;
        this.#waking.delete(claimed.vm);
        const woken = { ...claimed, isWoken: true };
        held.onFreed(() =>
          this.#cleanUp("freeing a woken VM's state", (signal) => this.#remove(woken, signal)),
        );
      });

    try {
      state = await this.#states.acquire(claimed.state, signal);
      if (!state) throw noSuchSnapshot(claimed.state);
      await state.checkPlainDrives(signal);
      return { vm: claimed.vm, state, info: claimed.info, commit, close, [Symbol.asyncDispose]: close };
    } catch (error) {
      await close();
      throw error;
    }
  }

  async discard(idOrName: string, signal: Signal): Promise<void> {
    const { vm } = await this.#take(idOrName, (found) => this.#remove(found, signal), signal);
    this.#waking.delete(vm);
  }

  /** Frees the states that VMs woke from in processes that have ended. Gives the bytes. */
  async removeWoken({ dryRun = false, ownToo = false }, signal: Signal): Promise<number> {
    let bytes = 0;
    for (const woken of await this.#catalog.listWoken(signal)) {
      const isOwn = woken.claim === this.#scratch.lease;
      if (isOwn ? !ownToo : await this.#scratch.isAlive(woken.claim as string)) continue;
      if (dryRun || (await this.#remove(woken, signal))) bytes += woken.ownBytes;
    }
    return bytes;
  }

  /** Applies `change` to a suspension that nobody has claimed, and leaves its VM in `#waking`. */
  async #take(
    idOrName: string,
    change: (found: Suspension) => Promise<boolean>,
    signal: Signal,
  ): Promise<Suspension> {
    for (;;) {
      const found = await this.#catalog.findSuspended(idOrName, signal);
      const { vm, claim } = found;
      if (claim !== null && claim !== this.#scratch.lease && (await this.#scratch.isAlive(claim)))
        throw beingWoken(vm, 'another');
      if (this.#waking.has(vm)) throw beingWoken(vm, 'this');
      this.#waking.add(vm);
      let isTaken = false;
      try {
        isTaken = await change(found);
        if (isTaken) return found;
      } finally {
        if (!isTaken) this.#waking.delete(vm);
      }
    }
  }

  async #remove(suspension: Suspension, signal: Signal): Promise<boolean> {
    const removal = await this.#catalog.removeSuspended(suspension, signal);
    await this.#writer.tidyAfter(removal);
    return removal.found;
  }

  /** What the store's closing cuts short lapses with this process's lease. */
  async #cleanUp(during: string, work: (signal: AbortSignal) => Promise<unknown>): Promise<void> {
    const working = this.#scope.run(undefined, work).catch(unless('CLOSED'));
    this.#scope.background(during, working);
    await withTimeout(ended(working), maxCleanUpWaitMs, () => during).catch(unless('TIMEOUT'));
  }
}

function beingWoken(vm: string, where: 'this' | 'another'): VmforkError {
  return new VmforkError('INVALID_STATE', `The VM ${vm} is being woken by ${where} process.`, { vm });
}
