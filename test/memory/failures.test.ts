import { spawn, spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, readdirSync, readFileSync, statSync, truncateSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import { arenaFileOffset, checksumOf } from 'vmfork/testing';
import {
  expectGuest,
  expectInstant,
  expectKilled,
  fill,
  firstInstant,
  fork,
  load,
  modelBytes,
  onEachBench,
} from './family.js';
import {
  eventually,
  expectCode,
  flipByte,
  heldDrains,
  isPending,
  layerOf,
  limitFileSize,
  mib,
  newPath,
  open,
  page,
  scratchDir,
} from './setup.js';

const canMount = spawnSync('unshare', ['--mount', 'mount', '-t', 'tmpfs', 'none', '/tmp']).status === 0;

/** A file system of 1 MiB. It is mounted in a namespace of its own, so it ends with this process at the latest. */
async function smallDisk(): Promise<string> {
  const dir = scratchDir();
  const script = 'mount -t tmpfs -o size=1m none "$0" && echo && read _';
  const holder = spawn('unshare', ['--mount', 'sh', '-c', script, dir]);
  onTestFinished(() => void holder.kill());
  await once(holder.stdout, 'data');
  return `/proc/${holder.pid}/root${dir}`;
}

async function dirtyParent(binary: string) {
  const parent = await load(await firstInstant(binary));
  await fill(parent, mib, 6 * mib, 1);
  return parent;
}

/** The parent has lost nothing, and neither has its next fork. */
async function expectUnharmed(parent) {
  await fill(parent, 3 * mib, 2 * page, 77);
  const next = await fork(parent);
  await expectInstant(next);
  await next.image.waitUntilDrained();
  await expectGuest(await load(next));
  await expectGuest(parent);
}

onEachBench('a capture that fails', (binary) => {
  test('inside the freeze loses no write, and no file of the caller', async () => {
    const parent = await dirtyParent(binary);
    const path = newPath();
    writeFileSync(path, 'mine');
    await expectCode(fork(parent, { path }), 'ALREADY_EXISTS');
    await expectCode(fork(parent, { path: join(newPath(), 'layer') }), 'FILE_NOT_FOUND');
    await expectCode(fork(parent, { signal: AbortSignal.abort() }), 'ABORTED');
    await expect(fork(parent, { path, dir: scratchDir() })).rejects.toThrow(TypeError);
    await expect(fork(parent, { file: path })).rejects.toThrow(TypeError);
    expect(readFileSync(path, 'utf8')).toBe('mine');
    await expectUnharmed(parent);
  });

  test.runIf(canMount)(
    `on a full disk kills its children and leaves no file${canMount ? '' : ' (skipped: mounting needs root)'}`,
    async () => {
      const parent = await dirtyParent(binary);
      const dir = await smallDisk();
      const hold = await heldDrains();
      const instant = await fork(parent, { path: join(dir, 'layer') });
      const child = await load(instant);
      hold.release();
      await expectCode(instant.drained, 'DISK_FULL', /Free some space/);
      await expectCode(child.guest.closed, 'DISK_FULL');
      await expectKilled(child);
      expect(readdirSync(dir)).toEqual([]);
      await expectUnharmed(parent);
    },
  );

  test('fails every layer above it and none below, and the parent takes back their blocks', async () => {
    const parent = await load(await firstInstant(binary));
    const hold = await heldDrains();
    await fill(parent, 0, 4 * page, 1);
    const below = await fork(parent);
    await fill(parent, mib, 5 * mib, 2);
    const tooLarge = await fork(parent, { path: newPath() });
    await fill(parent, 7 * mib, 4 * page, 3);
    const path = newPath();
    const above = await fork(parent, { path });
    const [survivor, child] = [await load(below), await load(tooLarge)];
    const ofChild = await fork(child);
    const doomed = [child, await load(above), await load(ofChild)];

    const lift = limitFileSize(2 * mib);
    hold.release();
    await below.drained;
    for (const { drained, image } of [tooLarge, above, ofChild]) {
      await expectCode(drained, 'DISK_FULL');
      await expectCode(image.read(0, page), 'DISK_FULL');
      await expectCode(image.flatten(newPath()), 'DISK_FULL');
    }
    lift();
    expect(existsSync(path)).toBe(false);
    for (const vm of doomed) {
      await expectCode(vm.guest.closed, 'DISK_FULL');
      await expectKilled(vm);
    }
    await expectGuest(survivor);
    await expectUnharmed(parent);
  });

  test('loses no write of a parent that forks again before the layers above have noticed', async () => {
    const parent = await dirtyParent(binary);
    const hold = await heldDrains();
    const failing = await fork(parent);
    await fill(parent, 7 * mib, 4 * page, 2);
    const above = await fork(parent);
    const lift = limitFileSize(mib);
    while (await isPending(failing.drained)) await hold.step();
    lift();
    const next = await fork(parent);
    await fill(parent, 0, modelBytes, 3);
    await expectInstant(next);
    hold.release();
    await expect(above.drained).rejects.toMatchObject({ name: 'VmforkError' });
    await next.drained;
    await expectInstant(next);
  });
});

onEachBench('a capture that is closed', (binary) => {
  test.each([0, 2])('after %i steps of its drain is cancelled, and gives its blocks back', async (steps) => {
    const parent = await dirtyParent(binary);
    const hold = await heldDrains();
    const path = newPath();
    const instant = await fork(parent, { path });
    for (let step = 0; step < steps; step++) await hold.step();
    await fill(parent, 2 * mib, mib, 2);
    await instant.close();
    await instant.drained;
    expect(existsSync(path)).toBe(false);
    hold.release();
    await expectUnharmed(parent);
  });

  test('drains on for a child, and stops when that has gone too', async () => {
    const parent = await dirtyParent(binary);
    const hold = await heldDrains();
    const path = newPath();
    const instant = await fork(parent, { path });
    const child = await load(instant);
    await instant.close();
    await hold.step();
    await fill(parent, 0, modelBytes, 2, 2);
    await expectGuest(child);
    expect(await isPending(instant.drained)).toBe(true);
    await child.guest.close();
    await eventually(() => expect(existsSync(path)).toBe(false));
    hold.release();
    await expectUnharmed(parent);
  });

  test('drains on for a capture above it', async () => {
    const first = await firstInstant(binary);
    const parent = await load(first);
    const hold = await heldDrains();
    const paths = [newPath(), newPath()];
    await fill(parent, mib, 5 * mib, 1);
    const lower = await fork(parent, { path: paths[0] });
    await fill(parent, 0, 2 * mib, 2);
    const upper = await fork(parent, { path: paths[1] });
    await lower.close();
    await fill(parent, 0, modelBytes, 3);
    hold.release();
    await upper.drained;
    await parent.close();
    await expectInstant({ ...upper, image: await open(first.memoryPath, ...paths) });
  });
});

onEachBench('a parent that ends', (binary) => {
  test.each([
    ['is killed from outside', (parent) => process.kill(parent.pid, 'SIGKILL')],
    ['reboots', (parent) => parent.probe.reboot()],
    ['is closed', (parent) => parent.guest.close()],
  ])('takes the children of an undrained fork with it, and no others, when it %s', async (_, end) => {
    const parent = await dirtyParent(binary);
    const earlier = await fork(parent);
    await earlier.drained;
    const survivor = await load(earlier);
    await fill(parent, 0, modelBytes, 2);
    const hold = await heldDrains();
    const instant = await fork(parent);
    const [reading, idle] = [await load(instant), await load(instant)];
    await hold.step();

    await end(parent);
    await parent.guest.closed;
    await expectCode(reading.probe.checksum(), 'FIRECRACKER_EXITED');
    await expectCode(reading.guest.closed, 'PARENT_LOST');
    hold.release();
    await expectCode(instant.drained, 'PARENT_LOST', new RegExp(`${parent.pid}`));
    await expectCode(idle.guest.closed, 'PARENT_LOST');
    await expectKilled(idle);
    await expectCode(parent.guest.freeze(), 'PARENT_LOST');
    await expectCode(parent.guest.protectAhead(), 'PARENT_LOST');
    await expectGuest(survivor);
  });
});

onEachBench('a damaged page', (binary) => {
  // The arena's 4 MiB of data are most of the layer, so a place near its end lies in them.
  test.each([
    ['a flipped byte', (path) => flipByte(path, statSync(path).size - mib)],
    ['a truncated layer', (path) => truncateSync(path, statSync(path).size - mib)],
  ])('is never served: %s ends the guest that needs it, and no other', async (_, damage) => {
    const first = await firstInstant(binary);
    const path = await layerOf(first.image);
    const instant = { ...first, image: await open(path) };
    const [victim, bystander] = [await load(instant), await load(instant)];
    damage(path);
    await expectCode(victim.probe.checksum(), 'FIRECRACKER_EXITED');
    await expectCode(victim.guest.closed, 'LAYER_DAMAGED', new RegExp(path));
    await expectKilled(victim);

    // Nor does it matter that a guess, from its sibling's faults, may run into the damage.
    const intact = first.model.subarray(0, 2 * mib);
    expect(await bystander.probe.checksum({ length: intact.length })).toBe(checksumOf(intact, 0));
    expect(bystander.guest.hasEnded).toBe(false);
  });

  test("is never served as zeros from a truncated file of Firecracker's", async () => {
    const first = await firstInstant(binary);
    const victim = await load(first);
    truncateSync(first.memoryPath, arenaFileOffset + mib);
    await expectCode(victim.probe.checksum(), 'FIRECRACKER_EXITED');
    await expectCode(victim.guest.closed, 'LAYER_DAMAGED', /cut off/);
  });

  test('is never served from a layer that is still draining', async () => {
    const parent = await dirtyParent(binary);
    const hold = await heldDrains();
    const path = newPath();
    const instant = await fork(parent, { path });
    const child = await load(instant);
    while (statSync(path).size < mib) await hold.step();
    flipByte(path, mib / 2);
    await expectCode(child.probe.checksum(), 'FIRECRACKER_EXITED');
    await expectCode(child.guest.closed, 'LAYER_DAMAGED');
    await expectGuest(parent);
  });
});
