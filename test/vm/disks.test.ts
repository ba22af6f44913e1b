import {
  appendFileSync,
  copyFileSync,
  readdirSync,
  readFileSync,
  rmSync,
  statSync,
  truncateSync,
  writeFileSync,
} from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import type { Vm } from 'vmfork';
import { sha256 } from '../store/states.js';
import {
  boot,
  bytesHeld,
  childOf,
  eventually,
  expectConsistent,
  expectFailure,
  hostWithVm,
  mib,
  newDisk,
  onEachBench,
  openHost,
  patternOf,
  probe,
  reopen,
  scratchDir,
  sumOf,
  testUnless,
  whyNoFuse,
} from './setup.js';
import { whyNoImageOf, xfsDisk } from './system.js';

const writeDisk = (vm: Vm, seed: number, disk = 0) => probe(vm).writeDisk({ mib: 1, seed, disk });
const diskSums = (vms: Vm[], disk = 0) =>
  Promise.all(vms.map((vm) => probe(vm).checksumDisk({ mib: 1, disk })));
const sums = (...seeds: number[]) => seeds.map((seed) => sumOf(seed));

function diskOf(seed: number, dir = scratchDir(), sizeMiB = 1): string {
  const path = join(dir, `disk-${seed}`);
  writeFileSync(path, patternOf(seed));
  truncateSync(path, sizeMiB * mib);
  return path;
}

/** Forks a VM with a sparse disk in `dir`, has all write to it, and gives what the clone cost. */
async function diverge(binary: string, dir: string, mode = 'cloned') {
  const path = diskOf(1, dir, 64);
  const { vm } = await hostWithVm(
    binary,
    { drives: [{ path, id: 'data' }] },
    { dir: join(dir, 'store'), disks: mode },
  );
  await writeDisk(vm, 2);
  const { children, disks } = await vm.fork({ count: 3 });
  await Promise.all([writeDisk(vm, 3), writeDisk(children[0], 4), writeDisk(children[1], 5)]);
  expect(await diskSums([vm, ...children, await childOf(children[0])])).toEqual(sums(3, 4, 5, 2, 4));
  expect(readFileSync(path).subarray(0, mib).equals(patternOf(3))).toBe(true);
  const clone = statSync(children[2].drives[0].path);
  expect([clone.size, clone.blocks * 512 < 2 * mib]).toEqual([64 * mib, true]);
  expect(sha256(readFileSync(children[0].drives[0].path).subarray(0, mib))).toBe(sha256(patternOf(4)));
  return disks;
}

