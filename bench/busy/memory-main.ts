// A new process that forks guests for a while, and watches its own memory.
import { readFileSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { type Fork, Host, type HostOptions, type Vm } from 'vmfork';
import { mib, probeOf } from '../guest.js';
import { beside } from './loops.js';
import { answer } from './second-process.js';

export interface MemoryPlan {
  host: HostOptions;
  snapshot: string;
  guests: number;
  /** Of each guest. */
  forks: number;
  rewrittenMiB: number;
}

export type MemoryUse = Record<'peakMiB' | 'closedMiB' | 'setAsideMiB' | 'budgetMiB', number>;

const forkEveryMs = 300;

function ownMiB(): number {
  const fields = readFileSync('/proc/self/status', 'utf8').matchAll(/^Rss(?:Anon|Shmem):\s+(\d+)/gm);
  return [...fields].reduce((sum, [, kib]) => sum + Number(kib) / 1024, 0);
}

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

async function forkAll(plan: MemoryPlan): Promise<Pick<MemoryUse, 'setAsideMiB' | 'budgetMiB'>> {
  await using host = await Host.open(plan.host);
  const { children } = await host.restore(plan.snapshot, { count: plan.guests });
  await Promise.all(children.map((guest) => keepForking(guest, plan)));
  const { drains } = await host.stats();
  return { setAsideMiB: drains.peakSetAsideBytes / mib, budgetMiB: drains.budgetBytes / mib };
}

answer(async (plan: MemoryPlan): Promise<MemoryUse> => {
  let peakMiB = 0;
  const watch = async (): Promise<void> => {
    peakMiB = Math.max(peakMiB, ownMiB());
    await sleep(5);
  };
  const counted = await beside([watch], () => forkAll(plan));
  globalThis.gc?.();
  await sleep(150);
  return { peakMiB, closedMiB: ownMiB(), ...counted };
});
process.on('disconnect', () => process.exit());
