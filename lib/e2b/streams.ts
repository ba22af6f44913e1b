import { ApiError } from './context.js';
import type { Limits } from './limits.js';

/** Counts what stays open. Short requests are not counted, so a client can always kill what it has started. */
export class Streams {
  readonly #limits: Limits;
  readonly #toPorts = new Map<string, number>();
  #count = 0;

  constructor(limits: Limits) {
    this.#limits = limits;
  }

  get count(): number {
    return this.#count;
  }

  /** Takes a place until the signal. */
  hold(signal: AbortSignal): void {
    signal.throwIfAborted();
    if (this.#count >= this.#limits.streams) throw full('The gateway', this.#limits.streams);
    this.#count++;
    signal.addEventListener('abort', () => this.#count--, { once: true });
  }

  holdPort(id: string, signal: AbortSignal): void {
    const add = (step: number): void => {
      const count = (this.#toPorts.get(id) ?? 0) + step;
      if (count > 0) this.#toPorts.set(id, count);
      else this.#toPorts.delete(id);
    };
    const { portStreams } = this.#limits;
    if ((this.#toPorts.get(id) ?? 0) >= portStreams) throw full(`The port proxy of ${id}`, portStreams);
    this.hold(signal);
    add(1);
    signal.addEventListener('abort', () => add(-1), { once: true });
  }
}

function full(what: string, limit: number): ApiError {
  return new ApiError(
    429,
    `${what} has ${limit} open streams, which is its limit. Close some, or try again.`,
  );
}
