import { execFileSync } from 'node:child_process';
import { mkdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, onTestFinished, test, vi } from 'vitest';
import { Host } from 'vmfork';
import { simulator } from 'vmfork/testing';
import {
  boot,
  childOf,
  childPids,
  expectFailure,
  expectSeeds,
  faultySimulator,
  hostWithVm,
  lazyBenches,
  newDisk,
  onEachBench,
  openHost,
  scratchDir,
  script,
  testUnless,
} from './setup.js';
import { whyNoMounts } from './system.js';

function stubEnv(values: Record<string, string>): void {
  for (const [name, value] of Object.entries(values)) vi.stubEnv(name, value);
  onTestFinished(() => void vi.unstubAllEnvs());
}

test('a missing, foreign or unsupported binary is refused with the way to get one', async () => {
  const remedy = /npx vmfork setup/;
  await expectFailure(openHost(join(scratchDir(), 'absent')), 'FIRECRACKER_NOT_FOUND', remedy);
  await expectFailure(openHost(scratchDir()), 'FIRECRACKER_NOT_FOUND', remedy);
  await expectFailure(openHost(script('echo QEMU 9')), 'FIRECRACKER_NOT_FOUND', /QEMU 9.*vmfork setup/);
  for (const version of ['1.7.0', '2.0.0']) {
    const error = await expectFailure(
      openHost(script(`echo Firecracker v${version}`)),
      'UNSUPPORTED_VERSION',
      remedy,
    );
    expect(error.version).toBe(version);
  }
  stubEnv({ PATH: scratchDir(), XDG_CACHE_HOME: scratchDir(), VMFORK_FIRECRACKER: '' });
  await expectFailure(Host.open({ dir: scratchDir() }), 'FIRECRACKER_NOT_FOUND', /not on PATH.*vmfork setup/);
});

test('a Firecracker that exits early is reported with its own message', async () => {
  const binary = script(
    `[ "$1" = --version ] && exec '${simulator}' "$1"; echo 'no seccomp here' >&2; exit 3`,
  );
  const error = await expectFailure(boot(await openHost(binary)), 'FIRECRACKER_EXITED', /no seccomp here/);
  expect(error.exitCode).toBe(3);
});

const [, real] = lazyBenches;

testUnless(real.skip ?? whyNoMounts, 'a Firecracker that cannot open KVM names the remedy', async () => {
  const hideDevices = 'mount -t tmpfs none /dev && ln -s /proc/self/fd/2 /dev/stderr && exec "$0" "$@"';
  stubEnv({ VMFORK_RUN_DIR: scratchDir() });
  const host = await openHost(script(`exec unshare --mount sh -c '${hideDevices}' '${real.binary}' "$@"`));
  for (const options of [{}, { ready: undefined }]) {
    await expectFailure(boot(host, options), 'KVM_UNAVAILABLE', /setfacl/);
  }
  expect(childPids()).toEqual([]);
});

test('a run directory that others could enter is refused', async () => {
  const base = scratchDir();
  mkdirSync(join(base, `vmfork-${process.geteuid()}`), { mode: 0o755 });
  execFileSync('chmod', ['-R', 'go+rx', base]);
  stubEnv({ VMFORK_RUN_DIR: base });
  await expectFailure(openHost(simulator), 'PERMISSION_DENIED', /Set VMFORK_RUN_DIR/);
});

test('a snapshot of another release is refused before any process starts', async () => {
  const { host, vm } = await hostWithVm(faultySimulator('', '1.12.1').binary);
  await vm.snapshot({ name: 'old' });
  await vm.suspend();
  const newer = await openHost(simulator, { dir: host.dir });
  await expectFailure(newer.restore('old'), 'INCOMPATIBLE', /1\.12\.1.*1\.16\.1|1\.16\.1.*1\.12\.1/);
  await expectFailure(newer.wake(vm.id), 'INCOMPATIBLE');
  expect(childPids()).toEqual([]);
  await expectFailure(
    boot(host, { drives: [{ path: newDisk(), kind: 'pmem' }] }),
    'UNSUPPORTED_VERSION',
    /1\.14/,
  );
  await expectSeeds(await host.wake(vm.id), 1);
});

