// The pool refills while starts keep arriving, and not only after they have stopped.
import { setTimeout as sleep } from 'node:timers/promises';
import { expect, test } from 'vitest';
import { childPids, expectSeeds, hostWithVm, onEachBench, probe } from '../vm/setup.js';

const starts = 30;

onEachBench((binary) => {
  test.each([0, 2])('nearly all starts find a ready process, beside %i busy guests', async (busy) => {
    const { host, vm } = await hostWithVm(binary, {}, { pool: 4 });
    await using point = await vm.checkpoint();
    for (let i = 0; i < busy; i++)
      await probe((await host.restore(point)).children[0]).startWriter({ mib: 1 });
    await host.warm();

    const before = (await host.stats()).pool;
    let startedAhead = 0;
    for (let i = 0; i < starts; i++) {
      const existing = childPids();
      await using fork = await host.restore(point);
      if (existing.includes(fork.children[0].pid)) startedAhead++;
      // Each waits for the last, so that a slow machine slows the arrivals too.
      await Promise.all([expectSeeds(fork.children[0], 1), sleep(40)]);
    }
    expect(startedAhead).toBeGreaterThanOrEqual(0.9 * starts);
    const { hits, misses } = (await host.stats()).pool;
    expect(hits - before.hits).toBeGreaterThanOrEqual(0.9 * starts);
    expect(hits + misses).toBe(before.hits + before.misses + starts);
  });
});
