// When memory runs out, the kernel takes a child, and the child says why it ended.
import { expect, test } from 'vitest';
import { whyNoSharing } from '../vm/kernel.js';
import { childOf, expectSeeds, hostWithVm, onEachBench, sumOf, testUnless } from '../vm/setup.js';
import { runProgram } from '../vm/system.js';
import { memoryCgroup, whyNoCgroup } from './cgroup.js';

onEachBench((binary) => {
  testUnless(whyNoCgroup, 'children that outgrow the cgroup fail, and Node and the parent live', async () => {
    const body = `const host = await open();
      const parent = await boot(host, { memoryMiB: 64 });
      const sum = (vm) => new Probe(vm).checksum({ mib: 48 });
      await new Probe(parent).fill({ mib: 48, seed: 2 });
      const fork = await parent.fork({ count: 12, memory: 'lazy' });
      await fork.drained;
      const fateOf = (child) => child.exited.then(({ reason, error }) => reason + ' ' + error?.code);
      const fates = await Promise.all(fork.children.map((child) => sum(child).catch(() => fateOf(child))));
      await fork.close();

      const [survivor] = (await parent.fork()).children;
      const sums = [await sum(parent), await sum(survivor)];
      // The earlier kills must not be taken for the cause of this one.
      process.kill(survivor.pid, 'SIGKILL');
      const { reason } = await survivor.exited;
      await host.close();
      report({ fates: [...new Set(fates)].sort(), sums, reason });`;
    const sum = sumOf(2, 0, 48);
    expect(await runProgram(binary, body, memoryCgroup(384))).toEqual({
      fates: [sum, 'failed RESOURCE_LIMIT'].sort(),
      sums: [sum, sum],
      reason: 'exited',
    });
  });

  testUnless(
    whyNoCgroup || whyNoSharing,
    'the same children fit when they share, and admission counts one copy',
    async () => {
      const body = `const host = await open();
      const parent = await boot(host, { memoryMiB: 64 });
      await new Probe(parent).fill({ mib: 48, seed: 2 });
      const fork = await parent.fork({ count: 12 });
      await fork.drained;
      const before = (await host.stats()).availableBytes;
      const sums = await Promise.all(fork.children.map((child) => new Probe(child).checksum({ mib: 48 })));
      const takenMiB = (before - (await host.stats()).availableBytes) / 2 ** 20;
      await host.close();
      report({ sums: [...new Set(sums)], takenMiB });`;
      const { sums, takenMiB } = await runProgram(binary, body, memoryCgroup(384));
      expect(sums).toEqual([sumOf(2, 0, 48)]);
      expect(takenMiB).toBeGreaterThan(36);
      expect(takenMiB).toBeLessThan(96);
    },
  );

  test('a child that somebody kills is not blamed on memory', async () => {
    const { vm } = await hostWithVm(binary);
    const child = await childOf(vm);
    await expectSeeds(child, 1);
    process.kill(child.pid as number, 'SIGKILL');
    expect(await child.exited).toEqual({ reason: 'exited', signal: 'SIGKILL' });
  });
});
