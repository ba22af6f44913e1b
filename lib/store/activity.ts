import { closedError, toVmforkError } from '../base/errors.js';
import { throwIfAborted } from '../base/waiting.js';

/** The calls that are in progress on a store, so that closing it can end them first. */
export class Activity {
  readonly #running = new Map<Promise<unknown>, AbortController | undefined>();
  #isClosed = false;

  get isClosed(): boolean {
    return this.#isClosed;
  }

  /** Closing the store waits for this work. `work` starts in the caller's tick. */
  finish<Result>(work: () => Promise<Result>): Promise<Result> {
    return this.#track(work, undefined);
  }

  /** Closing the store aborts this work, as does the caller's signal. */
  async run<Result>(
    signal: AbortSignal | undefined,
    work: (signal: AbortSignal) => Promise<Result>,
  ): Promise<Result> {
    throwIfAborted(signal);
    // AbortSignal.any would leave a reference behind in a long-lived signal for every call.
    const controller = new AbortController();
    const abort = (): void => controller.abort(signal?.reason);
    signal?.addEventListener('abort', abort, { once: true });
    try {
      return await this.#track(() => work(controller.signal), controller);
    } catch (error) {
      throwIfAborted(signal);
      throw controller.signal.aborted ? closedError('store') : error;
    } finally {
      signal?.removeEventListener('abort', abort);
    }
  }

  async close(): Promise<void> {
    this.#isClosed = true;
    for (const controller of this.#running.values()) controller?.abort();
    await Promise.allSettled(this.#running.keys());
  }

  async #track<Result>(
    work: () => Promise<Result>,
    controller: AbortController | undefined,
  ): Promise<Result> {
    if (this.#isClosed) throw closedError('store');
    const running = work();
    this.#running.set(running, controller);
    try {
      return await running;
    } catch (error) {
      throw toVmforkError(error);
    } finally {
      this.#running.delete(running);
    }
  }
}
