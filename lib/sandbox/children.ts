import { setMaxListeners } from 'node:events';
import { deferred, optional, throwIfAborted } from '../base/waiting.js';
import type { ChildResult } from '../vm/fan-out.js';
import { Fork } from '../vm/fork.js';
import type { Vm } from '../vm/vm.js';

interface Closable {
  close(): Promise<void>;
}

/** Makes a VM that has just started ready for use. */
export type Prepare<Child> = (vm: Vm, index: number, signal: AbortSignal | undefined) => Promise<Child>;

/** Prepares every child of a fork, or kills them all. */
export async function prepareAll<Child extends Closable>(
  start: () => Promise<Fork>,
  prepare: Prepare<Child>,
  outer: AbortSignal | undefined,
): Promise<Fork<Child>> {
  const calledAt = performance.now();
  const fork = await start();
  const signal = outer && forManyListeners([outer]);
  let firstChildMs = 0;
  try {
    const children = await Promise.all(
      fork.children.map(async (vm, index) => {
        const child = await prepare(vm, index, signal);
        firstChildMs ||= performance.now() - calledAt;
        return child;
      }),
    );
    const timings = { ...fork.timings, firstChildMs, totalMs: performance.now() - calledAt };
    return new Fork({ ...fork, timings }, children);
  } catch (error) {
    await fork.close();
    throw error;
  }
}

/** Prepares children side by side, and gives each as it is ready. Those that were not given are killed. */
export async function* prepareEach<Child extends Closable>(
  start: (signal: AbortSignal) => AsyncIterable<ChildResult>,
  prepare: Prepare<Child>,
  outer: AbortSignal | undefined,
): AsyncGenerator<ChildResult<Child>, void> {
  const stop = new AbortController();
  const signal = forManyListeners(outer ? [outer, stop.signal] : [stop.signal]);
  const ready: ChildResult<Child>[] = [];
  let arrival = deferred();
  let isOver = false;

  const finish = async (result: ChildResult): Promise<void> => {
    ready.push(result.status === 'rejected' ? result : await prepareOrKill(result, prepare, signal));
    arrival.resolve();
  };
  const gather = async (): Promise<void> => {
    const preparing: Promise<void>[] = [];
    try {
      for await (const result of start(signal)) preparing.push(finish(result));
    } finally {
      await Promise.allSettled(preparing);
      isOver = true;
      arrival.resolve();
    }
  };
  const gathered = optional(gather());
  try {
    while (!isOver || ready.length > 0) {
      throwIfAborted(outer);
      const next = ready.shift();
      if (next) yield next;
      else {
        arrival = deferred();
        await arrival.promise;
      }
    }
    await gathered;
  } finally {
    stop.abort(null);
    await Promise.allSettled([gathered]);
    await Promise.all(ready.map((result) => result.status === 'fulfilled' && result.value.close()));
  }
}

async function prepareOrKill<Child>(
  { index, value: vm }: { index: number; value: Vm },
  prepare: Prepare<Child>,
  signal: AbortSignal,
): Promise<ChildResult<Child>> {
  try {
    return { index, status: 'fulfilled', value: await prepare(vm, index, signal) };
  } catch (reason) {
    await vm.close();
    return { index, status: 'rejected', reason: reason as Error };
  }
}

function forManyListeners(signals: AbortSignal[]): AbortSignal {
  const signal = AbortSignal.any(signals);
  setMaxListeners(0, signal);
  return signal;
}
