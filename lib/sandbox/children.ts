import { asTheyFinish } from '../base/as-they-finish.js';
import { reporting } from '../base/diagnostics.js';
import { linkSignals } from '../base/scope.js';
import { type ChildResult, Fork, type Vm } from '../index.js';

interface Closable {
  close(): Promise<void>;
}

/** Makes a VM that has just started ready for use. */
export type Prepare<Child> = (vm: Vm, index: number, signal: AbortSignal) => Promise<Child>;

/** Prepares every child of a fork, or kills them all. */
export async function prepareAll<Child extends Closable>(
  start: () => Promise<Fork>,
  prepare: Prepare<Child>,
  outer: AbortSignal | undefined,
): Promise<Fork<Child>> {
  const calledAt = performance.now();
  const fork = await start();
  using linked = linkSignals(outer);
  let firstChildMs = 0;
  try {
    const children = await Promise.all(
      fork.children.map(async (vm, index) => {
        const child = await prepare(vm, index, linked.signal);
        firstChildMs ||= performance.now() - calledAt;
        return child;
      }),
    );
    const timings = { ...fork.timings, firstChildMs, totalMs: performance.now() - calledAt };
    fork.children[0]?.recordTimings({ ...fork, timings });
    return new Fork({ ...fork, timings }, children);
  } catch (error) {
    await fork.close().catch(reporting('closing a fork that failed'));
    throw error;
  }
}

/** Prepares children side by side, and gives each as it is ready. Those that were not given are killed. */
export function prepareEach<Child extends Closable>(
  start: (signal: AbortSignal) => AsyncIterable<ChildResult>,
  prepare: Prepare<Child>,
  outer: AbortSignal | undefined,
): AsyncGenerator<ChildResult<Child>, void> {
  return asTheyFinish<ChildResult<Child>>(
    async (add, signal) => {
      for await (const result of start(signal)) {
        add(result.status === 'rejected' ? Promise.resolve(result) : prepareOrKill(result, prepare, signal));
      }
    },
    (result) => result.status === 'fulfilled' && result.value.close(),
    outer,
  );
}

async function prepareOrKill<Child>(
  { index, value: vm }: { index: number; value: Vm },
  prepare: Prepare<Child>,
  signal: AbortSignal,
): Promise<ChildResult<Child>> {
  try {
    return { index, status: 'fulfilled', value: await prepare(vm, index, signal) };
  } catch (reason) {
    await vm.close().catch(reporting('closing a child that failed'));
    return { index, status: 'rejected', reason: reason as Error };
  }
}
