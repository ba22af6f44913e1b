import { Semaphore, throwIfAborted } from '../base/waiting.js';
import type { Context } from './context.js';
import { exitCodeFor, reportFailure } from './failures.js';
import { labelOf, type Named } from './names.js';

const atOnce = 16;

/** One failure does not stop the others. It prints the ids of those that were done, and gives the exit code. */
export async function forEach<Item extends Named>(
  { output, signal }: Context,
  items: readonly Item[],
  verb: string,
  work: (item: Item) => Promise<unknown>,
): Promise<number> {
  const turns = new Semaphore(atOnce);
  let finished = 0;
  const attempt = (item: Item): Promise<unknown> => {
    output.progress(`${verb} ${items.length > 1 ? `${finished + 1} of ${items.length}` : labelOf(item)}`);
    return work(item).finally(() => finished++);
  };
  const results = await Promise.allSettled(items.map((item) => turns.run(() => attempt(item), signal)));
  const done = items.flatMap(({ id, name }, index) => {
    const result = results[index];
    return result?.status === 'fulfilled' ? [{ id, name, ...(result.value as object) }] : [];
  });
  await output.result(
    done,
    done.map(({ id }) => id),
  );
  const codes = results.flatMap((result, index) => {
    if (result.status === 'fulfilled') return [];
    throwIfAborted(signal);
    reportFailure(output, result.reason, items.length > 1 ? labelOf(items[index] as Item) : undefined);
    return [exitCodeFor(result.reason)];
  });
  return codes[0] ?? 0;
}
