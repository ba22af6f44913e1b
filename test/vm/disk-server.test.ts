import { execFileSync } from 'node:child_process';
import { closeSync, openSync, readdirSync, readFileSync, statSync, truncateSync, writeSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, onTestFinished, test } from 'vitest';
import type { Vm } from 'vmfork';
import { simulator } from 'vmfork/testing';
import { underJailer } from '../host/jailed.js';
import { reportedErrors } from '../store/setup.js';
import {
  boot,
  bytesHeld,
  childOf,
  diskServerPids,
  eventually,
  expectFailure,
  hostWithVm,
  isAlive,
  mib,
  newDisk,
  onEachBench,
  openHost,
  page,
  probe,
  reopen,
  scratchDir,
  sumOf,
  testUnless,
  whyNoFuse,
  works,
} from './setup.js';
import { asUser, runProgram, smallDisk, startProgram, whyNoMounts, whyNoUser } from './system.js';

const writeDisk = (vm: Vm, seed: number, offsetMiB = 0) => probe(vm).writeDisk({ offsetMiB, mib: 1, seed });
const diskSum = (vm: Vm, offsetMiB = 0) => probe(vm).checksumDisk({ offsetMiB, mib: 1 });
const fuseMounts = (pid: number | string = 'self') =>
  readFileSync(`/proc/${pid}/mountinfo`, 'utf8')
    .split('\n')
    .filter((line) => / - fuse /.test(line));

function thinDisk(sizeMiB: number): string {
  const path = newDisk(0);
  truncateSync(path, sizeMiB * mib);
  return path;
}

const withDisk = (binary: string, hostOptions = {}, sizeMiB = 16) =>
  hostWithVm(binary, { drives: [{ path: thinDisk(sizeMiB), copy: true }] }, hostOptions);

/** Forks a VM with a written disk, and reports how. */
const forkWithDisk = (hostOptions = '{}') => `import { readFileSync, writeFileSync } from 'node:fs';
  writeFileSync('disk', Buffer.alloc(2 ** 20));
  const host = await open(${hostOptions});
  const vm = await boot(host, { drives: [{ path: 'disk' }] });
  await new Probe(vm).writeDisk({ seed: 2 });
  const { children, disks } = await vm.fork();
  await new Probe(vm).writeDisk({ seed: 3 });
  const mounts = readFileSync('/proc/self/mountinfo', 'utf8').includes(host.dir);
  report([disks[0].mode, await new Probe(children[0]).checksumDisk(), mounts]);
  await host.close();`;

/** Goes before a command, which then sees device files of our own that any user may open. */
function withDevices(fuseMinor = 229): string[] {
  const steps = [
    'mount -t tmpfs none "$0"',
    `mknod "$0/fuse" c 10 ${fuseMinor}`,
    'for name in kvm userfaultfd; do [ ! -e /dev/$name ] || cp -a /dev/$name "$0"; done',
    'for file in "$0"/*; do chmod 666 "$file"; mount --bind "$file" /dev/$(basename "$file"); done',
  ];
  return ['unshare', '--mount', 'sh', '-ec', `${steps.join('; ')}; exec "$@"`, scratchDir()];
}

