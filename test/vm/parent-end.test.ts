// A parent can end, or give its memory away, while its children still need it.
import { readdirSync } from 'node:fs';
import { expect, test } from 'vitest';
import type { MemoryMode, Vm } from 'vmfork';
import { heldDrains, isPending } from '../memory/setup.js';
import { onEachSharingBench, reap, reclaim, statusField, untilHeld, whyNoReclaim } from './kernel.js';
import {
  childOf,
  eventually,
  expectFailure,
  expectSeeds,
  hostWithVm,
  isAlive,
  mib,
  probe,
  testUnless,
  write,
} from './setup.js';

const signal = (name: NodeJS.Signals) => async (vm: Vm) => void process.kill(vm.pid as number, name);
const endings = {
  reboots: [(vm: Vm) => probe(vm).reboot(), { reason: 'exited', code: 0 }],
  crashes: [signal('SIGSEGV'), { reason: 'exited' }],
  'gets SIGTERM': [signal('SIGTERM'), { reason: 'exited', signal: 'SIGTERM' }],
  'gets SIGKILL': [signal('SIGKILL'), { reason: 'exited', signal: 'SIGKILL' }],
  'is killed by force': [(vm: Vm) => vm.kill({ force: true }), { reason: 'killed', signal: 'SIGKILL' }],
} as const;

/** A parent whose seeds 2 and 3 are nowhere but in its own memory, the first over a shared page. */
async function forkedWithNothingDrained(binary: string, memory: MemoryMode, options = {}, hostOptions = {}) {
  const { host, vm } = await hostWithVm(binary, options, hostOptions);
  await write(vm, 1, 2);
  await (await vm.snapshot()).close();
  const parent = await childOf(vm, { memory });
  await expectSeeds(parent, 1, 0, 1);
  await write(parent, 2);
  await write(parent, 3, 1);
  const hold = await heldDrains();
  const fork = await parent.fork({ count: 2 });
  expect(fork).toMatchObject({ strategy: 'live', fallback: undefined });
  return { host, parent, fork, hold };
}

onEachSharingBench((binary) => {
  for (const memory of ['lazy', 'shared'] as const) {
    test.each(Object.keys(endings))(
      `children and a pending keep outlive a ${memory} parent that %s`,
      async (how) => {
        const [end, exit] = endings[how];
        const { host, parent, fork, hold } = await forkedWithNothingDrained(binary, memory);
        const [pid, keeping] = [parent.pid as number, fork.snapshot.keep({ name: 'kept' })];
        const ending = end(parent);
        await untilHeld(parent);
        process.kill(pid, 'SIGKILL');
        await expectSeeds(fork.children[0], 2, 3, 1);
        expect(await isPending(fork.drained)).toBe(true);

        hold.release();
        await Promise.all([ending, fork.drained, keeping]);
        expect(await parent.exited).toMatchObject(exit);
        expect(isAlive(pid)).toBe(false);
        await expectSeeds(fork.children[1], 2, 3, 1);
        await expectSeeds((await host.restore('kept')).children[0], 2, 3, 1);
      },
    );

    test(`children of a ${memory} parent whose memory is reaped end, and read no wrong byte`, async () => {
      const { parent, fork, hold } = await forkedWithNothingDrained(binary, memory);
      process.kill(parent.pid as number, 'SIGKILL');
      await untilHeld(parent);
      await reap(parent);
      // Only the first MiB, where a shared parent's file still has the bytes of seed 1.
      await expectFailure(probe(fork.children[0]).checksum({ mib: 1 }), 'FIRECRACKER_EXITED');
      hold.release();
      await expectFailure(fork.drained, 'PARENT_LOST');
      for (const child of fork.children) {
        expect(await child.exited).toMatchObject({ reason: 'failed', error: { code: 'PARENT_LOST' } });
      }
      expect(await parent.exited).toMatchObject({ signal: 'SIGKILL' });
    });

    test(`children keep what a ${memory} parent discards, and its later snapshots do not`, async () => {
      const { parent, fork, hold } = await forkedWithNothingDrained(binary, memory, { balloon: true });
      await probe(parent).discard({ mib: 3 });
      await expectSeeds(parent, 0, 0, 0);
      await expectSeeds(fork.children[0], 2, 3, 1);
      hold.release();
      await fork.drained;
      await expectSeeds(fork.children[1], 2, 3, 1);
      await using later = await parent.checkpoint();
      expect(await later.state.memory.waitUntilDrained()).toBeLessThan(mib / 4);
      await expectSeeds(await childOf(parent), 0, 0, 0);
    });
  }

  test('a discard that finds no room for the old bytes waits for the drain', async () => {
    const { host, parent, fork, hold } = await forkedWithNothingDrained(
      binary,
      'lazy',
      { balloon: true },
      { setAsideMiB: 1 },
    );
    const discarding = probe(parent).discard({ mib: 2 });
    await eventually(async () => expect((await host.stats()).drains.setAsideBytes).toBeGreaterThan(mib / 3));
    await expectSeeds(fork.children[0], 2, 3, 1);
    expect(await isPending(discarding)).toBe(true);
    hold.release();
    await discarding;
    await expectSeeds(parent, 0, 0, 1);
    await expectSeeds(fork.children[1], 2, 3, 1);
  });

  testUnless(whyNoReclaim, 'a kill is not taken for a reap when reclaim has unmapped pages', async () => {
    const { vm } = await hostWithVm(binary);
    const parent = await childOf(vm, { memory: 'shared' });
    await probe(parent).touch({ mib: 1, write: true, stride: 16 });
    const sum = await probe(parent).checksum();
    const hold = await heldDrains();
    const child = await childOf(parent, { memory: 'lazy' });
    await reclaim(parent);
    expect(Number(statusField(parent, 'RssShmem'))).toBeLessThan(512);
    process.kill(parent.pid as number, 'SIGKILL');
    await untilHeld(parent);
    expect(await probe(child).checksum()).toBe(sum);
    hold.release();
    await parent.exited;
  });

  test('a parent is traced only until its drain ends, and can be stopped and continued meanwhile', async () => {
    const { parent, fork, hold } = await forkedWithNothingDrained(binary, 'lazy');
    expect(statusField(parent, 'TracerPid')).not.toBe('0');
    process.kill(parent.pid as number, 'SIGSTOP');
    const states = () =>
      readdirSync(`/proc/${parent.pid}/task`).map((pid) => statusField({ pid: Number(pid) }, 'State'));
    await eventually(() => expect(states().join('')).toMatch(/^tT+/));
    process.kill(parent.pid as number, 'SIGCONT');
    await expectSeeds(parent, 2, 3, 1);
    hold.release();
    await fork.drained;
    await eventually(() => expect(statusField(parent, 'TracerPid')).toBe('0'));
  });

  test('closing the host does not wait for the drain of a parent that has ended', async () => {
    const { host, parent } = await forkedWithNothingDrained(binary, 'shared');
    const pid = parent.pid as number;
    process.kill(pid, 'SIGKILL');
    await untilHeld(parent);
    await host.close();
    expect(isAlive(pid)).toBe(false);
  });
});
