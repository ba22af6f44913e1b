// A new process that starts one family of VMs, and says what it costs.
import { Host, type HostOptions, type MemoryMode, type Vm } from 'vmfork';
import { native } from '#lib/base/native.js';
import { probeOf, verifyPattern } from '../guest.js';
import { answer } from '../second-process.js';
import { footprint, memoryOf, sharedFilesMiB } from '../system.js';

/** `generations` has three of four each, and in each the first `count` VMs fork. */
export interface FamilyPlan {
  shape: 'fork' | 'generations' | 'restores';
  count: number;
  readMiB: number;
  order: 'sequential' | 'random';
  memory?: MemoryMode;
}

export interface FamilyRequest extends FamilyPlan {
  host: HostOptions & { dir: string };
  /** A guest that has done nothing yet. */
  snapshot: string;
}

export interface Cost {
  /** Their PSS, in which our shared files count whole, mapped or not. */
  theirsMiB: number;
  /** How much more this process holds than before or after them. */
  oursMiB: number;
}

let reads = 0;

async function read(vm: Vm, { readMiB, order }: FamilyPlan): Promise<void> {
  await probeOf(vm).touch({ mib: readMiB, order, seed: ++reads });
}

async function forkReaders(parent: Vm, count: number, plan: FamilyPlan): Promise<readonly Vm[]> {
  const { children, drained } = await parent.fork({ count, memory: plan.memory });
  await Promise.all([...children.map((child) => read(child, plan)), drained]);
  return children;
}

async function start(host: Host, root: Vm, plan: FamilyPlan): Promise<readonly Vm[]> {
  if (plan.shape === 'fork') return forkReaders(root, plan.count, plan);
  const all: Vm[] = [];
  if (plan.shape === 'generations') {
    for (let generation = 0, parents = [root]; generation < 3; generation++) {
      const first = all.length;
      for (const parent of parents) all.push(...(await forkReaders(parent, 4, plan)));
      parents = all.slice(first, first + plan.count);
    }
    return all;
  }
  const { id } = await root.snapshot();
  while (all.length < plan.count) {
    const [vm] = (await host.restore(id, { memory: plan.memory })).children as [Vm];
    await read(vm, plan);
    all.push(vm);
  }
  return all;
}

answer(async (request: FamilyRequest): Promise<Cost> => {
  const { memory, readMiB } = request;
  await using host = await Host.open(request.host);
  const [root] = (await host.restore(request.snapshot, { memory: 'lazy' })).children as [Vm];
  // More than is read, so that reading ahead costs what it does.
  await probeOf(root).fill({ mib: 2 * readMiB, seed: 1 });
  const before = await footprint(host.dir);
  const vms = [...(await start(host, root, request))];
  const during = await footprint(host.dir);
  const { pssMiB, shmemMiB } = await memoryOf(vms.map(({ pid }) => pid));
  const theirsMiB = memory === 'mapped' ? pssMiB : pssMiB - shmemMiB + (await sharedFilesMiB());
  for (const [turn, vm] of vms.entries()) await verifyPattern(probeOf(vm), { mib: readMiB, seed: 1 }, turn);
  await Promise.all(vms.map((vm) => vm.close()));
  vms.length = 0;
  await native().trimHeap();
  // V8's heap shrinks by itself after the start, which alone would hide some of the growth.
  const withoutMiB = Math.min(before.memoryMiB, (await footprint(host.dir)).memoryMiB);
  return { theirsMiB, oursMiB: Math.max(0, during.memoryMiB - withoutMiB) };
});
process.on('disconnect', () => process.exit());
