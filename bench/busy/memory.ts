import { bootVm, probeOf } from '../guest.js';
import { type Lab, openHost } from '../lab.js';
import { atMost, type SuiteResult } from '../results.js';
import { summariseEach } from '../sampling.js';
import type { MemoryPlan, MemoryUse } from './memory-main.js';
import { SecondProcess } from './second-process.js';

/** Node's own memory while guests rewrite theirs, against the same forks of idle guests. */
export async function memoryUnderWrites(lab: Lab): Promise<SuiteResult> {
  lab.progress("Node's memory");
  const [guests, rewrittenMiB, forks] = lab.quick ? [1, 8, 1] : [4, 192, 12];
  await using opened = await openHost(lab);
  const snapshot = 'filled';
  {
    await using vm = await bootVm(opened.host, lab.guest, rewrittenMiB + 64);
    await probeOf(vm).fill({ mib: rewrittenMiB, seed: 1 });
    await (await vm.snapshot({ name: snapshot })).close();
  }
  // What earlier suites left in this process would hide a growth of 10%.
  const measure = async (rewriting: boolean): Promise<MemoryUse> => {
    await using fresh = new SecondProcess<MemoryPlan, MemoryUse>('./memory-main.js');
    const host = { firecracker: lab.firecracker, dir: opened.host.dir };
    return await fresh.ask({ host, snapshot, guests, forks, rewrittenMiB: rewriting ? rewrittenMiB : 0 });
  };
  const [idle, busy] = [await measure(false), await measure(true)];
  const rows = [
    { labels: { guests, rewrittenMiB: 0 }, figures: summariseEach([idle]) },
    { labels: { guests, rewrittenMiB }, figures: summariseEach([busy]) },
  ];
  const growthMiB = busy.peakMiB - idle.peakMiB;
  return {
    tables: [{ title: "Node's memory", rows }],
    targets: [
      atMost(
        1,
        "What rewriting guests add to Node's peak memory, over the budget",
        growthMiB / busy.budgetMiB,
      ),
      atMost(
        1.1,
        "Node's memory after close(), over that after idle guests",
        busy.closedMiB / idle.closedMiB,
      ),
    ],
  };
}
