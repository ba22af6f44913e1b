import { attemptAll } from './diagnostics.js';
import { linkSignals } from './scope.js';
import { deferred, ended, optional, throwIfAborted } from './waiting.js';

/**
 * Gives the results of side-by-side work in the order in which they come. That work must not reject. When the
 * loop is left, the signal given to `start` aborts, and results that were not given are discarded.
 */
export async function* asTheyFinish<Value>(
  start: (add: (work: Promise<Value>) => void, signal: AbortSignal) => Promise<void> | void,
  discard: (value: Value) => unknown,
  signal: AbortSignal | undefined,
): AsyncGenerator<Value, void> {
  throwIfAborted(signal);
  using stop = linkSignals(signal);
  const ready: Value[] = [];
  const running: Promise<void>[] = [];
  let arrival = deferred();
  let isOver = false;

  const receive = (value: Value): void => {
    ready.push(value);
    arrival.resolve();
  };
  const gather = async (): Promise<void> => {
    try {
      await start((work) => running.push(work.then(receive)), stop.signal);
    } finally {
      await Promise.all(running);
      isOver = true;
      arrival.resolve();
    }
  };
  const gathered = optional(gather());
  try {
    while (!isOver || ready.length > 0) {
      throwIfAborted(signal);
      if (ready.length > 0) yield ready.shift() as Value;
      else {
        arrival = deferred();
        await arrival.promise;
      }
    }
    await gathered;
  } finally {
    stop.abort(null);
    await ended(gathered);
    await attemptAll('discarding a result', ready.map(discard));
  }
}
