import { type FillOptions, MemoryImage } from 'vmfork/memory';
import type { TouchPlan } from 'vmfork/testing';
import { type Backend, Specimen } from '../backends.js';
import { mib, pageBytes } from '../guest.js';
import { effort, type Lab, type Suite } from '../lab.js';
import { atLeast, atMost, type Row, type Target } from '../results.js';
import { type Figures, repeat, summariseEach } from '../sampling.js';
import { memoryOf } from '../system.js';

type Access = 'read' | 'write' | 'random' | 'sparse';
type Sample = Record<'usPerPage' | 'filledMiB' | 'faults', number>;
type Cost = Figures<keyof Sample>;
type Costs = Record<Access, Cost>;

const accesses: readonly Access[] = ['read', 'write', 'random', 'sparse'];

function planFor(access: Access, sweptMiB: number): TouchPlan {
  const plans = {
    read: {},
    write: { write: true },
    random: { order: 'random', seed: 1, pages: Math.round((0.02 * sweptMiB * mib) / pageBytes) },
    sparse: { stride: 64 },
  } as const;
  return { mib: sweptMiB, ...plans[access] };
}

/** What a page costs a guest on its first touch, for each way to back its memory. */
export const faultSuite: Suite = async (lab) => {
  const sweptMiB = lab.quick ? 16 : 256;
  const rows: Row[] = [];
  /** The back ends take turns, one sample each, so that a host whose speed drifts treats them alike. */
  const measure = async (
    backends: Record<string, Backend>,
    access: Access,
    samples: number,
    chill?: () => Promise<void>,
  ): Promise<Cost[]> => {
    const tallies = Object.entries(backends).map(([name, backend]) => ({
      name,
      backend,
      taken: [] as Sample[],
    }));
    await repeat(effort(lab, samples), async () => {
      for (const { name, backend, taken } of tallies) {
        lab.progress(`${name} ${access}`);
        await chill?.();
        taken.push(await touchOnce(backend, planFor(access, sweptMiB)));
      }
    });
    return tallies.map(({ name, taken }) => {
      const figures = summariseEach(taken);
      rows.push({ labels: { memory: name, cache: chill ? 'cold' : 'warm', access }, figures });
      return figures;
    });
  };
  const measureAll = async (backends: Record<string, Backend>, samples: number): Promise<Costs[]> => {
    const costs = Object.keys(backends).map(() => ({}) as Costs);
    for (const access of accesses) {
      const measured = await measure(backends, access, access === 'random' ? 5 * samples : samples);
      for (const [index, each] of costs.entries()) each[access] = measured[index] as Cost;
    }
    return costs;
  };

  await using specimen = await Specimen.make(lab, lab.dir, sweptMiB);
  await using image = await MemoryImage.open([specimen.layer]);
  const lazy = (options: FillOptions): Backend => specimen.lazy(image, { replay: false, ...options });
  await measureAll({ "the kernel's floor (fresh memory)": () => bootBlank(lab, specimen, sweptMiB) }, 1);
  const plainHandler = await specimen.plainHandler();
  const rivals = {
    lazy: lazy({}),
    'mapped (File back end)': specimen.file,
    ...(plainHandler && { 'plain 4 KiB handler': plainHandler }),
  };
  const [ours, file, plain] = (await measureAll(rivals, 5)) as [Costs, Costs, Costs?];
  for (const kib of lab.quick ? [64] : [4, 16, 64, 256, 1024]) {
    await measureAll({ [`lazy, ${kib} KiB fills`]: lazy({ fillBytes: kib * 1024 }) }, 1);
  }

  const replayGains: number[] = [];
  for (const access of accesses) {
    await using fresh = await MemoryImage.open([specimen.layer]);
    const faultsOf = async (who: string, samples: number): Promise<number> => {
      const [cost] = await measure(
        { [`lazy with replay, ${who}`]: specimen.lazy(fresh, {}) },
        access,
        samples,
      );
      return (cost as Cost).faults.p50;
    };
    replayGains.push((await faultsOf('first sibling', 1)) / (await faultsOf('later siblings', 5)));
  }

  await using onDisk = await Specimen.make(lab, lab.diskDir, sweptMiB);
  await using coldImage = await MemoryImage.open([onDisk.layer]);
  const cold = { 'mapped (File back end)': onDisk.file, lazy: onDisk.lazy(coldImage, { replay: false }) };
  for (const access of ['read', 'random'] as const) await measure(cold, access, 1, () => onDisk.chill());

  const us = (cost: Cost): number => cost.usPerPage.p50;
  const againstPlain: Target[] = !plain
    ? []
    : [
        atLeast(8, 'Sweep of writes, times cheaper than the plain handler', us(plain.write) / us(ours.write)),
        atLeast(4, 'Sweep of reads, times cheaper than the plain handler', us(plain.read) / us(ours.read)),
        atMost(1, "Random touches of 2%, time over the plain handler's", us(ours.random) / us(plain.random)),
        atMost(
          4,
          "Random touches of 2%, memory over the plain handler's",
          ours.random.filledMiB.p50 / plain.random.filledMiB.p50,
        ),
      ];
  if (!plain) lab.progress('uffd_on_demand_handler is not on PATH, so four targets are left out');
  return {
    tables: [{ title: `First touches in a guest, over ${sweptMiB} MiB`, rows }],
    targets: [
      ...againstPlain,
      atMost(1.4, 'Sweep of reads over the File back end', us(ours.read) / us(file.read)),
      atLeast(10, 'Faults of later siblings, times fewer (the worst access)', Math.min(...replayGains)),
    ],
  };
};

async function touchOnce(backend: Backend, plan: TouchPlan): Promise<Sample> {
  await using vm = await backend();
  await vm.probe.ping();
  const faults = (): number => vm.faults?.() ?? Number.NaN;
  const [before, faultsBefore] = [await memoryOf([vm.pid]), faults()];
  const { ms, pages } = await vm.probe.touch(plan);
  const filledMiB = (await memoryOf([vm.pid])).anonymousMiB - before.anonymousMiB;
  return { usPerPage: (1000 * ms) / pages, filledMiB, faults: faults() - faultsBefore };
}

async function bootBlank(lab: Lab, { host }: Specimen, sweptMiB: number): ReturnType<Backend> {
  const vm = await host.take();
  await vm.boot(lab.guest, sweptMiB + 16, false);
  return vm;
}