test('a wrong option is named, and nothing is started or captured', async () => {
  const { host, vm } = await hostWithVm(simulator);
  const open = (options) => openHost(simulator, options);
  const path = newDisk();
  const cases = [
    [() => open({ pool: -1 }), RangeError, 'pool'],
    [() => open({ concurrency: 0 }), RangeError, 'concurrency'],
    [() => open({ directory: '/' }), TypeError, 'directory'],
    [() => open({ jailer: { uid: 0 } }), RangeError, 'jailer.uid'],
    [() => host.boot(), TypeError, 'options'],
    [() => host.boot({}), TypeError, 'kernel'],
    [() => boot(host, { memoryMiB: '64' }), TypeError, 'memoryMiB'],
    [() => boot(host, { memoryMiB: 0 }), RangeError, 'memoryMiB'],
    [() => boot(host, { vcpus: 33 }), RangeError, 'vcpus'],
    [() => boot(host, { bootArgs: 'a\0b' }), TypeError, 'bootArgs'],
    [() => boot(host, { name: '' }), Error, 'name'],
    [() => boot(host, { drives: [{ path, id: '../x' }] }), TypeError, 'id'],
    [() => boot(host, { drives: [{ path, readonly: true }] }), TypeError, 'readonly'],
    [() => boot(host, { drives: [{ path }, { path, id: 'drive0' }] }), TypeError, 'one id'],
    [() => vm.fork(null), TypeError, 'options'],
    [() => vm.fork({ count: 0 }), RangeError, 'count'],
    [() => vm.fork({ count: 1001 }), RangeError, 'count'],
    [() => vm.fork({ strategy: 'fast' }), RangeError, 'strategy'],
    [() => vm.fork({ memory: 'eager' }), RangeError, 'memory'],
    [() => vm.fork({ fillBytes: 5000 }), RangeError, 'fillBytes'],
    [() => vm.fork({ signal: {} }), TypeError, 'signal'],
    [() => vm.fork({ each: async () => ({}) }), TypeError, 'async'],
    [() => vm.fork({ each: () => ({ metadata: { big: 1n } }) }), TypeError, 'metadata'],
    [() => vm.forkSettled({ count: 1.5 }).next(), RangeError, 'count'],
    [() => vm.snapshot({ name: 7 }), TypeError, 'name'],
    [() => vm.rollback(7), TypeError, 'snapshot'],
    [() => vm.kill({ force: 1 }), TypeError, 'force'],
    [() => host.restore('x', { strategy: 'live' }), TypeError, 'strategy'],
    [() => host.attach({}), TypeError, 'apiSocket'],
    [() => Host.open({ shieldParents: 'full' }), TypeError, "true, false or 'strict'"],
    [() => host.warm({ like: vm.id }), TypeError, 'like'],
  ] as const;
  for (const [call, kind, named] of cases) {
    const error = await call().catch((failure) => failure);
    expect(error, String(call)).toBeInstanceOf(kind);
    expect(error.message, String(call)).toContain(named);
  }
  expect([childPids(), vm.stats().captures]).toEqual([[vm.pid], 0]);
});

onEachBench((binary) => {
  test('a missing or wrong file is named, and leaves no process', async () => {
    const host = await openHost(binary);
    const [absent, fifo, text, cut] = ['absent', 'fifo', 'text', 'cut'].map((name) =>
      join(scratchDir(), name),
    );
    execFileSync('mkfifo', [fifo]);
    writeFileSync(text, 'not a kernel');
    for (const options of [{ kernel: absent }, { initrd: absent }, { drives: [{ path: absent }] }]) {
      expect((await expectFailure(boot(host, options), 'FILE_NOT_FOUND', /Check the path/)).path).toBe(
        absent,
      );
    }
    for (const options of [{ kernel: fifo }, { initrd: fifo }, { drives: [{ path: scratchDir() }] }]) {
      await expectFailure(boot(host, options), 'INVALID_FILE', /regular file/);
    }
    await expectFailure(boot(host, { kernel: text }), 'INVALID_FILE', /uncompressed vmlinux/);
    writeFileSync(cut, '\x7fELF');
    if (binary !== simulator) await expectFailure(boot(host, { kernel: cut }), 'FIRECRACKER_API', /kernel/i);
    await expectFailure(host.restore('nothing'), 'NOT_FOUND', /nothing/);
    await expectFailure(host.wake('nobody'), 'NOT_FOUND', /nobody/);
    expect(childPids()).toEqual([]);
  });

  test('a guest that never gets ready is reported with its console', async () => {
    const host = await openHost(binary);
    await expectFailure(
      boot(host, { ready: 'login:', readyTimeoutMs: 200 }),
      'TIMEOUT',
      /"login:".*readyTimeoutMs/,
    );
    expect(childPids()).toEqual([]);
  });

  test('directories of 200 characters, with spaces and quotes, work', async () => {
    const long = () => {
      const dir = join(scratchDir(), `-a "b' é${'x'.repeat(200)}`);
      mkdirSync(dir);
      return dir;
    };
    stubEnv({ VMFORK_RUN_DIR: long() });
    const { host, vm } = await hostWithVm(
      binary,
      { vsock: true, drives: [{ path: newDisk() }] },
      { dir: long() },
    );
    await (await childOf(vm)).snapshot({ name: '../a/b' });
    await expectSeeds((await host.restore('../a/b', { memory: 'mapped' })).children[0], 1);
  });
});
