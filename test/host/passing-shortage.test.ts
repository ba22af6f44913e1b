// Once a fork has resolved, its children do not depend on the host finding a free descriptor.
import { expect, test } from 'vitest';
import { onEachBench, sumOf } from '../vm/setup.js';
import { runProgram } from '../vm/system.js';

onEachBench((binary) => {
  test.each(['live', 'copy'])('children of a %s fork outlive 500 ms with no descriptor', async (strategy) => {
    const body = `
      import { closeSync, openSync } from 'node:fs';
      import { setTimeout as sleep } from 'node:timers/promises';
      const host = await open();
      const parent = await boot(host, { memoryMiB: 64 });
      await new Probe(parent).fill({ mib: 48, seed: 2 });
      await host.warm({ count: 2 });
      const fork = await parent.fork({ count: 2, strategy: '${strategy}' });

      const held = [];
      const rewriting = new Probe(parent).fill({ mib: 48, seed: 3 });
      for (const end = performance.now() + 500; performance.now() < end; await sleep(1)) {
        assert.throws(() => { for (;;) held.push(openSync('/dev/null')); }, { code: 'EMFILE' });
      }
      for (const fd of held) closeSync(fd);

      await Promise.all([fork.drained, rewriting]);
      const sums = [];
      for (const vm of [...fork.children, parent]) sums.push(await new Probe(vm).checksum({ mib: 48 }));
      await host.close();
      report(sums);`;
    expect(await runProgram(binary, body, { under: ['prlimit', '--nofile=160'] })).toEqual(
      [2, 2, 3].map((seed) => sumOf(seed, 0, 48)),
    );
  });
});
