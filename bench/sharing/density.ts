import { bootVm } from '../guest.js';
import { type Lab, openHost } from '../lab.js';
import { atMost, type Row, type SuiteResult } from '../results.js';
import { single } from '../sampling.js';
import { SecondProcess } from '../second-process.js';
import type { Cost, FamilyPlan, FamilyRequest } from './density-main.js';

/** What relatives that read the same memory cost together. */
export async function measureDensity(lab: Lab): Promise<SuiteResult> {
  const [readMiB, children, restores] = lab.quick ? [8, 2, 2] : [256, 16, 100];
  const rows: Row[] = [];
  // What earlier families left in this process would hide what the next one takes.
  const measure = async (who: string, plan: FamilyPlan): Promise<Cost> => {
    const labels = { who, readMiB: plan.readMiB, order: plan.order, memory: plan.memory ?? 'default' };
    lab.progress(Object.values(labels).join(' '));
    await using opened = await openHost(lab);
    {
      await using vm = await bootVm(opened.host, lab.guest, 2 * readMiB + 16);
      await (await vm.snapshot({ name: 'new' })).close();
    }
    await using fresh = new SecondProcess<FamilyRequest, Cost>('./sharing/density-main.js');
    const host = { firecracker: lab.firecracker, dir: opened.host.dir };
    const cost = await fresh.ask({ ...plan, host, snapshot: 'new' });
    rows.push({ labels, figures: { theirsMiB: single(cost.theirsMiB), oursMiB: single(cost.oursMiB) } });
    return cost;
  };
  const total = async (who: string, plan: FamilyPlan): Promise<number> => {
    const { theirsMiB, oursMiB } = await measure(who, plan);
    return theirsMiB + oursMiB;
  };
  const overMapped = async (who: string, plan: FamilyPlan): Promise<number> =>
    (await total(who, plan)) / (await measure(who, { ...plan, memory: 'mapped' })).theirsMiB;

  const fork = { shape: 'fork', count: children, readMiB, order: 'sequential' } as const;
  const line = { ...fork, shape: 'generations', count: 1 } as const;
  const oneAtATime = { ...fork, shape: 'restores', count: restores, readMiB: readMiB / 2 } as const;
  const [siblings, twelve] = [`${children} children`, '4 + 4 + 4 descendants'];
  const targets = [
    atMost(1.15, `${siblings} reading in order, memory over mapped`, await overMapped(siblings, fork)),
    atMost(
      1.5,
      'Three generations of four reading in order, over one copy',
      (await total(twelve, line)) / readMiB,
    ),
    atMost(
      1.15,
      `${restores} restores, one at a time, memory over mapped`,
      await overMapped(`${restores} restores`, oneAtATime),
    ),
  ];
  if (!lab.quick) {
    const order = 'random';
    targets.push(
      atMost(
        1.15,
        `${siblings} reading at random, memory over mapped`,
        await overMapped(siblings, { ...fork, order }),
      ),
      atMost(
        1.5,
        'Three generations of four reading at random, over one copy',
        (await total(twelve, { ...line, order })) / readMiB,
      ),
      atMost(
        1.5,
        'Three generations in which every VM forks four, over one copy',
        (await total('4 + 16 + 64 descendants', { ...line, count: 16 })) / readMiB,
      ),
    );
    await measure(siblings, { ...fork, memory: 'lazy' });
  }
  return { tables: [{ title: 'Memory of relatives that read the same pages', rows }], targets };
}
