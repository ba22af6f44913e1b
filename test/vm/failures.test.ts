// Whatever goes wrong in a fork, the parent runs on and no VM reads a wrong byte.
import { readdirSync, truncateSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test, vi } from 'vitest';
import { heldDrains } from '../memory/setup.js';
import { reap, untilHeld } from './kernel.js';
import {
  abortedAt,
  boot,
  bytesHeld,
  childOf,
  childPids,
  diskServerPids,
  eventually,
  expectConsistent,
  expectFailure,
  expectSeeds,
  faultySimulator,
  hostWithVm,
  newDisk,
  onEachBench,
  openHost,
  probe,
  reopen,
  sumOf,
  testUnless,
  write,
} from './setup.js';
import { smallDisk, whyNoImageOf, whyNoMounts } from './system.js';

onEachBench((binary) => {
  test("if a parent's memory is reaped during a drain, only what depends on it ends, with PARENT_LOST", async () => {
    const { host, vm: bystander } = await hostWithVm(binary);
    const parent = await boot(host);
    await probe(parent).fill({ seed: 2 });
    const hold = await heldDrains();
    const fork = await parent.fork({ count: 2 });
    await hold.step();
    const grandchild = await childOf(fork.children[0]);
    process.kill(parent.pid as number, 'SIGKILL');
    await untilHeld(parent);
    await reap(parent);
    hold.release();
    await expectFailure(fork.drained, 'PARENT_LOST', /strategy 'copy'/);
    expect((await parent.exited).reason).toBe('exited');
    for (const child of [...fork.children, grandchild]) {
      expect(await child.exited).toMatchObject({ reason: 'failed', error: { code: 'PARENT_LOST' } });
      await expectFailure(child.fork(), 'INVALID_STATE', /before its capture was drained/);
    }
    await expectFailure(fork.snapshot.keep({ name: 'lost' }), 'PARENT_LOST');
    await expectFailure(host.restore(fork.snapshot), 'PARENT_LOST');
    await expectFailure(bystander.rollback(fork.snapshot), 'PARENT_LOST');
    expect(await host.snapshots.list()).toEqual([]);
    await expectSeeds(await childOf(bystander), 1);
  });

  test('a capture of a parent that has just been killed fails, once the drain before it has ended', async () => {
    const { vm: parent } = await hostWithVm(binary);
    const hold = await heldDrains();
    const child = await childOf(parent);
    process.kill(parent.pid as number, 'SIGKILL');
    await untilHeld(parent);
    const failing = expectFailure(parent.fork(), 'FIRECRACKER_EXITED', /SIGKILL/);
    await expectSeeds(child, 1);
    hold.release();
    await failing;
  });

  test('kill() waits for the drain that a child needs, and a signal ends that wait', async () => {
    const { vm: parent } = await hostWithVm(binary);
    const hold = await heldDrains();
    const child = await childOf(parent);
    await expectFailure(parent.kill({ signal: AbortSignal.timeout(50) }), 'ABORTED');
    await write(parent, 2);
    const killing = parent.kill();
    hold.release();
    await killing;
    await expectSeeds(child, 1);
  });

  test('the children of a fork by copy never depend on the parent', async () => {
    const parent = await boot(await openHost(binary), { memoryMiB: 66 });
    await probe(parent).fill({ seed: 1 });
    const child = await childOf(parent, { strategy: 'copy' });
    await parent.kill({ force: true });
    expect(await probe(child).checksum({ offsetMiB: 60 })).toBe(sumOf(1, 60, 4));
  });

  test.each([
    { strategy: 'live', memory: 'lazy', ready: true },
    { strategy: 'copy', memory: 'mapped', ready: true },
    { strategy: 'copy', memory: 'lazy', ready: false },
  ] as const)(
    'a signal at any step of a fork leaves the parent whole, and nothing behind: %j',
    async (manner) => {
      const { ready, ...options } = manner;
      const drives = [{ path: newDisk() }];
      const { host, vm } = await hostWithVm(binary, { drives, ...(!ready && { ready: undefined }) });
      const fork = (signal) => vm.fork({ ...options, count: 2, signal });
      await (await fork(undefined)).close();
      const whole = await abortedAt(Infinity, fork);
      await whole.value?.close();

      let aborts = 0;
      for (let round = 0; round < 16; round++) {
        await write(vm, 2 + round, 1);
        const { value } = await abortedAt(Math.floor((whole.steps * round) / 16), fork);
        if (value) await value.close();
        else aborts++;
        await expectSeeds(vm, 1, 2 + round);
        expect([vm.state, host.vms.list()]).toEqual(['running', [vm]]);
        expect(new Set(childPids())).toEqual(new Set([vm.pid, ...diskServerPids()]));
        await using child = await childOf(vm);
        await expectSeeds(child, 1, 2 + round);
      }
      expect(aborts).toBeGreaterThan(8);
      await vm.kill();
      await eventually(() => expect(bytesHeld(host)).toBe(0));
    },
  );

  test('a signal at any step of a boot, restore, rollback, suspension or wake leaves all as it was', async () => {
    const { host, vm } = await hostWithVm(binary);
    await using point = await vm.checkpoint();
    const calls = {
      boot: async (signal) => (await boot(host, { signal })).kill(),
      restore: async (signal) => (await host.restore(point, { signal })).close(),
      rollback: (signal) => vm.rollback(point, { signal }),
      suspend: (signal) => vm.suspend({ signal }),
      wake: (signal) => vm.suspend().then(() => host.wake(vm.id, { signal })),
    };
    for (const call of Object.values(calls)) {
      const attempt = async (step: number) => {
        const { value, steps } = await abortedAt(step, (signal) => call(signal).then(() => true));
        if (call === calls.suspend) expect(vm.state === 'suspended').toBe(value === true);
        if (call === calls.wake) expect(vm.state === 'running').toBe(value === true);
        if (vm.state === 'suspended') await host.wake(vm.id);
        await expectSeeds(vm, 1);
        expect([childPids(), await host.vms.suspended()]).toEqual([[vm.pid], []]);
        return steps;
      };
      const steps = await attempt(Infinity);
      for (let round = 0; round < 6; round++) await attempt(Math.floor((steps * round) / 6));
    }
  });

  test('a truncated layer ends the VM that needs it, which never reads zeros, and no other', async () => {
    const first = await hostWithVm(binary);
    await probe(first.vm).fill({ offsetMiB: 4, mib: 8, seed: 2 });
    await first.vm.snapshot({ name: 'cut' });
    const host = await reopen(first.host);
    const [victim] = (await host.restore('cut')).children;
    const bystander = await boot(host);
    await probe(victim).ping();
    for (const name of readdirSync(join(host.dir, 'layers')))
      truncateSync(join(host.dir, 'layers', name), 4096);

    await expectFailure(probe(victim).checksum({ offsetMiB: 4, mib: 8 }), 'FIRECRACKER_EXITED');
    expect(await victim.exited).toMatchObject({ reason: 'failed', error: { code: 'LAYER_DAMAGED' } });
    expect((await host.snapshots.verify('cut')).ok).toBe(false);
    await write(bystander, 3);
    await expectSeeds(await childOf(bystander), 3);
  });

  for (const kind of ['live', 'copy', 'mapped parent', 'writable drive']) {
    // On tmpfs, a mapped VM needs room merely to run.
    const system = kind === 'mapped parent' ? 'ext4' : 'tmpfs';
    testUnless(
      system === 'ext4' ? whyNoImageOf(system) : whyNoMounts,
      `a full store fails a capture (${kind}), and the next holds every write`,
      async () => {
        const disk = await smallDisk(48, system);
        const drives = kind === 'writable drive' ? [{ path: newDisk() }] : [];
        const { host, vm: booted } = await hostWithVm(binary, { drives }, { dir: join(disk.dir, 'store') });
        const vm = kind === 'mapped parent' ? await childOf(booted, { memory: 'mapped' }) : booted;
        const strategy = kind === 'copy' ? kind : 'auto';
        await using earlier = await vm.checkpoint();
        await earlier.info();
        await write(vm, 2, 1);
        await probe(vm).startWriter({ offsetMiB: 8, mib: 1, disk: drives.length > 0 ? 0 : undefined });

        disk.fill();
        for (const seed of [3, 4]) {
          await write(vm, seed, 2);
          const forking = vm.fork({ count: 2, strategy }).then(async (fork) => {
            for (const child of fork.children) {
              expect(await child.exited).toMatchObject({ reason: 'failed', error: { code: 'DISK_FULL' } });
            }
            await fork.drained.finally(() => fork.close());
          });
          await expectFailure(forking, 'DISK_FULL', /Free some space/);
        }
        await expectFailure(vm.snapshot({ name: 'full' }), 'DISK_FULL');
        await expectFailure(vm.suspend(), 'DISK_FULL');
        await expectConsistent(vm);

        disk.free();
        const child = await childOf(vm, { strategy });
        await expectSeeds(child, 1, 2, 4);
        await expectConsistent(child);
        await expectSeeds((await host.restore(earlier)).children[0], 1, 0, 0);
      },
    );
  }

  testUnless(whyNoMounts, 'a full run directory fails a fork, and the parent runs on', async () => {
    const disk = await smallDisk(8);
    vi.stubEnv('VMFORK_RUN_DIR', disk.dir);
    // The guest is larger than the directory, so its boot has to go through the store.
    const { vm } = await hostWithVm(binary).finally(() => vi.unstubAllEnvs());
    disk.fill();
    await expectFailure(vm.fork(), 'DISK_FULL');
    await write(vm, 2, 1);
    disk.free();
    await expectSeeds(await childOf(vm), 1, 2);
  });
});

