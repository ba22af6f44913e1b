import { readFileSync, statSync } from 'node:fs';
import { expect, test } from 'vitest';
import { saveVmstate } from 'vmfork/memory';
import { arenaFileOffset, checksumOf, fillPattern } from 'vmfork/testing';
import { boot, drive, newDisk, paused, restore, snapshot } from '../contract/steps.js';
import {
  type Captured,
  expectGuest,
  expectInstant,
  fill,
  firstInstant,
  fork,
  load,
  loadFrom,
  modelBytes,
  onEachBench,
  serve,
  writerRange,
} from './family.js';
import { expectBytes, expectCode, heldDrains, isPending, mib, newPath, open, page } from './setup.js';

onEachBench('a live fork', (binary) => {
  test('gives 16 children one instant of a guest that keeps writing, and no write crosses', async () => {
    const parent = await load(await firstInstant(binary, { vcpus: 2 }));
    expect(parent.guest).toMatchObject({ pid: parent.pid, cannotFreeze: undefined, hasEnded: false });
    await fill(parent, 2 * mib, 5 * mib, 1);
    await parent.probe.startWriter(writerRange);
    const instant = await fork(parent);
    await fill(parent, 0, modelBytes, 2);
    await parent.probe.stopWriter();

    const server = await serve(instant.image);
    const children = [];
    for (let index = 0; index < 16; index++) {
      const child = await loadFrom(server, instant);
      await child.probe.stopWriter();
      await fill(child, index * 100 * page, mib, 10 + index, 3);
      children.push(child);
    }
    for (const vm of [parent, ...children]) {
      await expectGuest(vm);
      expect((await vm.probe.verifyWriter()).consistent).toBe(true);
    }
    await instant.drained;
    await expectInstant(instant);
  });

  test.each([
    ['while they drain', false],
    ['before any has drained', true],
  ])('makes a chain 8 deep of writing guests, %s', async (_, isHeld) => {
    const chain = [await load(await firstInstant(binary))];
    const hold = isHeld ? await heldDrains() : undefined;
    await chain[0].probe.startWriter(writerRange);
    let instant: Captured | undefined;
    for (let depth = 0; depth < 8; depth++) {
      const parent = chain[depth];
      await fill(parent, depth * 130 * page, 2 * mib, depth + 1, 1 + (depth % 3));
      instant = await fork(parent);
      await fill(parent, depth * 150 * page, mib, 100 + depth);
      await parent.probe.stopWriter();
      chain.push(await load(instant));
    }
    await chain[8].probe.stopWriter();
    for (const vm of chain) {
      await expectGuest(vm);
      expect((await vm.probe.verifyWriter()).consistent).toBe(true);
    }

    // The last drain covers all below it, so its child outlives every ancestor.
    hold?.release();
    await instant.drained;
    for (const vm of chain) await vm.close();
    await expectGuest(await load(instant));
  });

  test("holds every byte of Firecracker's own Full snapshot of the same pause", async () => {
    const parent = await load(await firstInstant(binary));
    await fill(parent, mib, 6 * mib, 1, 2);
    await parent.probe.startWriter(writerRange);
    await parent.guest.protectAhead();
    await parent.must('PATCH', '/vm', paused);
    await saveVmstate(parent.apiSocket, newPath());
    await using capture = await parent.guest.freeze();
    const full = await snapshot(parent, 'Full');
    expectBytes(await capture.image.read(0, capture.image.size), readFileSync(full.mem_file_path));
  });

  test('keeps the old bytes for a child, whether its parent overwrites them before or during the drain', async () => {
    const parent = await load(await firstInstant(binary));
    await fill(parent, 0, modelBytes, 1);
    const hold = await heldDrains();
    const instant = await fork(parent);
    await fill(parent, mib, 2 * mib, 2);
    expect(parent.guest.stats().preservedBytes).toBeGreaterThanOrEqual(2 * mib);
    await expectGuest(await load(instant));
    expect(await isPending(instant.drained)).toBe(true);

    for (let step = 0; await isPending(instant.drained); step++) {
      await hold.step();
      await fill(parent, (step % 8) * page, modelBytes - 8 * page, 3 + step, 200 + step);
      await expectInstant(instant);
    }
    await instant.drained;
    await expectGuest(await load(instant));
    await expectGuest(parent);
  });

  test('builds each capture on the one before, also while they overlap', async () => {
    const parent = await load(await firstInstant(binary));
    const hold = await heldDrains();
    const instants = [];
    for (let round = 0; round < 4; round++) {
      await fill(parent, round * mib, 3 * mib + page, round + 1, round + 1);
      instants.push(await fork(parent));
      await hold.step();
    }
    await fill(parent, 0, modelBytes, 9);
    for (const instant of instants) await expectInstant(instant);
    hold.release();
    await instants[3].drained;
    await fill(parent, 0, page, 10);
    instants.push(await fork(parent));
    for (const instant of instants) await expectGuest(await load(instant));
  });

  test('gives two freezes that are called at once the same memory', async () => {
    const parent = await load(await firstInstant(binary));
    await fill(parent, 3 * mib, 3 * mib, 1);
    await parent.must('PATCH', '/vm', paused);
    for (const capture of await Promise.all([parent.guest.freeze(), parent.guest.freeze()])) {
      expectBytes(await capture.image.read(arenaFileOffset, modelBytes), parent.model);
      await capture.close();
    }
  });

  test('stores only changed pages, zeros among them, in a file that opens on top of its base', async () => {
    const first = await firstInstant(binary);
    const parent = await load(first);
    await fill(parent, 0, 4 * mib, 1000);
    await fill(parent, 5 * page, 3 * page, 0);
    await fill(parent, 5 * mib, 2 * mib, 1, 16);
    const path = newPath();
    const instant = await fork(parent, { path });
    expect(await instant.image.waitUntilDrained()).toBe(statSync(path).size);
    expect(statSync(path).size).toBeLessThan(mib / 2);
    await parent.close();
    await instant.close();

    const image = await open(first.memoryPath, path);
    await expectGuest(await load({ ...instant, image }));
    const flat = { snapshot_path: instant.vmstate, mem_file_path: newPath() };
    await image.flatten(flat.mem_file_path);
    await expectGuest({ ...(await restore(binary, flat)), model: instant.model });
  });

  test('catches what a device writes, both as a change and as a threat to a frozen page', async () => {
    const parent = await load(await firstInstant(binary, { devices: drive('data', newDisk()) }));
    const readDisk = async (seed) => {
      await parent.probe.writeDisk({ mib: 1, seed });
      await parent.probe.readDisk({ mib: 1 });
      fillPattern(parent.model.subarray(0, mib), 0, seed);
    };
    await heldDrains();
    await readDisk(1);
    const before = await fork(parent);
    await readDisk(2);
    await expectInstant(before);
    await expectInstant(await fork(parent));
  });

  test('gets both regions of a guest above 3 GiB right, when the first ends in clean pages', async () => {
    const seam = 3072 * mib - arenaFileOffset;
    const booted = await boot(binary, { memoryMiB: 3080, vcpus: 2, track: true });
    const model = Buffer.alloc(12 * mib);
    const range = { offset: seam - 4 * mib, length: model.length };
    const write = async (vm, offset, length, seed) => {
      await vm.probe.fill({ offset, length, seed });
      fillPattern(model.subarray(offset - range.offset).subarray(0, length), offset, seed);
    };
    await write(booted, seam - 2 * mib, 4 * mib, 1);
    const files = await snapshot(booted, 'Diff');
    const image = await open(files.mem_file_path);
    const parent = await load({ binary, vmstate: files.snapshot_path, image, model: Buffer.alloc(0) });

    const hold = await heldDrains();
    const expectFork = async () => {
      const instant = await fork(parent);
      const child = await load(instant);
      expect(await child.probe.checksum(range)).toBe(checksumOf(model, range.offset));
      expectBytes(await instant.image.read(range.offset + arenaFileOffset, range.length), model);
      return instant;
    };
    await write(parent, seam - 3 * mib, mib, 2);
    await write(parent, seam, page, 3);
    await write(parent, seam + 8 * mib - page, page, 4);
    await expectFork();
    await write(parent, seam - mib, 2 * mib, 5);
    await expectFork();
    hold.release();
    await (await expectFork()).drained;
    await expectFork();
  });

  test('keeps every write over 40 forks, whose layers are merged on the way', async () => {
    const parent = await load(await firstInstant(binary));
    let instant: Captured | undefined;
    for (let round = 1; round <= 40; round++) {
      await fill(parent, round * 37 * page, 40 * page, round % 5 === 0 ? 0 : round);
      await instant?.close();
      instant = await fork(parent);
      await instant.image.waitUntilDrained();
    }
    await expectGuest(await load(instant));
    const layers = await instant.image.layers();
    for (const layer of layers) await layer.close();
    expect(layers.length).toBeLessThan(40);
  });

  test('is refused, with the reason, for a guest whose writes are not tracked', async () => {
    const parent = await load(await firstInstant(binary), { track: false });
    await fill(parent, mib, mib, 1);
    expect(parent.guest.cannotFreeze).toMatch(/track: false/);
    await expectCode(fork(parent), 'LIVE_UNAVAILABLE', /track: false/);
    await expectGuest(parent);
    expect(parent.guest.stats()).toMatchObject({ writeFaults: 0, dirtyBytes: 0, captures: 0 });
  });
});