onEachBench((binary) => {
  test('parent and children each read what they wrote to a cloned drive, which is copied without its holes', async () => {
    const [cost] = await diverge(binary, scratchDir());
    expect(cost).toEqual({
      id: 'data',
      mode: 'cloned',
      reflinked: cost.reflinked,
      copiedBytes: cost.reflinked ? 0 : mib,
      ms: expect.any(Number),
    });
  });

  testUnless(whyNoFuse, 'by default the drive is served, and nothing is copied', async () => {
    const cost = { id: 'data', mode: 'served', reflinked: false, copiedBytes: 0, ms: 0 };
    expect(await diverge(binary, scratchDir(), 'auto')).toEqual([cost]);
  });

  testUnless(whyNoImageOf('xfs'), 'on XFS a cloned drive is reflinked', async () => {
    expect(await diverge(binary, await xfsDisk())).toMatchObject([{ reflinked: true, copiedBytes: 0 }]);
  });

  test.each(['live', 'copy'])(
    'disk and memory show one instant in a %s fork of a guest that writes both',
    async (strategy) => {
      const { vm } = await hostWithVm(binary, { drives: [{ path: newDisk() }] });
      await probe(vm).startWriter({ offsetMiB: 8, mib: 1, disk: 0 });
      let parent = vm;
      for (let generation = 0; generation < 6; generation++) {
        const child = await childOf(parent, { strategy, memory: generation === 5 ? 'mapped' : 'lazy' });
        await expectConsistent(parent);
        await parent.kill();
        parent = child;
      }
      expect(await expectConsistent(parent)).toBeGreaterThan(0);
    },
  );

  test.each(['auto', 'cloned'])(
    'disk and memory show one instant in every member of a family that writes while it forks (%s)',
    async (disks) => {
      const { host, vm } = await hostWithVm(binary, { drives: [{ path: newDisk(), copy: true }] }, { disks });
      await probe(vm).startWriter({ offsetMiB: 8, mib: 1, disk: 0 });
      let parent = vm;
      for (let generation = 0; generation < 4; generation++) {
        await (await parent.snapshot({ name: `${generation}` })).close();
        const { children } = await parent.fork({ count: 2 });
        await parent.rollback(`${Math.floor(generation / 2)}`);
        for (const member of [parent, ...children]) await expectConsistent(member);
        await Promise.all([parent.kill(), children[0].kill()]);
        parent = children[1];
      }
      const writes = await expectConsistent(parent);
      await parent.suspend();
      expect(await expectConsistent(await (await reopen(host, { disks })).wake(parent.id))).toBeGreaterThan(
        writes,
      );
    },
  );

  test.each(['auto', 'cloned'])(
    'a snapshot stores only what was written since the last (%s)',
    async (disks) => {
      const { host, vm } = await hostWithVm(
        binary,
        { drives: [{ path: diskOf(1, scratchDir(), 8) }] },
        { disks },
      );
      await probe(vm).writeDisk({ offsetMiB: 1, mib: 6, seed: 2 });
      await vm.snapshot({ name: 'base' });
      const [child] = (await (await reopen(host, { disks })).restore('base')).children;
      for (const seed of [3, 4]) {
        await probe(child).writeDisk({ offsetMiB: seed, mib: 1, seed, order: 'random' });
        const { ownBytes } = await (await child.snapshot()).info();
        expect(ownBytes / mib).toBeCloseTo(1.1, 0);
      }
    },
  );

  test.each(['auto', 'cloned'])('a drive may end inside a page, or be empty (%s)', async (disks) => {
    const [odd, empty] = [diskOf(1), newDisk(0)];
    appendFileSync(odd, 'tail');
    const { host, vm } = await hostWithVm(binary, { drives: [{ path: odd }, { path: empty }] }, { disks });
    await vm.snapshot({ name: 'odd' });
    const [{ drives }] = (await (await reopen(host, { disks })).restore('odd')).children;
    expect(drives.map(({ path }) => sha256(readFileSync(path)))).toEqual(
      [odd, empty].map((path) => sha256(readFileSync(path))),
    );
  });

  test.each(['auto', 'cloned'])(
    "children get what another program wrote to the user's file (%s)",
    async (disks) => {
      const path = diskOf(1, scratchDir(), 2);
      const { vm } = await hostWithVm(binary, { drives: [{ path }] }, { disks });
      const before = await childOf(vm);
      writeFileSync(path, patternOf(5), { flag: 'r+' });
      await probe(vm).writeDisk({ offsetMiB: 1, mib: 1, seed: 6 });
      const after = await childOf(vm);
      expect(await diskSums([before, vm, after])).toEqual(sums(1, 5, 5));
      expect(await probe(after).checksumDisk({ offsetMiB: 1 })).toBe(sumOf(6, 1));
    },
  );

  test('snapshots, rollback, suspension and gc include the disks, and free them in the end', async () => {
    const path = diskOf(1);
    const first = await hostWithVm(binary, { drives: [{ path }, { path: diskOf(7) }] });
    await (await first.vm.snapshot({ name: 'one' })).close();
    await writeDisk(first.vm, 2);
    await first.vm.rollback('one');
    expect(await diskSums([first.vm])).toEqual(sums(1));
    await writeDisk(first.vm, 3);
    await first.vm.suspend();
    // Since the rollback, the VM has had a clone.
    expect(readFileSync(path).equals(patternOf(2))).toBe(true);
    rmSync(path);

    const host = await reopen(first.host);
    await host.gc();
    const vms = [await host.wake(first.vm.id), ...(await host.restore('one')).children];
    await host.snapshots.delete('one');
    await host.gc();
    expect([await diskSums(vms), await diskSums(vms, 1)]).toEqual([sums(3, 1), sums(7, 7)]);
    await host.close();
    expect(readdirSync(join(host.dir, 'layers'))).toEqual([]);
  });

  test('an archive carries every drive to another store', async () => {
    const drives = [{ path: diskOf(1) }, { path: diskOf(7), readOnly: true }];
    const { host, vm } = await hostWithVm(binary, { drives });
    await writeDisk(vm, 2);
    const archive = join(scratchDir(), 'vm.tar.gz');
    await host.snapshots.export(await vm.snapshot({ name: 'moved' }), archive);
    await host.close();
    for (const path of [host.dir, ...drives.map((drive) => drive.path)]) rmSync(path, { recursive: true });

    const other = await openHost(binary);
    await other.snapshots.import({ archive });
    const { children } = await other.restore('moved', { count: 2 });
    await writeDisk(children[0], 3);
    expect([await diskSums(children), await diskSums(children, 1)]).toEqual([sums(3, 2), sums(7, 7)]);
  });

  test('a read-only drive is shared, and a kept snapshot notices when it has changed', async () => {
    const path = diskOf(1);
    const { host, vm } = await hostWithVm(binary, { drives: [{ path, readOnly: true }] });
    const fork = await vm.fork();
    expect([fork.disks, fork.children[0].drives]).toEqual([[], [{ id: 'drive0', path, readOnly: true }]]);
    await expectFailure(writeDisk(fork.children[0], 2), 'SYSTEM_ERROR');
    expect(await diskSums([...fork.children])).toEqual(sums(1));
    await fork.snapshot.keep({ name: 'kept' });
    const next = await reopen(host);
    copyFileSync(diskOf(2), path);
    await expectFailure(next.restore('kept'), 'DRIVE_CHANGED', /disk-1/);
  });

  test("with `copy`, the user's files are never written and may go away", async () => {
    const drives = [
      { path: diskOf(1), copy: true },
      { path: diskOf(7), copy: true, readOnly: true },
    ];
    const { host, vm } = await hostWithVm(binary, { drives });
    await writeDisk(vm, 2);
    expect(readFileSync(drives[0].path).equals(patternOf(1))).toBe(true);
    for (const { path } of drives) rmSync(path);
    const child = await childOf(vm);
    await vm.kill();
    const grandchild = await childOf(child);
    expect([await diskSums([grandchild]), await diskSums([grandchild], 1)]).toEqual([sums(2), sums(7)]);
    await Promise.all([child.kill(), grandchild.kill()]);
    await eventually(() => expect(bytesHeld(host)).toBe(0));
  });

  test('no second VM gets a file that is being written, in this host or another', async () => {
    const path = newDisk();
    const { host, vm } = await hostWithVm(binary, { drives: [{ path }] });
    const other = await openHost(binary);
    await expectFailure(boot(host, { drives: [{ path }] }), 'WRITABLE_DRIVE', /copy: true/);
    await expectFailure(boot(other, { drives: [{ path, readOnly: true }] }), 'WRITABLE_DRIVE');
    await vm.kill();
    await expectFailure(boot(other, { drives: [{ path }, { path }] }), 'WRITABLE_DRIVE');
    await writeDisk(await boot(other, { drives: [{ path }] }), 2);
  });

  test('no VM gets to write a file that the children of another read', async () => {
    const path = diskOf(1);
    const { host, vm } = await hostWithVm(binary, { drives: [{ path, readOnly: true }] });
    const child = await childOf(vm);
    await vm.kill();
    await expectFailure(boot(host, { drives: [{ path }] }), 'WRITABLE_DRIVE');
    await using point = await child.snapshot();
    await child.kill();
    await boot(host, { drives: [{ path }] });
    await expectFailure(host.restore(point), 'WRITABLE_DRIVE');
  });

  test('a drive that was deleted or replaced under a VM is not mistaken for its own', async () => {
    const path = diskOf(1);
    const { vm } = await hostWithVm(binary, { drives: [{ path }] });
    await writeDisk(vm, 2);
    rmSync(path);
    await expectFailure(vm.fork(), 'DRIVE_CHANGED', /disk-1/);
    copyFileSync(diskOf(3), path);
    await expectFailure(vm.fork(), 'DRIVE_CHANGED', /disk-1/);
    expect(await diskSums([vm])).toEqual(sums(2));
  });

  test('each child gets its own clone of a writable pmem drive', async () => {
    const path = diskOf(1, scratchDir(), 2);
    const { vm } = await hostWithVm(binary, { drives: [{ path, kind: 'pmem' }] });
    const paths = (await vm.fork({ count: 2 })).children.map(({ drives }) => drives[0].path);
    expect(new Set([path, ...paths].map((each) => statSync(each).ino)).size).toBe(3);
    for (const each of paths) expect(readFileSync(each).equals(readFileSync(path))).toBe(true);
  });
});
