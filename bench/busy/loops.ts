import type { Host, Vm } from 'vmfork';
import { bootVm, probeOf } from '../guest.js';
import type { Lab } from '../lab.js';

export type Step = () => Promise<unknown>;

/** Repeats each step without rest, side by side, for as long as the work lasts. */
export async function beside<Value>(steps: readonly Step[], work: () => Promise<Value>): Promise<Value> {
  let isOver = false;
  const loops = steps.map(async (step) => {
    while (!isOver) await step();
  });
  const working = work().finally(() => {
    isOver = true;
  });
  return (await Promise.all([working, ...loops]))[0];
}

export async function bootMany(lab: Lab, host: Host, count: number, memoryMiB: number): Promise<Vm[]> {
  const vms: Vm[] = [];
  while (vms.length < count) vms.push(await bootVm(host, lab.guest, memoryMiB));
  return vms;
}

/** A step that changes a little memory, forks, has every child answer, and closes them. */
export function forking(parent: Vm, count = 1): Step {
  const probe = probeOf(parent);
  let seed = 0;
  return async () => {
    await probe.fill({ length: 65536, seed: ++seed });
    await using fork = await parent.fork({ count });
    await Promise.all(fork.children.map((child) => probeOf(child).ping()));
  };
}
