import { randomBytes } from 'node:crypto';
import { open, unlink } from 'node:fs/promises';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Host, Snapshot, Vm } from 'vmfork';
import type { Probe, TouchPlan } from 'vmfork/testing';
import { unless } from '#lib/base/errors.js';
import { bootVm, mib, pageBytes, probeOf } from '../guest.js';
import { effort, type Lab, openHost, type Suite } from '../lab.js';
import { BareHost } from '../methods/bare-firecracker.js';
import { atLeast, atMost, type Row } from '../results.js';
import { elapsedMs, type Figures, sample, summarise } from '../sampling.js';

/** What tracking, draining and serving cost beside their plain counterparts. Each pair takes turns. */
export const runningSuite: Suite = async (lab) => {
  await using opened = await openHost(lab, { dir: lab.diskDir });
  const { host } = opened;
  const steady = await steadyWorkingSet(lab, host);
  const { figures: drain, snapshot } = await drainSpeed(lab, host);
  const restore = await restoreToReply(lab, host, snapshot);
  const neighbour = await besideNoisyNeighbour(lab, host, snapshot);
  const writeFaults = await writeFaultCost(lab, host);
  const rows: Row[] = [
    {
      labels: { what: 'µs per page to rewrite 256 MiB after a capture, and once more' },
      figures: { vmfork: writeFaults.protectedSweep, baseline: writeFaults.plain },
    },
    {
      labels: { what: 'The same for 2% of the pages, at random' },
      figures: { vmfork: writeFaults.protectedRandom, baseline: writeFaults.plainRandom },
    },
    {
      labels: { what: 'Page writes per ms on a steady 64 MiB' },
      figures: { vmfork: steady.tracked, baseline: steady.untracked },
    },
    {
      labels: { what: 'Drain, and a plain write, in MiB/s' },
      figures: { vmfork: drain.drain, baseline: drain.write },
    },
    {
      labels: { what: 'Restore to first reply in ms, lazy and File' },
      figures: { vmfork: restore.lazy, baseline: restore.mapped },
    },
    {
      labels: { what: 'p99 fault in µs, beside a faulting VM and alone' },
      figures: { vmfork: neighbour.beside, baseline: neighbour.alone },
    },
  ];
  return {
    tables: [{ title: 'Running costs', rows }],
    targets: [
      atLeast(
        0.95,
        "A running parent's speed over an untracked VM's",
        steady.tracked.p50 / steady.untracked.p50,
      ),
      atLeast(0.9, "The drain's speed over a plain write's", drain.drain.p50 / drain.write.p50),
      atMost(
        1.2,
        'Restore to first reply, lazy over the File back end',
        restore.lazy.p50 / restore.mapped.p50,
      ),
      atMost(
        5,
        'p99 fault latency beside a VM that faults without rest, over that alone',
        neighbour.beside.p50 / neighbour.alone.p50,
      ),
    ],
  };
};

async function steadyWorkingSet(lab: Lab, host: Host): Promise<Figures<'tracked' | 'untracked'>> {
  lab.progress('a steady working set');
  const writesPerMs = async (probe: Probe, forMs: number): Promise<number> => {
    await probe.startWriter({ mib: 64 });
    const start = performance.now();
    await sleep(forMs);
    return (await probe.stopWriter()) / (performance.now() - start);
  };
  await using bare = await BareHost.open(lab);
  const plain = await bare.take();
  await plain.boot(lab.guest, 128, false);
  await using vm = await bootVm(host, lab.guest, 128);
  const tracked = probeOf(vm);
  // Steady means after the blocks have been found to be hot.
  await writesPerMs(plain.probe, 300);
  await writesPerMs(tracked, lab.quick ? 300 : 4000);
  const forMs = lab.quick ? 100 : 400;
  return await sample(effort(lab, 9), async () => ({
    untracked: await writesPerMs(plain.probe, forMs),
    tracked: await writesPerMs(tracked, forMs),
  }));
}

