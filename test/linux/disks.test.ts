// A root on a block device, writes on a disk, and the confinement of such a sandbox.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, mkdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { beforeAll, describe, expect, onTestFinished, test, vi } from 'vitest';
import type { Host } from 'vmfork';
import { Sandbox } from 'vmfork/sandbox';
import { runTool } from '#lib/base/run-tool.js';
import { bootArgsFor } from '#lib/images/build-steps.js';
import { layersOf } from '#lib/store/index.js';
import { fixtures, guestTimeoutMs, runDir } from './fixtures.js';
import { create, debian, image, isRoot, openHost, program, sh } from './sandboxes.js';

const eventually = { timeout: guestTimeoutMs, interval: 100 };
const limits = { cpus: 1.5, memoryMiB: 400, processes: 24 };
let host: Host;
let from: string;
beforeAll(async () => {
  host = await openHost();
  const [contents, path] = [join(runDir(), 'data'), join(runDir(), 'data.ext4')];
  mkdirSync(contents);
  writeFileSync(join(contents, 'table'), 'shared');
  await runTool({ program: 'mke2fs', debianPackage: 'e2fsprogs' }, [
    '-qt',
    'ext4',
    '-d',
    contents,
    path,
    '4M',
  ]);
  from = await image(host, {
    name: 'disks',
    from: { ...fixtures().debian, rootKind: 'block', bootArgs: bootArgsFor('block') },
    diskMiB: 64,
    drives: [{ path, mountAt: '/data' }],
    limits: isRoot ? limits : undefined,
  });
  return () => host.close();
});

/** Each writes to one path. Then each forgets what it has cached, and reads. */
async function expectOwnDisks(family: Sandbox[]): Promise<void> {
  for (const box of family) await box.files.write('/mine', box.id);
  for (const box of family) await sh(box, 'sync; echo 1 >/proc/sys/vm/drop_caches');
  for (const box of family) expect(await box.files.read('/mine')).toBe(box.id);
}

const pathOf = (box: Sandbox, drive: string) => box.vm.drives.find(({ id }) => id === drive)?.path as string;

test('a parent and two children each have their own disk, and share the read-only drives', async () => {
  const parent = await create(host, from);
  await using fork = await parent.fork({ count: 2 });
  expect(fork).toMatchObject({ strategy: 'live', disks: [{ id: 'disk', mode: 'served', copiedBytes: 0 }] });
  const family = [parent, ...fork.children];
  await expectOwnDisks(family);
  expect(new Set(family.map((box) => pathOf(box, 'disk'))).size).toBe(3);
  expect(new Set(family.map((box) => pathOf(box, 'drive0'))).size).toBe(1);
  expect(await fork.children[1].files.read('/data/table')).toBe('shared');
  await expect(parent.files.write('/data/table', 'mine')).rejects.toMatchObject({ systemCode: 'EROFS' });

  await parent.rollback(fork.snapshot);
  expect(readFileSync(pathOf(parent, 'disk')).includes(`${parent.id}\0\0\0\0`)).toBe(false);
  expect(await parent.files.exists('/mine')).toBe(false);
});

test('deleted files take no room in later snapshots, and the files between them stay whole', {
  tags: ['long'],
}, async () => {
  const box = await create(host, await debian(host));
  const write = 'for n in 0 1 2 3 4 5; do yes $n | head -c $((n % 2 ? 8192 : 12 << 20)) >/tmp/$n; sync; done';
  await sh(box, write);
  const sum = 'echo 3 >/proc/sys/vm/drop_caches; cat /tmp/[135] | md5sum';
  const expected = await sh(box, sum);
  const heldBy = async (name) => {
    await using snapshot = await box.snapshot({ name });
    await using layers = await layersOf(await snapshot.state.disks['drive-disk'].layers());
    return layers.reduce((total, { storedBytes }) => total + storedBytes, 0) / 2 ** 20;
  };
  await sh(box, 'rm /tmp/0');
  expect(await heldBy('two large files')).toBeCloseTo(26, -0.8);
  await sh(box, 'rm /tmp/2 /tmp/4');
  await (await box.snapshot({ name: 'none' })).close();
  await host.snapshots.delete('two large files');
  await host.gc();
  expect(await heldBy('still none')).toBeLessThan(4);
  expect(await sh(await create(host, 'none'), sum)).toBe(expected);
  await box.suspend();
  expect(await sh(await Sandbox.wake(host, box.id), sum)).toBe(expected);
});

