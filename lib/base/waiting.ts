import { attemptAll } from './diagnostics.js';
import { VmforkError } from './errors.js';

export interface WaitOptions {
  signal?: AbortSignal;
}

export interface Deferred<Value> {
  promise: Promise<Value>;
  resolve(value: Value): void;
  reject(reason: unknown): void;
}

function ignore(): void {}

/** Runs the user's listeners. What they throw must not stop our work halfway, so it is thrown from elsewhere. */
export function isolated(notify: () => void): void {
  try {
    notify();
  } catch (error) {
    queueMicrotask(() => {
      throw error;
    });
  }
}

/** Marks a promise that nobody is obliged to await, so that its rejection cannot end the process. */
export function optional<Value>(promise: Promise<Value>): Promise<Value> {
  promise.catch(ignore);
  return promise;
}

/** Resolves when the promise settles. It is for work whose failure somebody else receives. */
export function ended(promise: Promise<unknown>): Promise<void> {
  return promise.then(ignore, ignore);
}

export function deferred<Value = void>(): Deferred<Value> {
  const result = {} as Deferred<Value>;
  result.promise = optional(new Promise((resolve, reject) => Object.assign(result, { resolve, reject })));
  return result;
}

export function abortError(signal: AbortSignal): VmforkError {
  return new VmforkError('ABORTED', 'The operation was aborted by its signal.', { cause: signal.reason });
}

export function throwIfAborted(signal: AbortSignal | undefined): void {
  if (signal?.aborted) throw abortError(signal);
}

/** Stops waiting when the signal fires. The work behind the promise goes on. */
export function abortable<Value>(promise: Promise<Value>, signal: AbortSignal | undefined): Promise<Value> {
  if (!signal) return promise;
  return new Promise((resolve, reject) => {
    const abort = (): void => reject(abortError(signal));
    if (signal.aborted) abort();
    else signal.addEventListener('abort', abort, { once: true });
    promise.then(resolve, reject).finally(() => signal.removeEventListener('abort', abort));
  });
}

/** Rejects with TIMEOUT and the given message unless the promise settles in time. */
export function withTimeout<Value>(
  promise: Promise<Value>,
  timeoutMs: number,
  describe: () => string,
): Promise<Value> {
  return new Promise((resolve, reject) => {
    const timer = setTimeout(() => reject(new VmforkError('TIMEOUT', describe(), { timeoutMs })), timeoutMs);
    promise.then(resolve, reject).finally(() => clearTimeout(timer));
  });
}

/** Like Promise.all, but after a failure it waits for the rest and undoes those that succeeded. */
export async function allOrUndo<Value>(
  promises: readonly Promise<Value>[],
  undo: (value: Value) => unknown,
): Promise<Value[]> {
  const results = await Promise.allSettled(promises);
  const values = results.flatMap((result) => (result.status === 'fulfilled' ? [result.value] : []));
  const failure = results.find((result) => result.status === 'rejected');
  if (!failure) return values;
  await attemptAll('undoing work after a failure', values.map(undo));
  throw failure.reason;
}

/** Gives a function whose calls all resolve once there have been `count` of them. */
export function barrier(count: number): () => Promise<void> {
  const { promise, resolve } = deferred();
  let missing = count;
  return () => {
    if (--missing === 0) resolve();
    return promise;
  };
}

/** Lets a bounded number of tasks run at once, in order of arrival. */
export class Semaphore {
  #free: number;
  readonly #waiting = new Set<() => void>();

  constructor(width: number) {
    this.#free = width;
  }

  /** The signal ends only the wait for a turn. */
  async run<Value>(task: () => Promise<Value>, signal?: AbortSignal): Promise<Value> {
    throwIfAborted(signal);
    if (this.#free > 0) this.#free--;
    else await this.#wait(signal);
    try {
      return await task();
    } finally {
      const [next] = this.#waiting;
      if (next) next();
      else this.#free++;
    }
  }

  #wait(signal: AbortSignal | undefined): Promise<void> {
    return new Promise((resolve, reject) => {
      const leave = (): void => {
        this.#waiting.delete(leave);
        signal?.removeEventListener('abort', abort);
        resolve();
      };
      const abort = (): void => {
        this.#waiting.delete(leave);
        reject(abortError(signal as AbortSignal));
      };
      this.#waiting.add(leave);
      signal?.addEventListener('abort', abort, { once: true });
    });
  }
}
