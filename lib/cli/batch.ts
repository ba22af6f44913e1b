import { Semaphore, throwIfAborted } from '../base/waiting.js';
import { labelOf, type Named } from '../daemon/names.js';
import type { Context } from './context.js';
import { exitCodeFor, reportFailure } from './failures.js';

const atOnce = 16;

export interface Outcomes<Item, Value> {
  done: [Item, Value][];
  /** Prints the failures, and gives the exit code. */
  reportFailures(): number;
}

/** One failure does not stop the others. */
export async function attemptEach<Item extends Named, Value>(
  { output, signal }: Context,
  items: readonly Item[],
  work: (item: Item) => Promise<Value>,
  width = 1,
): Promise<Outcomes<Item, Value>> {
  const turns = new Semaphore(width);
  const results = await Promise.all(
    items.map((item) =>
      turns
        .run(() => work(item), signal)
        .then(
          (value) => ({ item, value }),
          (error: unknown) => ({ item, error }),
        ),
    ),
  );
  const failed = results.filter((result) => 'error' in result);
  return {
    done: results.flatMap((result) =>
      'value' in result ? [[result.item, result.value] as [Item, Value]] : [],
    ),
    reportFailures: () => {
      for (const { item, error } of failed) {
        throwIfAborted(signal);
        reportFailure(output, error, items.length > 1 ? labelOf(item) : undefined);
      }
      return failed[0] ? exitCodeFor(failed[0].error) : 0;
    },
  };
}

/** Works on several at once. It prints the ids of those that were done, and gives the exit code. */
export async function forEach<Item extends Named>(
  context: Context,
  items: readonly Item[],
  verb: string,
  work: (item: Item) => Promise<unknown>,
): Promise<number> {
  const { output } = context;
  let finished = 0;
  const attempt = (item: Item): Promise<unknown> => {
    output.progress(`${verb} ${items.length > 1 ? `${finished + 1} of ${items.length}` : labelOf(item)}`);
    return work(item).finally(() => finished++);
  };
  const { done, reportFailures } = await attemptEach(context, items, attempt, atOnce);
  await output.result(
    done.map(([{ id, name }, value]) => ({ id, name, ...(value as object) })),
    done.map(([{ id }]) => id),
  );
  return reportFailures();
}
