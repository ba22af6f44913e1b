// Starts that the process's cgroup cannot hold are refused, before the kernel has to kill anything.
import { statfsSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { expect } from 'vitest';
import { onEachBench, sumOf, testUnless } from '../vm/setup.js';
import { runProgram } from '../vm/system.js';
import { memoryCgroup, whyNoCgroup } from './cgroup.js';

const limitMiB = 256;
const tmpfsMagic = 0x0102_1994;

onEachBench((binary) => {
  /** Gives the distinct outcomes of the calls, after checking that they harmed nothing. */
  async function outcomesOf(calls: string, { memoryMiB = 16, onAncestor = false } = {}): Promise<string[]> {
    const cgroup = memoryCgroup(limitMiB, { onAncestor });
    const body = `const host = await open({ minFreeMiB: 64 });
      const vm = await boot(host, { memoryMiB: ${memoryMiB} });
      const point = await vm.checkpoint();
      const results = await Promise.allSettled(${calls});
      const sums = new Set();
      for (const each of host.vms.list()) sums.add(await checksum(each));
      for (const { value } of results) await value?.close();
      sums.add(await checksum((await vm.fork()).children[0]));
      await host.close();
      report({ sums: [...sums], outcomes: results.map(({ reason }) => reason?.code ?? 'started') });`;
    const { sums, outcomes } = await runProgram(binary, body, cgroup);
    expect([sums, cgroup.oomKills()]).toEqual([[sumOf(1)], 0]);
    return [...new Set<string>(outcomes)].sort();
  }

  for (const onAncestor of [false, true]) {
    testUnless(
      whyNoCgroup,
      `400 children, with the limit on ${onAncestor ? 'an ancestor' : 'its cgroup'}`,
      async () => {
        const calls = '[vm.fork({ count: 400 }), host.restore(point, { count: 400 })]';
        expect(await outcomesOf(calls, { onAncestor })).toEqual(['RESOURCE_LIMIT']);
      },
    );
  }

  testUnless(whyNoCgroup, 'many calls at once, of which each would fit alone', async () => {
    const calls = `Array.from({ length: 40 }, (_, i) =>
      i % 2 ? vm.fork({ count: 10 }) : host.restore(point, { count: 10 }))`;
    expect(await outcomesOf(calls)).toEqual(['RESOURCE_LIMIT', 'started']);
  });

  // KVM keeps tables for all of a guest's memory, touched or not.
  testUnless(whyNoCgroup, 'a few children of a huge guest', async () => {
    expect(await outcomesOf('[vm.fork({ count: 24 })]', { memoryMiB: 8192 })).toEqual(['RESOURCE_LIMIT']);
  });

  const whyNoCache = statfsSync(tmpdir()).type === tmpfsMagic && 'the temporary directory is on tmpfs';

  testUnless(whyNoCgroup || whyNoCache, 'page cache that fills the cgroup refuses nothing', async () => {
    const cgroup = memoryCgroup(limitMiB);
    const body = `import { execSync } from 'node:child_process';
      import { readFileSync } from 'node:fs';
      const host = await open({ minFreeMiB: 64 });
      const vm = await boot(host);
      // Pages that were read twice count as active, and can be dropped all the same.
      execSync('truncate -s 160M twice once && cat twice twice once > /dev/null');
      const usedMiB = readFileSync('${cgroup.usageFile}', 'utf8') / 2 ** 20;
      const sums = await Promise.all((await vm.fork({ count: 4 })).children.map(checksum));
      await host.close();
      report({ usedMiB, sums });`;
    const { usedMiB, sums } = await runProgram(binary, body, cgroup);
    expect(usedMiB).toBeGreaterThan(limitMiB - 64);
    expect(sums).toEqual(Array(4).fill(sumOf(1)));
  });
});
