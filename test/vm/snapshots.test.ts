import { readdirSync } from 'node:fs';
import { expect, test } from 'vitest';
import type { Vm } from 'vmfork';
import { arenaFileOffset, checksumOf, fillPattern, simulator } from 'vmfork/testing';
import {
  boot,
  bytesHeld,
  childOf,
  childPids,
  eventually,
  expectConsistent,
  expectFailure,
  expectSeeds,
  hostWithVm,
  isAlive,
  mib,
  onEachBench,
  openHost,
  page,
  probe,
  reopen,
  sumOf,
  write,
} from './setup.js';
import { runProgram, startProgram } from './system.js';

const descriptors = () => readdirSync('/proc/self/fd').length;

onEachBench((binary) => {
  test('a snapshot outlives the three generations that it came from, gc and the host', async () => {
    const { host, vm: a } = await hostWithVm(binary);
    const b = await childOf(a);
    await write(b, 2, 1);
    const c = await childOf(b);
    await write(c, 3, 2);
    await (await c.snapshot({ name: 'c' })).close();
    for (const vm of [a, b, c]) await vm.kill({ force: true });
    await host.gc();

    const next = await reopen(host);
    const fork = await next.restore('c');
    expect(fork).toMatchObject({ parent: undefined, strategy: undefined, snapshot: { name: 'c' } });
    await expectSeeds(fork.children[0], 1, 2, 3);
    const ancestors = await next.lineage.ancestors(fork.children[0]);
    expect(ancestors.flatMap(({ vm }) => vm ?? [])).toEqual([c.id, b.id, a.id]);
  });

  test('a snapshot costs its changed pages, and pages rewritten with the same bytes cost nothing', async () => {
    const { host, vm } = await hostWithVm(binary);
    const before = await vm.snapshot({ name: 'before' });
    await write(vm, 1);
    await probe(vm).fill({ offsetMiB: 4, mib: 8, seed: 2, stride: 16 });
    const after = await vm.snapshot({ name: 'after' });
    const { ranges } = await host.snapshots.diff(before, after);
    const changed = Array.from({ length: 128 }, (_, index) => ({
      offset: 6 * mib + index * 16 * page,
      length: page,
    }));
    expect(ranges.filter(({ offset }) => offset >= arenaFileOffset)).toEqual(changed);
    expect((await after.info()).ownBytes).toBeLessThan(1.1 * 128 * page + 2 ** 18);
  });

  test('a rollback keeps the id and the console, and the children of the run that it left', async () => {
    const { host, vm } = await hostWithVm(binary, { memoryMiB: 64 });
    await using point = await vm.checkpoint();
    await probe(vm).fill({ offsetMiB: 1, seed: 2 });
    const [{ pid, console }, child] = [vm, await childOf(vm)];
    await vm.pause();
    await vm.rollback(point);

    expect([vm.state, vm.console === console, isAlive(pid as number)]).toEqual(['running', true, false]);
    await expectSeeds(vm, 1, 0);
    expect(await probe(child).checksum({ offsetMiB: 61 })).toBe(sumOf(2, 61));
    const runs = await host.lineage.find({ vm: vm.id });
    expect(runs).toMatchObject([{ ended: { reason: 'rolled-back' } }, { parent: point.id, ended: null }]);
    expect(await Promise.race([vm.exited, 'pending'])).toBe('pending');
  });

  test('a suspended VM holds no process, and wakes as the same object with its writer going', async () => {
    const { host, vm } = await hostWithVm(binary, { name: 'sleeper' });
    await probe(vm).startWriter({ offsetMiB: 8, mib: 1 });
    await Promise.all([vm.suspend(), vm.suspend()]);
    expect([vm.state, vm.pid, childPids()]).toEqual(['suspended', undefined, []]);
    await expectFailure(vm.fork(), 'INVALID_STATE', /host\.wake/);
    await vm.close();

    const wakes = await Promise.allSettled([host.wake('sleeper'), host.wake(vm.id)]);
    expect(wakes.flatMap(({ value }) => value ?? [])).toEqual([vm]);
    expect([childPids(), await host.vms.suspended()]).toEqual([[vm.pid], []]);
    await expectConsistent(vm);
    await vm.suspend();
    await vm.kill();
    expect([await vm.exited, await host.vms.suspended()]).toEqual([{ reason: 'killed' }, []]);
  });

  test('a VM that another process suspended wakes under its own id, once', async () => {
    const { next, dir, child, exited } = startProgram(
      binary,
      `const vm = await boot(await open(), { name: 'sleeper' });
      await vm.suspend();
      report(vm.id);
      process.stdin.resume();`,
    );
    const id = await next();
    child.kill('SIGKILL');
    await exited;
    const [host, other] = [await openHost(binary, { dir }), await openHost(binary, { dir })];
    const vm = await host.wake('sleeper');
    expect([vm.id, vm.name]).toEqual([id, 'sleeper']);
    await expectFailure(other.wake(id), 'NOT_FOUND');
    await expectSeeds(await childOf(vm, { strategy: 'live' }), 1);
  });

  test('delete and gc in another process do not harm a VM that has yet to read its pages', async () => {
    const program = startProgram(
      binary,
      `const host = await open();
      await (await boot(host)).snapshot({ name: 'shared' });
      await host.close();
      report('kept');`,
    );
    await program.next();
    const host = await openHost(binary, { dir: program.dir });
    const [vm] = (await host.restore('shared', { replay: false })).children;
    const body = `const host = await open(); await host.snapshots.delete('shared'); await host.gc(); report(await host.snapshots.list());`;
    expect(await runProgram(binary, body, { home: program.home })).toEqual([]);
    await (await vm.snapshot({ name: 'again' })).close();
    await expectSeeds(vm, 1);
    await expectSeeds((await (await reopen(host)).restore('again')).children[0], 1);
  });
});

// Each round writes one page, so whatever else grows is a cost of repetition.
test.each(['one parent', 'a chain'])(
  'over 200 forks of %s, the work and what is held stay flat',
  async (shape) => {
    const host = await openHost(simulator);
    let parent: Vm = await boot(host, { memoryMiB: 8 });
    const model = Buffer.alloc(mib);
    const rounds: { dirty: number; faults: number; written: number; held: number; descriptors: number }[] =
      [];
    for (let round = 0; round < 200; round++) {
      const offset = (round % 4) * 64 * page;
      await probe(parent).fill({ offset, length: page, seed: round + 1 });
      fillPattern(model.subarray(offset, offset + page), offset, round + 1);
      const dirty = parent.stats().dirtyBytes;
      const fork = await parent.fork({ fillBytes: 16 * page, replay: false });
      const [child] = fork.children;
      expect(await probe(child).checksum({ mib: 1 })).toBe(checksumOf(model, 0));
      const written = await fork.snapshot.state.memory.waitUntilDrained();
      const { faults } = child.stats();
      if (shape === 'a chain') {
        await parent.kill();
        parent = fork.take(child);
      }
      await fork.close();
      rounds.push({ dirty, faults, written, held: bytesHeld(host), descriptors: descriptors() });
    }
    const median = (key: string, from: number) =>
      rounds
        .slice(from, from + 41)
        .map((round) => round[key])
        .sort((a, b) => a - b)[20];
    for (const key of Object.keys(rounds[0])) {
      expect(median(key, 10), key).toBeGreaterThan(0);
      expect(median(key, 159), key).toBeLessThanOrEqual(1.25 * median(key, 10));
    }
    await parent.kill();
    await eventually(() => expect(bytesHeld(host)).toBe(0));
  },
);
