import { setMaxListeners } from 'node:events';
import { reporting } from './diagnostics.js';
import { closedError, hasCode, toVmforkError, VmforkError } from './errors.js';
import { ended, throwIfAborted } from './waiting.js';

/** The work that is in flight for one owner, so that closing the owner can end it first. */
export class Scope {
  readonly #owner: string;
  readonly #closing = new AbortController();
  readonly #running = new Set<Promise<unknown>>();

  /** `owner` is what CLOSED errors call it, such as "host". */
  constructor(owner: string) {
    this.#owner = owner;
    setMaxListeners(0, this.#closing.signal);
  }

  get isClosed(): boolean {
    return this.#closing.signal.aborted;
  }

  throwIfClosed(): void {
    if (this.isClosed) throw closedError(this.#owner);
  }

  /** Work that closing waits for. It starts in the caller's tick. */
  async finish<Value>(work: () => Promise<Value>): Promise<Value> {
    this.throwIfClosed();
    try {
      return await this.#track(work());
    } catch (error) {
      throw toVmforkError(error);
    }
  }

  /** Work that closing aborts and then waits for. Its signal also follows the caller's. */
  async run<Value>(
    signal: AbortSignal | undefined,
    work: (signal: AbortSignal) => Promise<Value>,
  ): Promise<Value> {
    throwIfAborted(signal);
    this.throwIfClosed();
    using linked = linkSignals(signal, this.#closing.signal);
    try {
      return await this.finish(() => work(linked.signal));
    } catch (cause) {
      throwIfAborted(signal);
      // Closing ends things under the work, whose complaints about that are not the cause.
      const isCasualty = this.isClosed && cause instanceof VmforkError && !hasCode(cause, 'CLOSED');
      throw isCasualty ? Object.assign(closedError(this.#owner), { cause }) : cause;
    }
  }

  /** Work that has no caller, so its failure is reported. Closing waits for it, even if it began first. */
  background(during: string, work: Promise<unknown>): void {
    void this.#track(work.catch(reporting(during)));
  }

  /** Resolves when nothing is in flight. */
  async idle(): Promise<void> {
    while (this.#running.size > 0) await Promise.all(Array.from(this.#running, ended));
  }

  /** Refuses new work, aborts what may be aborted, and waits for all of it. */
  close(): Promise<void> {
    this.#closing.abort();
    return this.idle();
  }

  #track<Value>(work: Promise<Value>): Promise<Value> {
    this.#running.add(work);
    return work.finally(() => this.#running.delete(work));
  }
}

/**
 * A controller that also aborts with any of the signals, until it is disposed of. AbortSignal.any would leave
 * a reference behind in a long-lived signal for every call.
 */
export function linkSignals(...signals: (AbortSignal | undefined)[]): AbortController & Disposable {
  const controller = new AbortController();
  setMaxListeners(0, controller.signal);
  const abort = (): void => controller.abort(signals.find((signal) => signal?.aborted)?.reason);
  if (signals.some((signal) => signal?.aborted)) abort();
  for (const signal of signals) signal?.addEventListener('abort', abort);
  return Object.assign(controller, {
    [Symbol.dispose](): void {
      for (const signal of signals) signal?.removeEventListener('abort', abort);
    },
  });
}
