import { type FillOptions, MemoryImage } from 'vmfork/memory';
import type { TouchPlan } from 'vmfork/testing';
import { type Backend, Specimen } from '../backends.js';
import { mib, pageBytes } from '../guest.js';
import { effort, type Lab, type Suite } from '../lab.js';
import { atLeast, atMost, type Row, type Target } from '../results.js';
import { type Figures, sample } from '../sampling.js';
import { memoryOf } from '../system.js';

type Access = 'read' | 'write' | 'random' | 'sparse';
type Cost = Figures<'usPerPage' | 'filledMiB' | 'faults'>;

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
  const measure = async (
    name: string,
    backend: Backend,
    access: Access,
    samples: number,
    chill?: () => Promise<void>,
  ): Promise<Cost> => {
    lab.progress(`${name} ${access}`);
    const figures = await sample(effort(lab, samples), async () => {
      await chill?.();
      await using vm = await backend();
      await vm.probe.ping();
      const [before, faultsBefore] = [await memoryOf([vm.pid]), vm.faults?.() ?? Number.NaN];
      const { ms, pages } = await vm.probe.touch(planFor(access, sweptMiB));
      const filledMiB = (await memoryOf([vm.pid])).anonymousMiB - before.anonymousMiB;
      return {
        usPerPage: (1000 * ms) / pages,
        filledMiB,
        faults: (vm.faults?.() ?? Number.NaN) - faultsBefore,
      };
    });
    rows.push({ labels: { memory: name, cache: chill ? 'cold' : 'warm', access }, figures });
    return figures;
  };
  const measureAll = async (
    name: string,
    backend: Backend,
    samples: number,
  ): Promise<Record<Access, Cost>> => {
    const costs: Partial<Record<Access, Cost>> = {};
    for (const access of accesses) {
      costs[access] = await measure(name, backend, access, access === 'random' ? 3 * samples : samples);
    }
    return costs as Record<Access, Cost>;
  };

  await using specimen = await Specimen.make(lab, lab.dir, sweptMiB);
  await using image = await MemoryImage.open([specimen.layer]);
  const lazy = (options: FillOptions): Backend => specimen.lazy(image, { replay: false, ...options });
  await measureAll("the kernel's floor (fresh memory)", () => bootBlank(lab, specimen, sweptMiB), 1);
  const file = await measureAll('mapped (File back end)', specimen.file, 3);
  const plainHandler = await specimen.plainHandler();
  const plain = plainHandler && (await measureAll('plain 4 KiB handler', plainHandler, 3));
  const ours = await measureAll('lazy', lazy({}), 5);
  for (const kib of lab.quick ? [64] : [4, 16, 64, 256, 1024]) {
    await measureAll(`lazy, ${kib} KiB fills`, lazy({ fillBytes: kib * 1024 }), 1);
  }

  const replayGains: number[] = [];
  for (const access of accesses) {
    await using fresh = await MemoryImage.open([specimen.layer]);
    const first = await measure('lazy with replay, first sibling', specimen.lazy(fresh, {}), access, 1);
    const later = await measure('lazy with replay, later siblings', specimen.lazy(fresh, {}), access, 3);
    replayGains.push(first.faults.p50 / later.faults.p50);
  }

  await using onDisk = await Specimen.make(lab, lab.diskDir, sweptMiB);
  await using coldImage = await MemoryImage.open([onDisk.layer]);
  for (const access of ['read', 'random'] as const) {
    await measure('mapped (File back end)', onDisk.file, access, 1, () => onDisk.chill());
    await measure('lazy', onDisk.lazy(coldImage, { replay: false }), access, 1, () => onDisk.chill());
  }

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

async function bootBlank(lab: Lab, { host }: Specimen, sweptMiB: number): ReturnType<Backend> {
  const vm = await host.take();
  await vm.boot(lab.guest, sweptMiB + 16, false);
  return vm;
}
