import { Bench } from 'tinybench';

export interface Summary {
  p50: number;
  p99: number;
  n: number;
  samples: readonly number[];
}

export type Figures<Name extends string = string> = Record<Name, Summary>;

export interface Effort {
  /** Samples to take however long they last. */
  atLeast: number;
  /** More are taken while this time lasts. */
  forMs?: number;
}

/** With fewer than 100 samples, p99 is the largest. */
export function summarise(samples: readonly number[]): Summary {
  const sorted = samples.toSorted((a, b) => a - b);
  const at = (index: number): number => sorted[index] ?? Number.NaN;
  const middle = (sorted.length - 1) / 2;
  return {
    p50: (at(Math.floor(middle)) + at(Math.ceil(middle))) / 2,
    p99: at(Math.ceil(0.99 * sorted.length) - 1),
    n: sorted.length,
    samples,
  };
}

export function summariseEach<Name extends string>(samples: readonly Record<Name, number>[]): Figures<Name> {
  const names = Object.keys(samples[0] ?? {}) as Name[];
  return Object.fromEntries(
    names.map((name) => [name, summarise(samples.map((each) => each[name]))]),
  ) as Figures<Name>;
}

export async function repeat(
  { atLeast, forMs = 0 }: Effort,
  trial: (index: number) => Promise<unknown>,
): Promise<void> {
  let index = 0;
  const bench = new Bench({ iterations: atLeast, time: forMs, warmup: false, throws: true });
  await bench.add('trial', async () => void (await trial(index++)), { async: true }).run();
}

/** Runs a trial again and again, and summarises each of the figures that it gives. */
export async function sample<Name extends string>(
  effort: Effort,
  trial: (index: number) => Promise<Record<Name, number>>,
): Promise<Figures<Name>> {
  const samples: Record<Name, number>[] = [];
  await repeat(effort, async (index) => samples.push(await trial(index)));
  return summariseEach(samples);
}

/** Takes one sample of each rival. They go first in turn, so that neither always meets the other's wake. */
export async function inTurns<Value>(
  turn: number,
  first: () => Promise<Value>,
  second: () => Promise<Value>,
): Promise<[Value, Value]> {
  if (turn % 2 === 0) return [await first(), await second()];
  const earlier = await second();
  return [await first(), earlier];
}

/** Times a call that needs no set-up, in milliseconds, after warming it up. */
export async function time({ atLeast, forMs = 0 }: Effort, call: () => Promise<unknown>): Promise<Summary> {
  const bench = new Bench({
    iterations: atLeast,
    time: forMs,
    warmupIterations: 3,
    warmupTime: 0,
    retainSamples: true,
    throws: true,
  });
  const [task] = await bench.add('call', call, { async: true }).run();
  if (task?.result.state !== 'completed') throw new Error('The benchmark did not complete.');
  return summarise(task.result.latency.samples ?? []);
}

export function single(value: number): Summary {
  return summarise([value]);
}

export async function elapsedMs(work: () => Promise<unknown>): Promise<number> {
  const start = performance.now();
  await work();
  return performance.now() - start;
}

export function times<Value>(count: number, make: (index: number) => Value): Value[] {
  return Array.from({ length: count }, (_, index) => make(index));
}
