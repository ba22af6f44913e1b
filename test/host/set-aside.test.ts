// The memory that is set aside for captures has a budget, however fast guests write.
import { expect, test } from 'vitest';
import { simulator } from 'vmfork/testing';
import { mib, onEachBench, openHost, sumOf, testUnless } from '../vm/setup.js';
import { runProgram } from '../vm/system.js';
import { memoryCgroup, whyNoCgroup } from './cgroup.js';

onEachBench((binary) => {
  test('a guest that rewrites its memory between checkpoints stays within the budget, and all goes back', async () => {
    const body = `import { readFileSync } from 'node:fs';
      const ownMiB = () => /RssAnon:\\s+(\\d+)/.exec(readFileSync('/proc/self/status', 'utf8'))[1] / 1024;
      const host = await open({ setAsideMiB: 8 });
      const [writer, neighbour] = [await boot(host, { memoryMiB: 128 }), await boot(host)];
      await (await neighbour.fork()).close();
      await new Probe(writer).fill({ mib: 96, seed: 2 });
      await new Probe(writer).startWriter({ mib: 96 });

      const before = ownMiB();
      let grownMiB = 0;
      const watch = setInterval(() => (grownMiB = Math.max(grownMiB, ownMiB() - before)), 2);
      const [points, sums, verdicts] = [[], [], []];
      for (let round = 0; round < 4; round++) {
        points.push(await writer.checkpoint({ strategy: 'live' }));
        await new Probe(neighbour).fill({ mib: 1, seed: 10 + round });
        const fork = await neighbour.fork({ strategy: 'live' });
        await new Probe(neighbour).fill({ mib: 1, seed: 1 });
        sums.push(await checksum(fork.children[0]));
        await fork.close();
      }
      await new Probe(writer).stopWriter();
      await Promise.all(points.map(({ drained }) => drained));
      clearInterval(watch);

      for (const point of points) {
        const fork = await host.restore(point);
        verdicts.push((await new Probe(fork.children[0]).verifyWriter()).consistent);
        await fork.close();
        await point.close();
      }
      verdicts.push((await new Probe(writer).verifyWriter()).consistent);
      assert(grownMiB < 8 + 32, 'Node grew by ' + grownMiB + ' MiB');
      const { drains } = await host.stats();
      await host.close();
      report({ sums, verdicts, drains });`;
    const { sums, verdicts, drains } = await runProgram(binary, body);
    expect(sums).toEqual([10, 11, 12, 13].map((seed) => sumOf(seed)));
    expect(verdicts).toEqual(Array(5).fill(true));
    expect(drains).toMatchObject({ pending: 0, setAsideBytes: 0, budgetBytes: 8 * mib });
    expect(drains.peakSetAsideBytes).toBeGreaterThan(0);
    expect(drains.peakSetAsideBytes).toBeLessThanOrEqual(8 * mib);
  });
});

testUnless(whyNoCgroup, "the default budget is an eighth of a small cgroup's limit", async () => {
  const body = `const host = await open();
    report((await host.stats()).drains.budgetBytes);
    await host.close();`;
  expect(await runProgram(simulator, body, memoryCgroup(512))).toBe(64 * mib);
});

test.each([-1, 1.5, '8'])('a budget of %j is refused by name', async (setAsideMiB) => {
  await expect(openHost(simulator, { setAsideMiB })).rejects.toThrow(/^setAsideMiB must be/);
});
