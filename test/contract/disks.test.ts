import { copyFileSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { checksumOf, encodeScript, fillPattern, touchPattern } from 'vmfork/testing';
import { benches, titleOf } from './by-hand.js';
import {
  balloon,
  boot,
  configure,
  drive,
  eventually,
  failedLoad,
  instanceStart,
  loadBody,
  mib,
  newDisk,
  newFiles,
  page,
  pagesOfDiff,
  paused,
  restore,
  resumed,
  snapshot,
  start,
} from './steps.js';

const range = { offset: 2 * page, length: 3 * page };

function diskFilledWith(seed) {
  const bytes = Buffer.alloc(mib);
  fillPattern(bytes.subarray(range.offset, range.offset + range.length), range.offset, seed);
  return checksumOf(bytes, 0);
}

const checksumOfFile = (path) => checksumOf(readFileSync(path), 0);

async function writeMore({ probe }) {
  const { writes } = await probe.verifyWriter();
  await eventually(async () => expect((await probe.verifyWriter()).writes).toBeGreaterThan(writes + 40));
}

for (const bench of benches) {
  const { binary } = bench;

  describe.skipIf(bench.skip)(`the disks of ${titleOf(bench)}`, () => {
    test('count from the root drive, and hold what the probe writes', async () => {
      const [data, root] = [newDisk(), newDisk()];
      const devices = {
        ...balloon,
        ...drive('data', data),
        ...drive('root', root, { is_root_device: true }),
      };
      const { probe } = await boot(binary, { devices });
      await probe.writeDisk({ ...range, seed: 1 });
      await probe.writeDisk({ ...range, seed: 2, disk: 1 });
      expect([checksumOfFile(root), checksumOfFile(data)]).toEqual([diskFilledWith(1), diskFilledWith(2)]);
      expect(await probe.checksumDisk({ disk: 1 })).toBe(diskFilledWith(2));
    });

    test('carry a script, whose replay touches pages and blocks in its order', async () => {
      const script = encodeScript([
        ['write', 600, 3],
        ['read', 602, 2],
        ['read', 5, 0],
        ['disk-write', 512, 300],
        ['disk-read', 256, 1],
      ]);
      const [disk, bytes] = [newDisk(), Buffer.alloc(4 * mib)];
      script.copy(bytes, mib);
      writeFileSync(disk, bytes);
      const { probe } = await boot(binary, { devices: drive('data', disk) });
      await probe.fill({ mib: 4, seed: 1 });
      await probe.readDisk({ offsetMiB: 1, length: page });
      const model = Buffer.alloc(4 * mib);
      fillPattern(model, 0, 1);
      const tile = Buffer.from(model.subarray(0, mib));
      const wordsOf = (...pages) => pages.reduce((sum, each) => sum + model.readUInt32LE(each * page), 0);
      const written = wordsOf(600, 601, 602);
      touchPattern(model, 0, { offset: 600 * page, length: 3 * page, write: true });
      for (const at of [0, mib]) bytes.copy(model, at, mib, mib + page);
      tile.copy(bytes, 512 * page);
      tile.copy(bytes, 768 * page, 0, 44 * page);

      const { sum } = await probe.replay({ offsetMiB: 1, length: script.length });
      expect(sum).toBe((written + wordsOf(602, 603)) % 2 ** 32);
      expect(await probe.checksum({ mib: 4 })).toBe(checksumOf(model, 0));
      expect(checksumOfFile(disk)).toBe(checksumOf(bytes, 0));
    });

    test.each([
      ['write', /within the arena/],
      ['disk-write', /more of the disk/],
    ])('refuse a script whose %s lies outside', async (kind, message) => {
      const disk = newDisk();
      writeFileSync(disk, Buffer.concat([encodeScript([[kind, 2 ** 32 - 1, 2]])], mib));
      const { probe } = await boot(binary, { devices: drive('data', disk) });
      await probe.readDisk({ length: page });
      await expect(probe.replay({ length: 8 })).rejects.toThrow(message);
      await probe.ping();
    });

    test('dirty the pages that they read into', async () => {
      const vm = await boot(binary, { track: true, devices: drive('a', newDisk()) });
      await vm.probe.writeDisk({ ...range, seed: 1 });
      await vm.probe.readDisk(range);
      expect(await pagesOfDiff(vm)).toEqual([2, 3, 4]);
      expect(await vm.probe.checksum({ mib: 1 })).toBe(diskFilledWith(1));
    });

    test('give the same bytes in a random order, and take tiles of a MiB', async () => {
      const path = newDisk(4 * mib);
      const { probe } = await boot(binary, { devices: drive('a', path) });
      await probe.writeDisk({ mib: 1, seed: 1, order: 'random' });
      await probe.readDisk({ mib: 1, order: 'random' });
      await probe.tileDisk({ offsetMiB: 1, length: 2 * mib + page });
      const tile = Buffer.alloc(mib);
      fillPattern(tile, 0, 1);
      const expected = Buffer.concat([tile, tile, tile, Buffer.alloc(mib)]);
      expect(readFileSync(path).equals(expected)).toBe(true);
      expect(await probe.checksumDisk({ order: 'random' })).toBe(checksumOf(expected, 0));
    });

    test('refuse what is absent, out of range or read-only', async () => {
      const devices = {
        ...drive('a', newDisk(8 * page), { is_read_only: true }),
        ...drive('b', newDisk(2 * mib)),
      };
      const { probe } = await boot(binary, { memoryMiB: 3, devices });
      await expect(probe.checksumDisk({ disk: 2 })).rejects.toMatchObject({ code: 'UNSUPPORTED' });
      await expect(probe.checksumDisk({ mib: 1 })).rejects.toThrow(/its 32768 bytes/);
      await expect(probe.startWriter({ disk: 0 })).rejects.toThrow(/its 32768 bytes/);
      await expect(probe.readDisk({ disk: 1 })).rejects.toThrow(/within the arena/);
      await expect(probe.writeDisk({ seed: 1 })).rejects.toMatchObject({ code: 'SYSTEM_ERROR' });
      expect(await probe.checksumDisk()).toBe(checksumOf(Buffer.alloc(8 * page), 0));
    });

    test("are reopened by their literal path, so a relative one is each copy's own", async () => {
      const parent = await start(binary);
      copyFileSync(newDisk(), join(parent.dir, 'disk'));
      await configure(parent, { devices: drive('a', 'disk') });
      await parent.must('PUT', '/actions', instanceStart);
      await parent.probe.writeDisk({ ...range, seed: 1 });
      const files = await snapshot(parent, 'Full');
      expect(await failedLoad(await start(binary), loadBody(files))).toMatch(/\(os error 2\) disk/);

      const child = await start(binary);
      copyFileSync(join(parent.dir, 'disk'), join(child.dir, 'disk'));
      await child.must('PUT', '/snapshot/load', loadBody(files));
      await child.probe.writeDisk({ ...range, seed: 2 });
      expect(await child.probe.checksumDisk()).toBe(diskFilledWith(2));
      expect(await parent.probe.checksumDisk()).toBe(diskFilledWith(1));
    });

    test('can be swapped, and later snapshots record the new path', async () => {
      const [first, second] = [newDisk(), newDisk()];
      const vm = await boot(binary, { devices: drive('a', first) });
      await vm.probe.writeDisk({ ...range, seed: 1 });
      expect(await vm.refusal('PATCH', '/drives/b', { drive_id: 'b', path_on_host: second })).toContain(
        'not found',
      );
      expect(await vm.refusal('PATCH', '/drives/a', { drive_id: 'a', path_on_host: 'no' })).toContain(
        'os error 2',
      );
      await vm.must('PATCH', '/drives/a', { drive_id: 'a', path_on_host: second });
      rmSync(first);
      const copy = await restore(binary, await snapshot(vm, 'Full'));
      await copy.probe.writeDisk({ ...range, seed: 2 });
      expect(checksumOfFile(second)).toBe(diskFilledWith(2));
    });

    test("agree with the writer's memory only if they were copied inside the pause", async () => {
      const [disk, inTime, late] = [newDisk(), newDisk(), newDisk()];
      const parent = await boot(binary, { devices: drive('a', disk) });
      await parent.probe.startWriter({ mib: 1, disk: 0 });
      await writeMore(parent);
      const files = newFiles();
      await parent.must('PATCH', '/vm', paused);
      await parent.must('PUT', '/snapshot/create', files);
      copyFileSync(disk, inTime);
      await parent.must('PATCH', '/vm', resumed);
      await writeMore(parent);
      await parent.probe.stopWriter();
      copyFileSync(disk, late);

      const isConsistentOn = async (path_on_host) => {
        const child = await restore(binary, files, { resume_vm: false });
        await child.must('PATCH', '/drives/a', { drive_id: 'a', path_on_host });
        await child.must('PATCH', '/vm', resumed);
        await writeMore(child);
        await child.probe.stopWriter();
        return (await child.probe.verifyWriter()).consistent;
      };
      expect(await isConsistentOn(inTime)).toBe(true);
      expect(await isConsistentOn(late)).toBe(false);
      expect(await parent.probe.verifyWriter()).toMatchObject({ consistent: true });
    });
  });
}
