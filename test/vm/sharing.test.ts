// Relatives hold one copy of the pages that none of them has changed, and see nothing else of each other.
import { existsSync, readFileSync, statSync, writeFileSync } from 'node:fs';
import { setImmediate } from 'node:timers/promises';
import { expect, test } from 'vitest';
import type { Vm } from 'vmfork';
import { arenaFileOffset, checksumOf } from 'vmfork/testing';
import { underJailer } from '../host/jailed.js';
import { heldDrains } from '../memory/setup.js';
import { expectFilled, filledVm } from './filled.js';
import {
  onEachSharingBench,
  reclaim,
  sharedFilesOf,
  statusField,
  whyNoReclaim,
  whyNoSharing,
} from './kernel.js';
import {
  boot,
  childOf,
  childPids,
  eventually,
  expectConsistent,
  expectSeeds,
  hostWithVm,
  mib,
  newDisk,
  openHost,
  page,
  patternOf,
  probe,
  sumOf,
  testUnless,
  write,
} from './setup.js';

const shared = { memory: 'shared' } as const;
const fileOf = ({ pid }: Vm) => statSync(sharedFilesOf(pid)[0]);
const heldMiB = (vm: Vm) => (fileOf(vm).blocks * 512) / mib;

onEachSharingBench((binary) => {
  test('children hold one copy of what they read, and stats count it once', async () => {
    const host = await openHost(binary);
    const parent = await filledVm(host);
    const fork = await parent.fork({ count: 4 });
    expect(fork).toMatchObject({ memory: 'shared', strategy: 'live', fallback: undefined });
    await expectFilled(fork.children);
    const [writer, ...readers] = fork.children;
    await probe(writer).fill({ mib: 16, seed: 2 });
    await expectFilled([parent, ...readers]);

    const { vms, sharedBytes } = await host.stats();
    expect(new Set(fork.children.map((child) => fileOf(child).ino)).size).toBe(1);
    expect(sharedBytes).toBe(heldMiB(writer) * mib);
    expect(sharedBytes / mib).toBeCloseTo(33, -1);
    const usageOf = ({ id }: Vm) => vms.find((each) => each.id === id) ?? expect.unreachable();
    for (const reader of readers) {
      // What the writer has made its own. The rest is Firecracker's, and less than that.
      expect((usageOf(writer).privateBytes - usageOf(reader).privateBytes) / mib).toBeCloseTo(16, -1);
      expect(usageOf(reader).sharedBytes).toBeGreaterThan(30 * mib);
      expect(reader.stats()).toMatchObject({ memory: 'shared', whyNotLive: undefined });
      expect(reader.stats().filledBytes).toBeLessThan(4 * mib);
    }
    await fork.close();
    expect((await host.stats()).sharedBytes).toBe(0);
    await eventually(() => expect(sharedFilesOf(process.pid)).toEqual([]));
  });

  test('auto shares where there are relatives, and lazy never does', async () => {
    const { host, vm } = await hostWithVm(binary);
    const modeOf = async (starting: Promise<{ memory: string; close(): Promise<void> }>) => {
      const fork = await starting;
      await fork.close();
      await eventually(() => expect(sharedFilesOf(process.pid)).toEqual([]));
      return fork.memory;
    };
    expect(vm.stats().memory).toBe('lazy');
    expect(await modeOf(vm.fork())).toBe('lazy');
    expect(await modeOf(vm.fork())).toBe('shared');
    expect(await modeOf(vm.fork({ count: 2, memory: 'lazy' }))).toBe('lazy');
    expect(await modeOf(vm.fork({ count: 2, fillBytes: page }))).toBe('lazy');
    await (await vm.snapshot({ name: 'kept' })).close();
    await vm.rollback('kept');
    expect(vm.stats().memory).toBe('lazy');

    const [first] = (await host.restore('kept')).children;
    const [second] = (await host.restore('kept')).children;
    await vm.rollback('kept');
    const all = [first, second, vm, await childOf(first)];
    expect(all.map((each) => each.stats().memory)).toEqual(Array(4).fill('shared'));
    expect(new Set(all.map((each) => fileOf(each).ino)).size).toBe(1);
    for (const each of all) await expectSeeds(each, 1);
  });

  test("descendants use an ancestor's pages, which never get a byte of theirs", async () => {
    const host = await openHost(binary);
    const root = await filledVm(host);
    const [child, sibling] = (await root.fork({ count: 2 })).children;
    // In blocks that the file holds, that it lacks, and that are zeros in the ancestor.
    await probe(child).checksum({ mib: 1 });
    const secrets = [3 * page, 20 * mib, 40 * mib].map((offset) => ({ offset, length: 2 * page }));
    for (const range of secrets) await probe(child).fill({ ...range, seed: 9 });
    const { children } = await child.fork({ count: 2 });
    const sum = await probe(child).checksum();
    for (const grandchild of children) {
      expect(await probe(grandchild).checksum()).toBe(sum);
      expect(fileOf(grandchild).ino).toBe(fileOf(sibling).ino);
      expect(grandchild.stats().sharedBytes).toBeGreaterThan(30 * mib);
    }
    await expectFilled([sibling]);

    const [path] = sharedFilesOf(sibling.pid);
    const arena = readFileSync(path).subarray(arenaFileOffset);
    const original = Buffer.concat([patternOf(1, 0, 32), Buffer.alloc(arena.length - 32 * mib)]);
    expect(arena.equals(original)).toBe(true);
    const flags = /^flags:\s+(\d+)/m.exec(readFileSync(path.replace('/fd/', '/fdinfo/'), 'latin1'))?.[1];
    expect([Number.parseInt(flags as string, 8) & 3, fileOf(sibling).mode & 0o777]).toEqual([0, 0o400]);

    const [stranger] = (await (await filledVm(host)).fork({ count: 2 })).children;
    expect(sharedFilesOf(stranger.pid).map((each) => statSync(each).ino)).not.toContain(fileOf(sibling).ino);
  });

  test('a block that a VM has made partly its own is not stocked from its later captures', async () => {
    const root = await filledVm(await openHost(binary), 32, { balloon: true });
    const [child, sibling] = (await root.fork({ count: 2 })).children;
    await probe(child).discard({ offsetMiB: 20, length: 2 * page });
    await probe(child).fill({ offsetMiB: 20, length: page, seed: 9 });
    await (await child.snapshot()).close();
    await probe(child).checksum();
    await expectFilled([sibling]);
  });

  test('what a guest lists as free is zeros in its later forks, unless it has written there since', async () => {
    const [child, sibling] = (await (await filledVm(await openHost(binary), 8)).fork({ count: 2 })).children;
    for (const offsetMiB of [0, 1, 2]) await write(child, 2, offsetMiB);
    await probe(child).checksum({ offsetMiB: 3, mib: 1 });
    await child.run.guest?.leaveOut(async function* () {
      await write(child, 3, 1);
      // Written, written while listing, written afterwards, read, and untouched. A part of a block stays.
      yield [{ offset: arenaFileOffset, length: 5 * mib + 15 * page }];
    });
    await write(child, 4, 2);
    for (let round = 0; round < 2; round++) {
      await using fork = await child.fork({ count: 2 });
      // A sweep of writes unprotects a little beyond its end, so the first half of a MiB may be kept.
      for (const [at, seed] of [0, 3, 4, 0, 0].entries()) {
        const offset = (at + 0.5) * mib;
        const expected = checksumOf(patternOf(seed, at).subarray(mib / 2), offset);
        expect(await probe(fork.children[0]).checksum({ offset, length: mib / 2 }), `MiB ${at}`).toBe(
          expected,
        );
      }
      expect(await probe(fork.children[0]).checksum({ offsetMiB: 5, mib: 1 })).toBe(sumOf(1, 5));
      await fork.drained;
      await probe(child).checksum();
    }
    await expectFilled([sibling], 8);
  });

  test("the children of a VM that has changed much share its pages, and not its ancestor's", async () => {
    const parent = await childOf(await filledVm(await openHost(binary), 1, { memoryMiB: 40 }), shared);
    await probe(parent).fill({ mib: 32, seed: 1 });
    const { children } = await parent.fork({ count: 4 });
    await expectFilled(children);
    for (const child of children) {
      expect(fileOf(child).ino).not.toBe(fileOf(parent).ino);
      expect(child.stats().filledBytes).toBeLessThan(4 * mib);
    }
  });

  test('a sweep of writes gets copies, and the reads that follow it share again', async () => {
    const [reader, child] = (await (await filledVm(await openHost(binary))).fork({ count: 2 })).children;
    await expectFilled([reader]);
    await probe(child).fill({ mib: 16, seed: 1 });
    const written = child.stats().filledBytes;
    expect(written).toBeGreaterThan(8 * mib);
    await expectFilled([child]);
    expect(child.stats().filledBytes - written).toBeLessThan(3 * mib);
  });

  test('what a device writes stays private, and is in the next fork', async () => {
    const path = newDisk();
    writeFileSync(path, patternOf(7));
    const { vm } = await hostWithVm(binary, { drives: [{ path, readOnly: true }] });
    const [child, sibling] = (await vm.fork({ count: 2 })).children;
    await expectSeeds(child, 1);
    await probe(child).readDisk({ mib: 1 });
    await expectSeeds(await childOf(child), 7);
    await expectSeeds(sibling, 1);
  });

  test('a child that is killed at any point of its load fails alone, and says so', async () => {
    const { host, vm } = await hostWithVm(binary);
    await using snapshot = await vm.checkpoint();
    for (let round = 0; round < 24; round++) {
      await host.warm({ count: 1 });
      const pid = childPids().find((each) => each !== vm.pid) as number;
      const restoring = host.restore(snapshot).then(
        (fork) => fork.children[0].exited.then(() => fork.close()),
        (error) => expect(error).toMatchObject({ code: 'FIRECRACKER_EXITED', signal: 'SIGKILL' }),
      );
      // The load begins with this file.
      while (!existsSync(`/proc/${pid}/cwd/vmstate`)) await setImmediate();
      for (const until = performance.now() + round / 8; performance.now() < until; ) await setImmediate();
      process.kill(pid, 'SIGKILL');
      await restoring;
    }
    await expectSeeds(await childOf(vm), 1);
  });

  test('both regions of a large guest are shared', async () => {
    const vm = await boot(await openHost(binary), { memoryMiB: 3200 });
    const range = { offsetMiB: 3066, mib: 8 };
    await probe(vm).fill({ ...range, seed: 3 });
    const { children } = await vm.fork({ count: 2 });
    for (const child of children) expect(await probe(child).checksum(range)).toBe(sumOf(3, 3066, 8));
    await write(children[0], 4, 3072);
    expect(await probe(await childOf(children[0])).checksum({ offsetMiB: 3072, mib: 1 })).toBe(
      sumOf(4, 3072),
    );
    expect(await probe(children[1]).checksum(range)).toBe(sumOf(3, 3066, 8));
    expect(children[1].stats().sharedBytes).toBeGreaterThanOrEqual(7 * mib);
  });

  test('eight generations, each forked while it writes, are consistent', async () => {
    let { vm } = await hostWithVm(binary);
    await probe(vm).startWriter({ offsetMiB: 4, mib: 4 });
    for (let generation = 0; generation < 8; generation++) {
      const child = await childOf(vm, shared);
      await probe(vm).stopWriter();
      await expectConsistent(vm);
      await expectSeeds(child, 1);
      vm = child;
    }
    await expectConsistent(vm);
  });

  test('a shared page goes back to the host with its last user, and reads as zeros once discarded', async () => {
    const parent = await filledVm(await openHost(binary), 32, { balloon: true });
    const [first, second] = (await parent.fork({ count: 2 })).children;
    await expectFilled([first, second]);
    await probe(first).discard({ mib: 16 });
    await expectSeeds(first, 0, 0, 0);
    await expectFilled([second]);
    expect(heldMiB(first)).toBeGreaterThanOrEqual(32);
    await second.close();
    await eventually(() => expect(heldMiB(first)).toBeLessThan(18));
    expect(await probe(first).checksum({ offsetMiB: 16, mib: 16 })).toBe(sumOf(1, 16, 16));
    await expectSeeds(await childOf(first), 0, 0, 0);
  });

  testUnless(whyNoReclaim, 'pages that reclaim has unmapped are read, written and forked right', async () => {
    const parent = await childOf(await filledVm(await openHost(binary), 8), shared);
    const unmap = async () => {
      expect(Number(statusField(parent, 'RssShmem'))).toBeGreaterThan(4096);
      await reclaim(parent);
      expect(Number(statusField(parent, 'RssShmem'))).toBeLessThan(2048);
    };
    await expectFilled([parent], 8);
    await unmap();
    await expectFilled([parent], 8);

    // Every block is dirty then, and all but one of its pages are still the file's.
    await probe(parent).touch({ mib: 8, write: true, stride: 16 });
    const sum = await probe(parent).checksum();
    const hold = await heldDrains();
    const [early, late] = (await parent.fork({ count: 2, memory: 'lazy' })).children;
    await unmap();
    expect(await probe(early).checksum()).toBe(sum);
    // The fault thread itself sets these blocks aside, so it must not wait for a fault of its own.
    await probe(parent).fill({ mib: 4, seed: 5 });
    hold.release();
    expect(await probe(late).checksum()).toBe(sum);
    expect(await probe(await childOf(parent)).checksum()).toBe(await probe(parent).checksum());
  });
});

underJailer((binary) => {
  testUnless(whyNoSharing, 'VMs of different users share their pages, and outlive their parent', async () => {
    const parent = await filledVm(await openHost(binary, { jailer: true }));
    const hold = await heldDrains();
    const fork = await parent.fork({ count: 2 });
    expect(fork).toMatchObject({ memory: 'shared', fallback: undefined });
    const rebooting = probe(parent).reboot();
    await eventually(() => expect(statusField(parent, 'State')).toBe('t'));
    await expectFilled(fork.children);
    hold.release();
    await Promise.all([rebooting, fork.drained]);
    expect(new Set(fork.children.map((child) => fileOf(child).ino)).size).toBe(1);
    expect(new Set(fork.children.map((child) => statusField(child, 'Uid'))).size).toBe(2);
  });
});
