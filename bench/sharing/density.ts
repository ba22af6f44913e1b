import type { Host, MemoryMode, Vm } from 'vmfork';
import type { TouchPlan } from 'vmfork/testing';
import { bootVm, probeOf, verifyPattern } from '../guest.js';
import { type Lab, openHost } from '../lab.js';
import { atMost, type Row, type SuiteResult } from '../results.js';
import { single } from '../sampling.js';
import { footprint, memoryOf, sharedFilesMiB } from '../system.js';

type Memory = MemoryMode | undefined;
/** Starts VMs from a parent that has filled its memory, and has each of them `read`. */
type Family = (host: Host, parent: Vm, memory: Memory, read: (vm: Vm) => Promise<void>) => Promise<Vm[]>;

interface Cost {
  /** Their PSS, in which our shared files count whole, mapped or not. */
  theirsMiB: number;
  /** How much this process has grown. */
  oursMiB: number;
}

function together(count: number): Family {
  return async (_host, parent, memory, read) => {
    const { children, drained } = await parent.fork({ count, memory });
    await Promise.all([...children.map(read), drained]);
    return [...children];
  };
}

/** In each generation, all read, and then the first `parents` of them fork four. */
function generations(parents: number): Family {
  return async (host, root, memory, read) => {
    const all: Vm[] = [];
    let last = [root];
    for (let generation = 0; generation < 3; generation++) {
      const next: Vm[] = [];
      for (const parent of last.slice(0, parents))
        next.push(...(await together(4)(host, parent, memory, read)));
      all.push(...next);
      last = next;
    }
    return all;
  };
}

function oneAtATime(count: number): Family {
  return async (host, parent, memory, read) => {
    const { id } = await parent.snapshot();
    const vms: Vm[] = [];
    while (vms.length < count) {
      const [vm] = (await host.restore(id, { memory })).children as [Vm];
      await read(vm);
      vms.push(vm);
    }
    return vms;
  };
}

async function costOf(
  lab: Lab,
  family: Family,
  memory: Memory,
  plan: TouchPlan & { mib: number },
): Promise<Cost> {
  await using opened = await openHost(lab);
  const parent = await bootVm(opened.host, lab.guest, 2 * plan.mib + 16);
  // More than is read, so that reading ahead costs what it does.
  await probeOf(parent).fill({ mib: 2 * plan.mib, seed: 1 });
  const before = await footprint(lab.dir);
  let seed = 0;
  const vms = await family(opened.host, parent, memory, async (vm) => {
    await probeOf(vm).touch({ ...plan, seed: ++seed });
  });
  const oursMiB = Math.max(0, (await footprint(lab.dir)).memoryMiB - before.memoryMiB);
  const { pssMiB, shmemMiB } = await memoryOf(vms.map(({ pid }) => pid));
  const theirsMiB = memory === 'mapped' ? pssMiB : pssMiB - shmemMiB + (await sharedFilesMiB());
  for (const [turn, vm] of vms.entries()) await verifyPattern(probeOf(vm), { mib: plan.mib, seed: 1 }, turn);
  return { theirsMiB, oursMiB };
}

/** What relatives that read the same memory cost together. */
export async function measureDensity(lab: Lab): Promise<SuiteResult> {
  const [mib, many] = lab.quick ? [16, 6] : [256, 100];
  const rows: Row[] = [];
  const measure = async (
    who: string,
    family: Family,
    memory: Memory,
    plan: TouchPlan & { mib: number },
  ): Promise<Cost> => {
    lab.progress(`${who}, ${memory ?? 'by default'}`);
    const cost = await costOf(lab, family, memory, plan);
    const labels = { who, readMiB: plan.mib, order: plan.order ?? 'sequential', memory: memory ?? 'default' };
    rows.push({ labels, figures: { theirsMiB: single(cost.theirsMiB), oursMiB: single(cost.oursMiB) } });
    return cost;
  };
  const total = async (who: string, family: Family, plan: TouchPlan & { mib: number }): Promise<number> => {
    const { theirsMiB, oursMiB } = await measure(who, family, undefined, plan);
    return theirsMiB + oursMiB;
  };
  const overMapped = async (
    who: string,
    family: Family,
    plan: TouchPlan & { mib: number },
  ): Promise<number> =>
    (await total(who, family, plan)) / (await measure(who, family, 'mapped', plan)).theirsMiB;

  const inOrder = await overMapped('16 children', together(16), { mib });
  const atRandom = await overMapped('16 children', together(16), { mib, order: 'random' });
  await measure('16 children', together(16), 'lazy', { mib });
  const line = await total('4 + 4 + 4 descendants', generations(1), { mib });
  const randomLine = await total('4 + 4 + 4 descendants', generations(1), { mib, order: 'random' });
  const tree = lab.quick ? [] : [await total('4 + 16 + 64 descendants', generations(16), { mib })];
  const restored = await overMapped(`${many} restores`, oneAtATime(many), { mib: mib / 2 });
  return {
    tables: [{ title: 'Memory of relatives that read the same pages', rows }],
    targets: [
      atMost(1.15, '16 children reading in order, memory over mapped', inOrder),
      atMost(1.15, '16 children reading at random, memory over mapped', atRandom),
      atMost(1.5, 'Three generations of four reading in order, over one copy', line / mib),
      atMost(1.5, 'The same at random', randomLine / mib),
      ...tree.map((each) => atMost(1.5, 'The same in order, where every VM forks four', each / mib)),
      atMost(1.15, `${many} restores, one at a time, memory over mapped`, restored),
    ],
  };
}
