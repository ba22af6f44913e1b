import { open } from 'node:fs/promises';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Host, Vm } from 'vmfork';
import { runTool } from '#lib/base/run-tool.js';
import { bareProbe, bootVm, mib, pageBytes, probeOf, verifyTile } from '../guest.js';
import { effort, type Lab, openHost, type Suite, scratch } from '../lab.js';
import { atMost, type Row, type Target } from '../results.js';
import { elapsedMs, type Figures, inTurns, type Summary, sample, single, summarise } from '../sampling.js';
import { usedMiB } from '../system.js';

const memoryMiB = 256;
const diskBytes = 32 * 2 ** 30;
const children = 16;
const accesses = ['sequential write', 'sequential read', 'random write', 'random read'] as const;

type Access = (typeof accesses)[number];
type Compare = (limit: number, what: string, measured: Summary, baseline: Summary) => void;

/** What a written disk adds to a fork, and what serving it costs the guest. All of it runs on `diskDir`. */
export const diskSuite: Suite = async (lab) => {
  const rows: Row[] = [];
  const targets: Target[] = [];
  const compare: Compare = (limit, what, measured, baseline) => {
    rows.push({ labels: { what }, figures: { measured, baseline } });
    targets.push(atMost(limit, what, measured.p50 / baseline.p50));
  };
  await using files = await scratch(lab.diskDir);
  const image = join(files.path, 'empty');
  const file = await open(image, 'w');
  await file.truncate(diskBytes).finally(() => file.close());

  const [small, large] = lab.quick ? [4, 8] : [1024, 8192];
  for (const writtenMiB of [small, large]) {
    const fork = await forksAfterWriting(lab, image, writtenMiB, writtenMiB === small ? 15 : 5);
    const written = `${writtenMiB} MiB just written, over no disk`;
    compare(2, `Pause in ms, ${written}`, fork.pauseWith, fork.pauseWithout);
    compare(1.25, `Last reply of ${children} in ms, ${written}`, fork.lastWith, fork.lastWithout);
  }
  await compareStorage(lab, image, compare);
  await compareAccess(lab, image, compare);
  return { tables: [{ title: 'Disks', rows }], targets };
};

/** A Linux guest would put its own cache between the commands and the disk. */
function bootWith(host: Host, image: string | undefined): Promise<Vm> {
  return bootVm(host, bareProbe, memoryMiB, image ? [{ path: image, copy: true }] : []);
}

async function forksAfterWriting(
  lab: Lab,
  image: string,
  writtenMiB: number,
  samples: number,
): Promise<Figures<`${'pause' | 'last'}${'With' | 'Without'}`>> {
  lab.progress(`forks after writing ${writtenMiB} MiB`);
  await using opened = await openHost(lab, { dir: lab.diskDir });
  const { host } = opened;
  const forkOf = async (parent: Vm, check?: (child: Vm) => Promise<void>): Promise<[number, number]> => {
    await host.warm({ count: children });
    await sleep(lab.quick ? 0 : 60);
    const start = performance.now();
    await using fork = await parent.fork({ count: children });
    await Promise.all(fork.children.map((child) => probeOf(child).ping()));
    const lastMs = performance.now() - start;
    for (const child of fork.children) await check?.(child);
    return [fork.timings.pauseMs, lastMs];
  };
  return await sample(effort(lab, samples), async (turn) => {
    const seed = turn + 1;
    // The baseline comes first, so that it meets none of the disk's writeback.
    await using bare = await bootWith(host, undefined);
    await probeOf(bare).fill({ mib: 1, seed });
    const [pauseWithout, lastWithout] = await forkOf(bare);
    await using parent = await bootWith(host, image);
    await tile(parent, writtenMiB, seed);
    const [pauseWith, lastWith] = await forkOf(parent, (child) =>
      verifyTile(probeOf(child), (writtenMiB - 1) * mib, seed),
    );
    await parent.close();
    await sleep(lab.quick ? 0 : 1000);
    return { pauseWith, pauseWithout, lastWith, lastWithout };
  });
}

