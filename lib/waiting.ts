import { VmforkError } from './errors.js';

export interface WaitOptions {
  signal?: AbortSignal;
}

export interface Deferred<Value> {
  promise: Promise<Value>;
  resolve(value: Value): void;
  reject(reason: unknown): void;
}

export function ignore(): void {}

/** Marks a promise that nobody is obliged to await, so that its rejection cannot end the process. */
export function optional<Value>(promise: Promise<Value>): Promise<Value> {
  promise.catch(ignore);
  return promise;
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
