// A capture's pause waits for no JavaScript: wherever the event loop stops, the guest goes on.
import { setImmediate as nextTurn } from 'node:timers/promises';
import { expect, test } from 'vitest';
import type { Vm } from 'vmfork';
import {
  childOf,
  eventually,
  expectConsistent,
  hostWithVm,
  newDisk,
  onEachBench,
  probe,
} from '../vm/setup.js';
import { block, threadsOf } from './threads.js';

const patienceMs = 20_000;

/** Gives a reader of the CPU time of the thread that runs the guest's writer. */
async function writerClock({ pid }: Vm): Promise<() => number> {
  const { id } = await eventually(
    () => threadsOf(pid).find(({ ticks }) => ticks >= 10) ?? expect.unreachable('No thread is busy.'),
  );
  return () => threadsOf(pid).find((thread) => thread.id === id).ticks;
}

/** Blocks the event loop until the guest has run for a whole tick. */
function runsWhileBlocked(ticks: () => number): boolean {
  const [goal, deadline] = [ticks() + 2, performance.now() + patienceMs];
  while (ticks() < goal && performance.now() < deadline) block(2);
  return ticks() >= goal;
}

onEachBench((binary) => {
  test.each([
    { strategy: 'live', memory: 'lazy', hasDrive: false },
    { strategy: 'live', memory: 'lazy', hasDrive: true },
    { strategy: 'copy', memory: 'lazy', hasDrive: false },
    { strategy: 'copy', memory: 'mapped', hasDrive: true },
  ] as const)(
    'no turn of the loop finds the guest left paused: %j',
    async ({ strategy, memory, hasDrive }) => {
      const { host, vm: booted } = await hostWithVm(binary, {
        drives: hasDrive ? [{ path: newDisk() }] : [],
      });
      const vm = memory === 'mapped' ? await childOf(booted, { memory }) : booted;
      await probe(vm).startWriter({ offsetMiB: 4, mib: 1, disk: hasDrive ? 0 : undefined });
      const ticks = await writerClock(vm);

      let isCapturing = true;
      const stop = () => (isCapturing = false);
      host.once('checkpoint', stop);
      const forking = vm.fork({ strategy }).finally(stop);
      const stuckAt: number[] = [];
      for (let turn = 0; isCapturing && stuckAt.length === 0; turn++) {
        if (!runsWhileBlocked(ticks)) stuckAt.push(turn);
        await nextTurn();
      }
      const fork = await forking;
      expect(stuckAt).toEqual([]);
      for (const each of [...fork.children, vm]) await expectConsistent(each);
    },
  );
});