test.for(['live', 'copy'] as const)(
  'a %s fork during writes leaves disk and memory in step',
  async (strategy) => {
    const parent = await create(host, from);
    const argv = ['python3', '-ISc', readFileSync(program('counter.py'), 'utf8')];
    const counter = await parent.commands.run(argv, { background: true, timeoutMs: 0 });
    await vi.waitFor(() => expect(counter.stdout + counter.stderr).toBe('counting\n'), eventually);
    await using fork = await parent.fork({ strategy });
    const inherited = await fork.children[0].commands.connect(counter.pid, { timeoutMs: 0 });
    for (const box of [parent, fork.children[0]]) await box.files.write('/dev/shm/stop', '');
    expect((await counter.wait()).stdout).toBe('counting\nagreed\n');
    expect((await inherited.wait()).stdout).toBe('agreed\n');
  },
);

describe.skipIf(!isRoot)(`under the jailer${isRoot ? '' : ' (skipped: it needs root)'}`, () => {
  test('a sandbox forks live, and each VM has its own user, root, disk and limits', async () => {
    await using jailed = await openHost({ jailer: true });
    const parent = await create(jailed, from);
    await using fork = await parent.fork();
    expect(fork).toMatchObject({ strategy: 'live', memory: 'shared' });
    const family = [parent, ...fork.children];
    await expectOwnDisks(family);

    const proc = (box: Sandbox, name: string) => readFileSync(`/proc/${box.pid}/${name}`, 'utf8');
    const uids = family.map((box) => Number(/^Uid:\t(\d+)/m.exec(proc(box, 'status'))?.[1]));
    expect(new Set([0, ...uids]).size).toBe(3);
    expect(proc(parent, 'cgroup')).not.toBe(proc(fork.children[0], 'cgroup'));
    for (const box of family) {
      expect(existsSync(`/proc/${box.pid}/root/drive-disk`)).toBe(true);
      expect(existsSync(`/proc/${box.pid}/root/etc`)).toBe(false);
      expect(limitOf(box, 'pids', 'pids.max')).toBe(`${limits.processes}`);
      expect(limitOf(box, 'memory', 'memory.max', 'memory.limit_in_bytes')).toBe(`${limits.memoryMiB << 20}`);
      expect(limitOf(box, 'cpu', 'cpu.max', 'cpu.cfs_quota_us')).toMatch(/^150000\b/);
    }
  });

  test('a sandbox dies with the process that hosts it', async () => {
    const owner = spawn(process.execPath, [program('jailed.mjs'), host.dir, from], {
      stdio: ['ignore', 'pipe', 'inherit'],
    });
    onTestFinished(() => void owner.kill('SIGKILL'));
    const pid = Number(
      (
        await once(
          owner.stdout.on('end', () => owner.stdout.emit('data')),
          'data',
        )
      )[0],
    );
    const isRunning = () => existsSync(`/proc/${pid}/root/drive-disk`);
    expect(isRunning()).toBe(true);
    owner.kill('SIGKILL');
    await vi.waitFor(() => expect(isRunning()).toBe(false), eventually);
  });
});

/** From the cgroup that the VM's process is in, in either version of cgroups. */
function limitOf(box: Sandbox, controller: string, file: string, fileInV1 = file): string {
  const groups = readFileSync(`/proc/${box.pid}/cgroup`, 'utf8');
  const inV1 = new RegExp(`^\\d+:(?:\\w+,)*${controller}(?:,\\w+)*:(.*)`, 'm').exec(groups)?.[1];
  const path = inV1 ? join(controller, inV1, fileInV1) : join(/^0::(.*)/m.exec(groups)?.[1] ?? '', file);
  return readFileSync(join('/sys/fs/cgroup', path), 'utf8').trim();
}
