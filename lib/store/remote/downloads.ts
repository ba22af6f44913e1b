import { hasCode } from '../../base/errors.js';
import { Scope } from '../../base/scope.js';
import { Semaphore } from '../../base/waiting.js';
import type { Bucket } from '../../remote/bucket.js';
import { finishAll } from '../file-system.js';
import type { Cache } from './cache.js';

const triesAfterDamage = 3;
const requestsAtOnce = 16;

/** What all downloads of one store share. A fault's own takes no turn. */
export class Downloads {
  readonly bucket: Bucket;
  readonly cache: Cache;
  readonly scope = new Scope('store');
  /** Ranges of the pages that a start touches. */
  readonly starts = new Semaphore(16);
  /** Pieces that a call waits for. */
  readonly wanted = new Semaphore(8);
  /** Pieces that nobody waits for, of one layer at a time, so that the room that it was given stays its own. */
  readonly spare = { layers: new Semaphore(1), pieces: new Semaphore(4) };

  constructor(bucket: Bucket, cache: Cache) {
    this.bucket = bucket;
    this.cache = cache;
  }
}

/** For work that checks what it fetches, which may have been damaged on the way. */
export async function againIfDamaged<Result>(work: () => Promise<Result>): Promise<Result> {
  for (let tries = 1; ; tries++) {
    try {
      return await work();
    } catch (error) {
      if (tries === triesAfterDamage || !hasCode(error, 'LAYER_DAMAGED', 'INVALID_FILE')) throw error;
    }
  }
}

/** The same work is done once for all who ask while it is under way. */
export function once<Key, Result>(
  running: Map<Key, Promise<Result>>,
  key: Key,
  work: () => Promise<Result>,
): Promise<Result> {
  const promise = running.get(key) ?? work().finally(() => running.delete(key));
  running.set(key, promise);
  return promise;
}

/** After a failure it starts no more, and rejects once the others have ended. */
export async function inTurns<Item, Result>(
  items: readonly Item[],
  work: (item: Item) => Promise<Result>,
  turns: Semaphore = new Semaphore(requestsAtOnce),
  signal?: AbortSignal,
): Promise<Result[]> {
  let failure: { error: unknown } | undefined;
  const results = items.map((item) =>
    turns.run(async () => {
      if (failure) throw failure.error;
      return work(item).catch((error) => {
        failure ??= { error };
        throw failure.error;
      });
    }, signal),
  );
  await finishAll(results);
  return Promise.all(results);
}
