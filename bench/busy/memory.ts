import { readFileSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { bootVm, probeOf } from '../guest.js';
import { type Lab, openHost } from '../lab.js';
import { atMost, type SuiteResult } from '../results.js';
import { summariseEach } from '../sampling.js';
import { SecondProcess } from '../second-process.js';
import { beside } from './loops.js';
import type { BudgetUse, MemoryPlan } from './memory-main.js';

type MemoryUse = BudgetUse & Record<'peakMiB' | 'closedMiB', number>;

function memoryMiBOf(pid: number): number {
  const fields = readFileSync(`/proc/${pid}/status`, 'utf8').matchAll(/^Rss(?:Anon|Shmem):\s+(\d+)/gm);
  return [...fields].reduce((sum, [, kib]) => sum + Number(kib) / 1024, 0);
}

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
    await using fresh = new SecondProcess<MemoryPlan, BudgetUse>('./busy/memory-main.js');
    const host = { firecracker: lab.firecracker, dir: opened.host.dir };
    const plan = { host, snapshot, guests, forks, rewrittenMiB: rewriting ? rewrittenMiB : 0 };
    let peakMiB = 0;
    // From outside, since the garbage of watching would grow the heap that is watched.
    const watch = async (): Promise<void> => {
      peakMiB = Math.max(peakMiB, memoryMiBOf(fresh.pid));
      await sleep(5);
    };
    const use = await beside([watch], () => fresh.ask(plan));
    return { peakMiB, closedMiB: memoryMiBOf(fresh.pid), ...use };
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