describe.skipIf(whyNoFuse)(`the disk server${whyNoFuse ? ` (skipped: ${whyNoFuse})` : ''}`, () => {
  onEachBench((binary) => {
    test('idle children of a large, written disk take no storage, and all is freed with the last VM', async () => {
      const { host, vm } = await withDisk(binary, {}, 2 ** 20);
      await writeDisk(vm, 2, 2 ** 20 - 1);
      await (await vm.snapshot({ name: 'kept' })).close();
      const before = bytesHeld(host);
      const fork = await vm.fork({ count: 8 });
      const sums = await Promise.all(fork.children.map((child) => diskSum(child, 2 ** 20 - 1)));
      expect(new Set(sums)).toEqual(new Set([await diskSum(vm, 2 ** 20 - 1)]));
      expect(sums[0]).not.toBe(await diskSum(vm));
      expect(bytesHeld(host) - before).toBeLessThan(mib);
      await Promise.all([fork.close(), vm.kill(), host.snapshots.delete('kept')]);
      await eventually(() => expect(bytesHeld(host)).toBe(0));
    });

    test('its death ends its VMs with a typed error, spares the rest, and loses nothing kept', async () => {
      const { host, vm } = await withDisk(binary);
      await writeDisk(vm, 2);
      await vm.snapshot({ name: 'kept' });
      const [child, diskless] = [await childOf(vm), await boot(host)];
      await probe(child).startWriter({ offsetMiB: 8, mib: 1, disk: 0 });
      expect(fuseMounts()).toEqual([]);
      process.kill(diskServerPids()[0], 'SIGKILL');
      for (const each of [vm, child])
        expect(await each.exited).toMatchObject({ reason: 'failed', error: { code: 'DISK_SERVER_LOST' } });
      await probe(diskless).ping();
      expect(await diskSum((await host.restore('kept')).children[0])).toBe(sumOf(2));
      await host.close();
      expect([diskServerPids(), fuseMounts(), readdirSync(join(host.dir, 'scratch'))]).toEqual([[], [], []]);
    });

    test('a damaged block ends the VM that reads it, and no other', async () => {
      const first = await withDisk(binary);
      await probe(first.vm).writeDisk({ mib: 4, seed: 2 });
      await first.vm.snapshot({ name: 'kept' });
      const host = await reopen(first.host);
      const layers = readdirSync(join(host.dir, 'layers')).map((name) => join(host.dir, 'layers', name));
      const descriptor = openSync(layers.find((path) => statSync(path).size > 4 * mib) as string, 'r+');
      writeSync(descriptor, 'x', 5 * page);
      closeSync(descriptor);
      const [reader, other] = (await host.restore('kept', { count: 2 })).children;
      await expect(diskSum(reader)).rejects.toThrow();
      expect(await reader.exited).toMatchObject({ reason: 'failed', error: { code: 'LAYER_DAMAGED' } });
      expect(await diskSum(other, 1)).toBe(sumOf(2, 1));
    });

    testUnless(
      whyNoUser ||
        whyNoMounts ||
        (!works(...(asUser as [string]), 'unshare', '-Urm', 'true') && 'there are no user namespaces'),
      'an ordinary user is served through a user namespace',
      async () => {
        const under = [...withDevices(), ...asUser];
        expect(await runProgram(binary, forkWithDisk(), { under })).toEqual(['served', sumOf(2), false]);
      },
    );
  });

  test('a pause does not wait for it, and nothing is lost while it stands still', async () => {
    const { host, vm } = await withDisk(simulator, { requestTimeoutMs: 1000 });
    await writeDisk(vm, 2);
    // The kernel learns at the first fsync that it need not ask.
    await (await vm.checkpoint()).close();
    await writeDisk(vm, 3);
    const [server] = diskServerPids();
    process.kill(server, 'SIGSTOP');
    onTestFinished(() => void (isAlive(server) && process.kill(server, 'SIGCONT')));
    await expectFailure(vm.checkpoint(), 'TIMEOUT', /disk server/);
    await probe(vm).ping();
    process.kill(server, 'SIGCONT');
    await writeDisk(vm, 4, 1);
    await vm.snapshot({ name: 'kept' });
    const [child] = (await (await reopen(host)).restore('kept')).children;
    expect([await diskSum(child), await diskSum(child, 1)]).toEqual([sumOf(3), sumOf(4, 1)]);
  });

  test('a long run of captures leaves few layers, and what was overwritten is freed', async () => {
    const { host, vm } = await withDisk(simulator);
    for (let round = 1; round <= 120; round++) {
      await probe(vm).writeDisk({ offset: (round % 40) * 64 * page, length: 64 * page, seed: round });
      await (await vm.checkpoint()).close();
    }
    const child = await childOf(vm);
    await eventually(() => expect(bytesHeld(host)).toBeLessThan(22 * mib));
    expect(readdirSync(`/proc/${diskServerPids()[0]}/fd`).length).toBeLessThan(50);
    expect(await probe(child).checksumDisk()).toBe(await probe(vm).checksumDisk());
  });

  test('freed blocks leave later snapshots, but not those that the guest writes meanwhile', async () => {
    const { host, vm } = await withDisk(simulator);
    await probe(vm).writeDisk({ mib: 6, seed: 2 });
    const earlier = await childOf(vm);
    await probe(vm).writeDisk({ offsetMiB: 6, mib: 6, seed: 2 });
    await vm.run.disks.list[0].writable.discard(async function* () {
      await writeDisk(vm, 3, 4);
      yield [{ offset: mib - 1, length: 11 * mib + 1 }];
    }, new AbortController().signal);
    const { ownBytes } = await (await vm.snapshot({ name: 'kept' })).info();
    expect(ownBytes).toBeLessThan(4 * mib);
    expect(await diskSum(earlier, 1)).toBe(sumOf(2, 1));
    const [child] = (await (await reopen(host)).restore('kept')).children;
    const sums = [
      await diskSum(child),
      await diskSum(child, 1),
      await diskSum(child, 4),
      await diskSum(child, 11),
    ];
    expect(sums).toEqual([sumOf(2), sumOf(0, 1), sumOf(3, 4), sumOf(0, 11)]);
  });

  test('blocks that left the store with a deleted snapshot do not come back with the next', async () => {
    const { host, vm } = await withDisk(simulator, {}, 24);
    const keep = async (name) => (await vm.snapshot({ name })).close();
    await probe(vm).writeDisk({ mib: 12, seed: 2 });
    // Zeros that a layer still shows are no reason to keep its hidden blocks.
    await probe(vm).writeDisk({ offsetMiB: 12, mib: 12, seed: 0 });
    await keep('large');
    await probe(vm).writeDisk({ offsetMiB: 1, mib: 11, seed: 0 });
    await keep('small');
    await host.snapshots.delete('large');
    await host.gc();
    await keep('next');
    expect((await host.stats()).store.bytes).toBeLessThan(6 * mib);
    expect(await diskSum((await (await reopen(host)).restore('next')).children[0])).toBe(sumOf(2));
  });

  test("cp takes a sparse copy of a child's drive from its path", async () => {
    const { vm } = await withDisk(simulator, {}, 64 * 1024);
    await writeDisk(vm, 2, 1000);
    const copy = join(scratchDir(), 'copy');
    execFileSync('cp', [(await childOf(vm)).drives[0].path, copy]);
    expect([statSync(copy).size, Math.round((statSync(copy).blocks * 512) / mib)]).toEqual([
      64 * 1024 * mib,
      1,
    ]);
  });

  testUnless(
    whyNoMounts,
    'on a full store a write fails in the guest, and the VM can be kept once there is room',
    async () => {
      const [disk, reports] = [await smallDisk(64), reportedErrors()];
      const { host, vm } = await withDisk(simulator, { dir: join(disk.dir, 'store') });
      await writeDisk(vm, 2);
      disk.fill();
      await expectFailure(writeDisk(vm, 3, 1), 'SYSTEM_ERROR');
      await expectFailure(vm.snapshot(), 'DISK_FULL');
      expect(reports).toContainEqual({
        during: 'serving a drive',
        error: expect.objectContaining({ code: 'DISK_FULL' }),
      });
      disk.free();
      await writeDisk(vm, 4, 1);
      await vm.snapshot({ name: 'kept' });
      const [child] = (await (await reopen(host)).restore('kept')).children;
      expect([await diskSum(child), await diskSum(child, 1)]).toEqual([sumOf(2), sumOf(4, 1)]);
    },
  );

  testUnless(
    whyNoMounts,
    "a full store costs no write to the user's own file, and later children have them all",
    async () => {
      const disk = await smallDisk(64);
      const { vm } = await hostWithVm(
        simulator,
        { drives: [{ path: newDisk() }] },
        { dir: join(disk.dir, 'store') },
      );
      disk.fill();
      await writeDisk(vm, 2);
      await expectFailure(vm.fork(), 'DISK_FULL');
      disk.free();
      expect(await diskSum(await childOf(vm))).toBe(sumOf(2));
    },
  );

  test('it dies with its host', async () => {
    const body = `import { writeFileSync } from 'node:fs';
      writeFileSync('disk', Buffer.alloc(4096));
      report((await boot(await open(), { drives: [{ path: 'disk' }] })).pid);`;
    const { next, child } = startProgram(simulator, body);
    const pids = [await next(), ...diskServerPids(child.pid)];
    expect(pids.filter(isAlive)).toHaveLength(2);
    child.kill('SIGKILL');
    await eventually(() => expect(pids.filter(isAlive)).toEqual([]));
  });

  // A changed root forbids user namespaces, and fusermount3 wants an account.
  const whyNoFusermount =
    whyNoUser || whyNoMounts || (!works('fusermount3', '-V') && 'fusermount3 is not on PATH');
  testUnless(
    whyNoFusermount,
    'without user namespaces, an ordinary user is served through fusermount3',
    async () => {
      const inNewRoot = [
        'sh',
        '-c',
        'mount --rbind / "$0" && exec chroot "$0" env -C "$PWD" "$@"',
        scratchDir(),
      ];
      const under = [
        ...withDevices(),
        ...inNewRoot,
        'setpriv',
        '--reuid=65534',
        '--regid=65534',
        '--clear-groups',
      ];
      expect(await runProgram(simulator, forkWithDisk(), { under })).toEqual(['served', sumOf(2), false]);
    },
  );

  underJailer((binary) => {
    test("a jail holds its own VM's disk and no other, and the host sees no mount", async () => {
      const { vm } = await withDisk(binary, { jailer: true });
      await writeDisk(vm, 2);
      const fork = await vm.fork({ count: 2 });
      await writeDisk(fork.children[0], 3);
      expect(fork.disks).toMatchObject([{ mode: 'served' }]);
      expect(await Promise.all([vm, ...fork.children].map((each) => diskSum(each)))).toEqual(
        [2, 3, 2].map((seed) => sumOf(seed)),
      );
      const roots = [vm, ...fork.children].map(({ pid }) =>
        fuseMounts(pid).map((line) => line.split(' ')[3]),
      );
      expect(roots).toEqual(Array(3).fill([expect.stringMatching(/^\/\d+$/)]));
      expect([new Set(roots.flat()).size, fuseMounts()]).toEqual([3, []]);
    });
  });
});

testUnless(
  whyNoMounts || whyNoFuse,
  'without FUSE, drives are cloned, unless they must be served, and doctor says so',
  async () => {
    const under = withDevices(0xfffff);
    expect(await runProgram(simulator, forkWithDisk(), { under })).toEqual(['cloned', sumOf(2), false]);
    const body = `import { writeFileSync } from 'node:fs';
    writeFileSync('disk', '');
    const host = await open({ disks: 'served' });
    const { code } = await boot(host, { drives: [{ path: 'disk' }] }).catch((error) => error);
    await host.close();
    report([code, (await checkHost()).find(({ name }) => name === 'fuse')]);`;
    expect(await runProgram(simulator, body, { under })).toMatchObject([
      'FUSE_UNAVAILABLE',
      { ok: false, required: false, detail: expect.stringContaining('/dev/fuse') },
    ]);
  },
);

test('a writable drive past the limit is refused at once', async () => {
  const drives = [{ path: thinDisk(2 ** 22 + 1) }];
  await expectFailure(boot(await openHost(simulator), { drives }), 'RESOURCE_LIMIT', /4 TiB/);
});