describe('when Firecracker fails', () => {
  /** A VM whose own process has these faults. Later processes have none. */
  async function faultyVm(faults: string, memory = 'lazy') {
    const { binary, setFaults } = faultySimulator();
    const { host, vm: first } = await hostWithVm(binary);
    setFaults(faults);
    const vm = await childOf(first, { memory });
    setFaults('');
    await first.kill();
    await write(vm, 2, 1);
    return { host, vm, setFaults };
  }

  test.each([
    ['fail-pause@1', 'lazy', 'FIRECRACKER_API'],
    ['fail-create@1', 'lazy', 'FIRECRACKER_API'],
    ['fail-create@1', 'mapped', 'FIRECRACKER_API'],
    ['no-vmstate-on-enotdir@1', 'lazy', 'CAPTURE_FAILED'],
    ['fail-memory-write@1', 'mapped', 'DISK_FULL'],
    ['fail-memory-sync@1', 'mapped', 'FIRECRACKER_API'],
  ])('%s in a %s parent gives %s, and the next fork holds every write', async (fault, memory, code) => {
    const { vm } = await faultyVm(fault, memory);
    await expectFailure(vm.fork(), code);
    expect([vm.state, childPids()]).toEqual(['running', [vm.pid]]);
    await write(vm, 3, 2);
    await expectSeeds(await childOf(vm), 1, 2, 3);
  });

  test.each(['lazy', 'mapped'])(
    'children of a %s parent that fail to load lose none of its writes',
    async (memory) => {
      const { host, vm, setFaults } = await faultyVm('', memory);
      setFaults('fail-load');
      await expectFailure(vm.fork({ count: 3 }), 'FIRECRACKER_API', /fail-load/);
      setFaults('exit-load');
      await expectFailure(vm.fork({ count: 3 }), 'FIRECRACKER_EXITED', /exit-load/);
      expect([host.vms.list(), childPids()]).toEqual([[vm], [vm.pid]]);
      setFaults('');
      await write(vm, 3, 2);
      await expectSeeds(await childOf(vm), 1, 2, 3);
    },
  );

  test('a resume that is refused once is tried again', async () => {
    const { vm } = await faultyVm('fail-resume@1');
    await expectSeeds(await childOf(vm), 1, 2);
    await expectSeeds(vm, 1, 2);
  });

  test.each(['lazy', 'mapped'])(
    'a %s parent that could not be resumed says so, and loses nothing',
    async (memory) => {
      const { vm } = await faultyVm('fail-resume@1,fail-resume@2', memory);
      await expectFailure(vm.fork(), 'FIRECRACKER_API', /fail-resume/);
      expect(vm.state).toBe('paused');
      await vm.resume();
      await expectSeeds(await childOf(vm), 1, 2);
    },
  );

  test('a parent that exits inside the pause is reported with its own message', async () => {
    const { vm } = await faultyVm('exit-create');
    await expectFailure(vm.fork(), 'FIRECRACKER_EXITED', /exit-create/);
    expect(await vm.exited).toEqual({ reason: 'exited', code: 1 });
  });

  test('a signal ends a fork whose parent hangs, and force ends the parent', async () => {
    const { vm } = await faultyVm('hang-create');
    await expectFailure(vm.fork({ signal: AbortSignal.timeout(100) }), 'ABORTED');
    await expectFailure(vm.kill({ signal: AbortSignal.timeout(20) }), 'ABORTED');
    await vm.kill({ force: true });
    expect([vm.state, childPids()]).toEqual(['exited', []]);
  });

  test('a signal ends a fork whose children hang', async () => {
    const { vm, setFaults } = await faultyVm('');
    setFaults('hang-load');
    await expectFailure(vm.fork({ count: 3, signal: AbortSignal.timeout(150) }), 'ABORTED');
    expect(childPids()).toEqual([vm.pid]);
    await expectSeeds(vm, 1, 2);
  });

  test('closing the host ends calls that hang', async () => {
    const { host, vm, setFaults } = await faultyVm('hang-create@2');
    const point = await vm.checkpoint();
    setFaults('hang-load,hang-boot');
    const calls = [vm.fork(), host.restore(point), boot(host)].map((call) => expectFailure(call, 'CLOSED'));
    await eventually(() => expect(childPids()).toHaveLength(3));
    await Promise.all([host.close(), ...calls]);
    expect(childPids()).toEqual([]);
  });

  test('a rollback or wake that cannot start leaves the VM as it was', async () => {
    const { host, vm, setFaults } = await faultyVm('');
    await using point = await vm.checkpoint();
    await write(vm, 3, 2);
    setFaults('fail-load');
    await expectFailure(vm.rollback(point), 'FIRECRACKER_API');
    await vm.suspend();
    await expectFailure(host.wake(vm.id), 'FIRECRACKER_API');
    expect(vm.state).toBe('suspended');
    setFaults('');
    await expectSeeds(await host.wake(vm.id), 1, 2, 3);
  });

  test('a pooled process that has died is passed over', async () => {
    const { binary } = faultySimulator();
    const { host, vm } = await hostWithVm(binary);
    await host.warm({ count: 3 });
    for (const pid of childPids().filter((pid) => pid !== vm.pid)) process.kill(pid, 'SIGKILL');
    for (const child of (await vm.fork({ count: 3 })).children) await expectSeeds(child, 1);
  });
});