async function compareStorage(lab: Lab, image: string, compare: Compare): Promise<void> {
  lab.progress('storage');
  await using opened = await openHost(lab, { dir: lab.diskDir });
  const { host } = opened;
  await using vm = await bootWith(host, image);
  await tile(vm, lab.quick ? 16 : 1024, 1);
  await (await vm.snapshot()).close();

  // The file system's own count includes files that have no name.
  const usedKiB = async (): Promise<number> => {
    await runTool({ program: 'sync', debianPackage: 'coreutils' }, ['--file-system', host.dir]);
    return 1024 * (await usedMiB(host.dir));
  };
  const before = await usedKiB();
  {
    await using fork = await vm.fork({ count: children });
    await Promise.all([fork.drained, ...fork.children.map((child) => verifyTile(probeOf(child), 0, 1))]);
    compare(
      1,
      'KiB of storage for each idle child, over 1 MiB',
      single(Math.max(0, (await usedKiB()) - before) / children),
      single(1024),
    );
  }
  await probeOf(vm).writeDisk({ mib: 10, seed: 2, order: 'random' });
  await using snapshot = await vm.snapshot();
  compare(
    1.1,
    'KiB of a snapshot, over the 10 MiB written',
    single((await snapshot.info()).ownBytes / 1024),
    single(10 * 1024),
  );
}

async function compareAccess(lab: Lab, image: string, compare: Compare): Promise<void> {
  const [spanMiB, depth] = lab.quick ? [1, 4] : [32, 200];
  lab.progress(`reads and writes, at depths 1 and ${depth}`);
  await using served = await openHost(lab, { dir: lab.diskDir });
  await using plain = await openHost(lab, { dir: lab.diskDir, disks: 'cloned' });
  for (const [{ host }, levels] of [
    [plain, 1],
    [served, depth],
  ] as const) {
    await using vm = await bootWith(host, image);
    await probeOf(vm).writeDisk({ mib: spanMiB, seed: 1 });
    // Each level rewrites a slice of its own, so the deepest has pages in all of them.
    const length = Math.floor((spanMiB * mib) / depth / pageBytes) * pageBytes;
    for (let level = 1; level <= levels; level++) {
      if (level > 1) await probeOf(vm).writeDisk({ offset: (level - 1) * length, length, seed: level });
      await (await vm.snapshot({ name: `depth ${level}` })).close();
    }
  }

  // Each access meets a new child, whose disk is all its snapshot's.
  const microsecondsPerPage = async (host: Host, level: number, access: Access): Promise<number> => {
    await using fork = await host.restore(`depth ${level}`);
    const probe = probeOf(fork.children[0] as Vm);
    const range = { mib: spanMiB, order: access.startsWith('random') ? 'random' : 'sequential' } as const;
    await probe.checksumDisk({ offsetMiB: spanMiB, length: pageBytes });
    const ms = await elapsedMs(() =>
      access.endsWith('write') ? probe.writeDisk({ ...range, seed: 1000 }) : probe.readDisk(range),
    );
    return (1000 * ms) / ((spanMiB * mib) / pageBytes);
  };
  for (const level of [1, depth]) {
    for (const access of accesses) {
      const pairs: [number, number][] = [];
      for (let turn = 0; turn < effort(lab, 5).atLeast; turn++) {
        pairs.push(
          await inTurns(
            turn,
            () => microsecondsPerPage(served.host, level, access),
            () => microsecondsPerPage(plain.host, 1, access),
          ),
        );
      }
      const [measured, baseline] = [summarise(pairs.map(([us]) => us)), summarise(pairs.map(([, us]) => us))];
      compare(1.5, `µs per ${access} at depth ${level}, over a plain file`, measured, baseline);
    }
  }
}

async function tile(vm: Vm, sizeMiB: number, seed: number): Promise<void> {
  await probeOf(vm).fill({ mib: 1, seed });
  await probeOf(vm).tileDisk({ mib: sizeMiB });
}
