// A new process that forks guests for a while.
import { setTimeout as sleep } from 'node:timers/promises';
import { type Fork, Host, type HostOptions, type Vm } from 'vmfork';
import { mib, probeOf } from '../guest.js';
import { answer } from '../second-process.js';

export interface MemoryPlan {
  host: HostOptions;
  snapshot: string;
  guests: number;
  /** Of each guest. */
  forks: number;
  rewrittenMiB: number;
}

export type BudgetUse = Record<'setAsideMiB' | 'budgetMiB', number>;

const forkEveryMs = 300;

/** It holds only the latest fork, whose child must show one instant. */
async function keepForking(parent: Vm, { forks, rewrittenMiB }: MemoryPlan): Promise<void> {
  const probe = probeOf(parent);
  if (rewrittenMiB > 0) await probe.startWriter({ mib: rewrittenMiB });
  let latest: Fork | undefined;
  for (let round = 0; round < forks; round++) {
    await sleep(forkEveryMs);
    const previous = latest;
    latest = await parent.fork();
    await Promise.all([probeOf(latest.children[0] as Vm).stopWriter(), previous?.close()]);
  }
  await probe.stopWriter();
  if (rewrittenMiB > 0 && !(await probeOf(latest?.children[0] as Vm).verifyWriter()).consistent) {
    throw new Error('A child holds no single instant.');
  }
}

async function forkAll(plan: MemoryPlan): Promise<BudgetUse> {
  await using host = await Host.open(plan.host);
  const { children } = await host.restore(plan.snapshot, { count: plan.guests });
  await Promise.all(children.map((guest) => keepForking(guest, plan)));
  const { drains } = await host.stats();
  return { setAsideMiB: drains.peakSetAsideBytes / mib, budgetMiB: drains.budgetBytes / mib };
}

answer(async (plan: MemoryPlan): Promise<BudgetUse> => {
  const use = await forkAll(plan);
  globalThis.gc?.();
  await sleep(150);
  return use;
});
process.on('disconnect', () => process.exit());