async function drainSpeed(
  lab: Lab,
  host: Host,
): Promise<{ figures: Figures<'drain' | 'write'>; snapshot: Snapshot }> {
  lab.progress('the drain');
  const dirtyMiB = lab.quick ? 64 : 1024;
  let snapshot: Snapshot | undefined;
  const figures = await sample(effort(lab, 7), async () => {
    await snapshot?.close();
    await using vm = await bootVm(host, lab.guest, 1.25 * dirtyMiB);
    await probeOf(vm).fill({ mib: dirtyMiB, seed: 1 });
    // Pages that were just freed are far cheaper than others on a host that is a VM. Both get such pages.
    await plainWrite(join(lab.diskDir, 'plain'), dirtyMiB);
    const writeMs = await plainWrite(join(lab.diskDir, 'plain'), dirtyMiB);
    snapshot = await vm.checkpoint();
    const { drained } = snapshot;
    return {
      drain: (1000 * dirtyMiB) / (await elapsedMs(() => drained)),
      write: (1000 * dirtyMiB) / writeMs,
    };
  });
  return { figures, snapshot: snapshot as Snapshot };
}

/** The bytes come from memory, as a guest's do, and not from one buffer that stays in the CPU's cache. */
async function plainWrite(path: string, sizeMiB: number): Promise<number> {
  const bytes = Buffer.alloc(sizeMiB * mib, randomBytes(mib));
  const file = await open(path, 'w');
  const ms = await elapsedMs(() => file.write(bytes));
  await file.close();
  await unlink(path);
  return ms;
}

async function restoreToReply(lab: Lab, host: Host, snapshot: Snapshot): Promise<Figures<'lazy' | 'mapped'>> {
  lab.progress('restores');
  const once = async (memory: 'lazy' | 'mapped'): Promise<number> => {
    await host.warm({ count: 1 });
    await sleep(10);
    const start = performance.now();
    await using fork = await host.restore(snapshot, { memory });
    await probeOf(fork.children[0] as Vm).ping();
    return performance.now() - start;
  };
  // The first makes the flat file, which is not counted.
  await once('mapped');
  return sample(effort(lab, 150), async () => ({ lazy: await once('lazy'), mapped: await once('mapped') }));
}

async function besideNoisyNeighbour(
  lab: Lab,
  host: Host,
  snapshot: Snapshot,
): Promise<Figures<'alone' | 'beside'>> {
  lab.progress('a noisy neighbour');
  const [spanMiB, pages] = lab.quick ? [64, 50] : [1024, 500];
  const p99Us = async (noisy: boolean): Promise<number> => {
    await using fork = await host.restore(snapshot, { count: 2, replay: false });
    const [quiet, other] = fork.children;
    if (!quiet || !other) throw new Error('A child is missing.');
    // Its end is the fork's closing.
    if (noisy) {
      void probeOf(other)
        .touch({ mib: spanMiB, write: true, order: 'random', seed: 2 })
        .catch(unless('FIRECRACKER_EXITED'));
    }
    // Timed in the guest, one page at a time, so that the wait for a fault thread counts.
    const probe = probeOf(quiet);
    const costs: number[] = [];
    for (let i = 0; i < pages; i++) {
      const offset = Math.floor(((i + 0.5) * spanMiB * mib) / pages / pageBytes) * pageBytes;
      costs.push(1000 * (await probe.touch({ offset, length: pageBytes })).ms);
    }
    return summarise(costs).p99;
  };
  return sample(effort(lab, 7), async () => ({ alone: await p99Us(false), beside: await p99Us(true) }));
}

async function writeFaultCost(
  lab: Lab,
  host: Host,
): Promise<Figures<'protectedSweep' | 'plain' | 'protectedRandom' | 'plainRandom'>> {
  lab.progress('write-protect faults');
  const sweptMiB = lab.quick ? 16 : 256;
  await using vm = await bootVm(host, lab.guest, 2 * sweptMiB);
  const probe = probeOf(vm);
  await probe.fill({ mib: sweptMiB, seed: 1 });
  const twice = async (plan: TouchPlan): Promise<[number, number]> => {
    await using snapshot = await vm.checkpoint();
    await snapshot.drained;
    const usPerPage = async (): Promise<number> => {
      const { ms, pages } = await probe.touch({ mib: sweptMiB, write: true, ...plan });
      return (1000 * ms) / pages;
    };
    return [await usPerPage(), await usPerPage()];
  };
  return await sample(effort(lab, 3), async () => {
    const [protectedSweep, plain] = await twice({});
    const [protectedRandom, plainRandom] = await twice({ order: 'random', pages: 5 * sweptMiB });
    return { protectedSweep, plain, protectedRandom, plainRandom };
  });
}
