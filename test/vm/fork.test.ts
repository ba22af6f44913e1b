import { expect, test } from 'vitest';
import type { Vm } from 'vmfork';
import { checksumOf, fillPattern, simulator } from 'vmfork/testing';
import { heldDrains } from '../memory/setup.js';
import { whyNoSharing } from './kernel.js';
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
  onEachBench,
  openHost,
  page,
  probe,
  sumOf,
  write,
} from './setup.js';

const manners = [
  { strategy: 'live', memory: 'lazy' },
  { strategy: 'live', memory: 'mapped' },
  { strategy: 'copy', memory: 'lazy' },
  { strategy: 'copy', memory: 'mapped' },
] as const;

/** Waits until the writer has gone on, and checks that none of its writes was lost. */
async function expectWriting(vm: Vm): Promise<void> {
  const before = await expectConsistent(vm);
  await eventually(async () => expect((await probe(vm).verifyWriter()).writes).toBeGreaterThan(before));
  await expectConsistent(vm);
}

onEachBench((binary) => {
  test('a fan of 16 holds one instant of a writing guest, and no write crosses between them', async () => {
    const { vm } = await hostWithVm(binary, { memoryMiB: 32 }, { pool: 16 });
    await probe(vm).startWriter({ offsetMiB: 8, mib: 4 });
    const fork = await vm.fork({ count: 16, each: (index) => ({ name: `child-${index}` }) });
    await write(vm, 2);
    await Promise.all(fork.children.map((child) => probe(child).stopWriter()));
    await Promise.all(fork.children.map((child, index) => write(child, 10 + index, 1)));

    expect(fork).toMatchObject({
      parent: vm.id,
      strategy: 'live',
      memory: whyNoSharing ? 'lazy' : 'shared',
      fallback: undefined,
    });
    expect(new Set([vm, ...fork.children].map(({ pid }) => pid)).size).toBe(17);
    await expectWriting(vm);
    await probe(vm).stopWriter();
    for (const [index, child] of fork.children.entries()) {
      expect(child.name).toBe(`child-${index}`);
      await expectConsistent(child);
      await expectSeeds(child, 1, 10 + index);
    }
    await expectSeeds(vm, 2, 0);
    await fork.drained;
  });

  test('each VM of a chain 8 deep holds what its ancestors wrote before they forked', async () => {
    const { vm } = await hostWithVm(binary, { memoryMiB: 32 });
    await probe(vm).startWriter({ offsetMiB: 16, mib: 4 });
    const chain = [vm];
    for (let depth = 1; depth <= 8; depth++) {
      const parent = chain[depth - 1];
      chain.push(await childOf(parent, { strategy: 'live' }));
      await write(parent, 99, depth);
      await probe(parent).stopWriter();
      await write(chain[depth], depth + 1, depth);
    }
    await expectWriting(chain[8]);
    for (const [depth, link] of chain.entries()) {
      await expectConsistent(link);
      const seeds = chain.map((_, at) => (at <= depth ? at + 1 : at === depth + 1 ? 99 : 0));
      await expectSeeds(link, ...seeds);
      await link.kill();
    }
  });

  test.each(manners)(
    '$strategy into $memory: later forks hold later writes, earlier ones do not',
    async (manner) => {
      const { vm } = await hostWithVm(binary);
      await probe(vm).startWriter({ offsetMiB: 8, mib: 1 });
      const first = await vm.fork(manner);
      expect(first).toMatchObject({ ...manner, fallback: undefined });
      const [child] = first.children;
      expect(child.stats().memory).toBe(manner.memory);
      await probe(child).stopWriter();
      await write(vm, 2, 1);
      const [second, third] = await Promise.all([childOf(vm, manner), childOf(vm, manner)]);
      for (const each of [vm, second, third]) await probe(each).stopWriter();

      // The same for the child, whose own captures are Diffs if its memory is mapped.
      await write(child, 3, 2);
      const grandchild = await childOf(child);
      await write(child, 0, 0);
      const lastGrandchild = await childOf(child);

      for (const each of [vm, second, third]) await expectSeeds(each, 1, 2, 0);
      await expectSeeds(grandchild, 1, 0, 3);
      await expectSeeds(lastGrandchild, 0, 0, 3);
      for (const each of [vm, child, second, third, grandchild, lastGrandchild]) await expectConsistent(each);
    },
  );

  test('captures that overlap each hold their own instant, whichever of them are dropped', async () => {
    const { host, vm } = await hostWithVm(binary);
    const hold = await heldDrains();
    const points = [];
    for (const seed of [2, 3, 4, 5]) {
      points.push(await vm.checkpoint());
      await write(vm, seed, 1);
      await write(vm, seed, seed);
    }
    const dropped = points[1].close();
    const [child] = (await host.restore(points[2])).children;
    await write(child, 6, 0);
    const [early, late] = (await child.fork({ count: 2 })).children;
    await expectSeeds(early, 6, 3, 2, 3, 0, 0);
    await hold.step();
    await expectSeeds((await host.restore(points[3])).children[0], 1, 4, 2, 3, 4, 0);

    hold.release();
    await Promise.all([dropped, points[2].close(), child.kill(), vm.kill()]);
    await expectSeeds(late, 6, 3, 2, 3, 0, 0);
    await expectSeeds((await host.restore(points[0])).children[0], 1, 0, 0, 0, 0, 0);
  });

  test.each([2, 4])('a guest with %i writing vCPUs is forked at one instant', async (vcpus) => {
    const { vm } = await hostWithVm(binary, { vcpus });
    await probe(vm).startWriter({ offsetMiB: 4, mib: 4 });
    let parent = vm;
    for (const strategy of ['live', 'copy', 'live']) {
      const child = await childOf(parent, { strategy });
      await expectConsistent(parent);
      await parent.kill();
      parent = child;
    }
    expect([parent.vcpus, (await probe(parent).info()).vcpus]).toEqual([vcpus, vcpus]);
    await expectWriting(parent);
  });

  test('every byte is in its place above 3 GiB, also when the first region ends in clean pages', async () => {
    const host = await openHost(binary);
    const vm = await boot(host, { memoryMiB: 3200, vcpus: 2 });
    // The arena starts 2 MiB in, so the second region starts at 3070.
    const places = [0, 3068, 3069, 3070, 3071, 3197];
    const expectPlaces = async (each: Vm, seeds: number[]) => {
      for (const [index, offsetMiB] of places.entries()) {
        expect(await probe(each).checksum({ offsetMiB, mib: 1 })).toBe(sumOf(seeds[index], offsetMiB));
      }
    };
    for (const offsetMiB of [0, 3068, 3070, 3197]) await write(vm, 1, offsetMiB);
    const lazy = await childOf(vm, { strategy: 'live' });
    const mapped = await childOf(vm, { memory: 'mapped' });
    await probe(lazy).fill({ offsetMiB: 3069, mib: 2, seed: 2 });
    await write(mapped, 3, 3071);

    await expectPlaces(await childOf(lazy), [1, 1, 2, 2, 0, 1]);
    await expectPlaces(await childOf(mapped), [1, 1, 0, 1, 3, 1]);
    await expectPlaces(vm, [1, 1, 0, 1, 0, 1]);
  });

  test.each(['live', 'copy'] as const)(
    'a paused VM forks by %s, and stays paused while its children run',
    async (strategy) => {
      const { host, vm } = await hostWithVm(binary);
      await probe(vm).startWriter({ offsetMiB: 8, mib: 1 });
      await vm.pause();
      await using before = await vm.checkpoint();
      const child = await childOf(vm, { strategy });
      await expectWriting(child);
      await child.kill();

      expect(vm.state).toBe('paused');
      await using after = await vm.checkpoint();
      const { ranges } = await host.snapshots.diff(before, after);
      expect(ranges.filter(({ offset }) => offset >= 2 * mib)).toEqual([]);
      await vm.resume();
      await expectWriting(vm);
    },
  );

  test('what a device writes to memory is captured, and does not reach an earlier fork', async () => {
    const { vm } = await hostWithVm(binary, { drives: [{ path: newDisk() }] });
    await probe(vm).writeDisk({ mib: 1, seed: 2 });
    const before = await childOf(vm);
    await probe(vm).readDisk({ mib: 1 });
    await expectSeeds(await childOf(vm), 2);
    await expectSeeds(before, 1);
  });

  test('pages that a balloon took are zeros in later children, and whole in earlier ones', async () => {
    const { vm } = await hostWithVm(binary, { balloon: true });
    await write(vm, 2, 1);
    const before = await vm.fork();
    expect(before).toMatchObject({ strategy: 'live', fallback: undefined });
    await probe(vm).discard({ mib: 1 });
    await expectSeeds(await childOf(vm), 0, 2);
    await expectSeeds(await childOf(vm, { memory: 'mapped' }), 0, 2);
    await expectSeeds(before.children[0], 1, 2);
  });

  test.each(['lazy', 'mapped'] as const)(
    'zeros written over alternate pages of %s memory stay zeros',
    async (memory) => {
      const { vm } = await hostWithVm(binary);
      const child = await childOf(vm, { memory });
      await probe(child).fill({ mib: 1, seed: 0, stride: 2 });
      const expected = Buffer.alloc(mib);
      fillPattern(expected, 0, 1);
      fillPattern(expected, 0, 0, 2);
      for (const each of ['lazy', 'mapped']) {
        const grandchild = await childOf(child, { memory: each });
        expect(await probe(grandchild).checksum({ mib: 1 })).toBe(checksumOf(expected, 0));
      }
    },
  );

  test('a fork reports its timings, and the lineage records who came from whom', async () => {
    const { host, vm } = await hostWithVm(binary);
    const fork = await vm.fork({ count: 2, each: (index) => ({ metadata: { index } }) });
    const { prepareMs, pauseMs, captureMs, firstChildMs, totalMs } = fork.timings;
    const inOrder = [0, prepareMs, prepareMs + pauseMs, captureMs, firstChildMs, totalMs];
    expect(inOrder).toEqual(inOrder.toSorted((a, b) => a - b));
    expect(pauseMs).toBeGreaterThan(0);

    const timings = { pauseMs: expect.closeTo(pauseMs), totalMs: expect.closeTo(totalMs) };
    expect(await host.lineage.tree(vm)).toMatchObject({
      kind: 'run',
      parent: null,
      children: [{ id: fork.snapshot.id, kind: 'snapshot', timings, children: [{}, {}] }],
    });
    const record = { vm: fork.children[1].id, parent: fork.snapshot.id, metadata: { index: 1 } };
    expect(await host.lineage.get(fork.children[1])).toMatchObject(record);
  });

  test('a lazy child fills only what it touches, by the size that was asked for', async () => {
    const { vm } = await hostWithVm(binary);
    const child = await childOf(vm, { fillBytes: page, replay: false });
    await probe(child).touch({ offsetMiB: 8, mib: 1, pages: 1 });
    const before = child.stats();
    await probe(child).touch({ mib: 1, stride: 16 });
    const filledPages = () => (child.stats().filledBytes - before.filledBytes) / page;
    // A fill wakes the guest before it is counted.
    await eventually(() => expect(filledPages()).toBeGreaterThanOrEqual(16));
    expect(filledPages()).toBeLessThan(32);
  });
});

test('100 children start three at a time, and all end with their fork', async () => {
  const { vm } = await hostWithVm(simulator, { memoryMiB: 4 }, { concurrency: 3 });
  const fork = await vm.fork({ count: 100 });
  const sums = await Promise.all(fork.children.map((child) => probe(child).checksum({ mib: 1 })));
  expect(sums).toEqual(Array(100).fill(sumOf(1)));
  await fork.close();
  expect(childPids()).toEqual([vm.pid]);
});
