import { execFileSync } from 'node:child_process';
import { appendFileSync, existsSync, readdirSync, readFileSync, rmSync, statSync } from 'node:fs';
import { truncate, writeFile } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { MemoryImage } from 'vmfork/memory';
import { arenaFileOffset } from 'vmfork/testing';
import { boot, snapshot } from '../contract/steps.js';
import { expectGuest, fill, load, onEachBench } from './family.js';
import {
  closing,
  descriptors,
  eventually,
  expectBytes,
  expectCode,
  expectImage,
  flipByte,
  heldDrains,
  layerOf,
  limitFileSize,
  memoryFile,
  mib,
  modelOf,
  newPath,
  open,
  page,
  pattern,
  scratchDir,
  type Write,
} from './setup.js';

// Not a whole number of blocks, nor of the pieces in which an image is read.
const pages = 701;
const base: Write[] = [[0, 600, 1]];
const first: Write[] = [
  [10, 30, 2],
  [100, 3, 0],
  [700, 1, 3],
];
const second: Write[] = [
  [15, 2, 0],
  [101, 1, 4],
  [590, 20, 5],
];
const model = modelOf(pages, ...base, ...first, ...second);
const files = () => [base, first, second].map((writes) => memoryFile(pages, ...writes));
const layersOf = async (image) => (await image.layers()).map(closing);

describe('an image of a Full file and Diffs', () => {
  test('takes each page from the newest file that has it: written zeros count, and holes inherit', async () => {
    const image = await open(...files());
    expect(image.size).toBe(pages * page);
    await expectImage(image, model);
    await expectImage(closing(await MemoryImage.open(files()[0])), modelOf(pages, ...base));
  });

  test('reads any range, at any alignment', async () => {
    const image = await open(...files());
    for (const offset of [0, 1, 15 * page - 3, 100 * page + 7, model.length - 1, model.length]) {
      for (const length of [0, 1, page, 17 * page + 5, mib, 2 * mib + 1]) {
        const expected = model.subarray(offset, offset + length);
        expectBytes(await image.read(offset, expected.length), expected);
      }
    }
  });

  test('is right for a Diff of alternating pages, and under 200 Diffs', async () => {
    const alternating = Array.from({ length: 350 }, (_, index): Write => [2 * index, 1, index % 3]);
    const deep = Array.from({ length: 200 }, (_, index): Write => [3 * index, 5, index % 7]);
    const diffs = [memoryFile(pages, ...alternating), ...deep.map((write) => memoryFile(pages, write))];
    await expectImage(await open(files()[0], diffs[0]), modelOf(pages, ...base, ...alternating));
    await expectImage(await open(files()[0], ...diffs), modelOf(pages, ...base, ...alternating, ...deep));
  });

  test('addresses pages beyond 4 GiB, and flattens without filling the holes', async () => {
    const write: Write = [2 ** 21 - 1, 2, 1];
    const path = newPath();
    await (await open(memoryFile(2 ** 22), memoryFile(2 ** 22, write))).flatten(path);
    expect(statSync(path).size).toBe(2 ** 34);
    expect(statSync(path).blocks * 512).toBeLessThan(8 * mib);
    expectBytes(await (await open(path)).read(write[0] * page, 2 * page), pattern(write));
  });

  test('outlives the names of its files, and frees them with its last handle', async () => {
    const paths = files();
    const image = await open(...paths);
    const clone = image.clone();
    for (const path of paths) rmSync(path);
    await Promise.all([image.close(), image.close()]);
    await expectImage(clone, model);
    const held = new RegExp(paths.join('|'));
    expect(descriptors(held)).toHaveLength(3);
    await clone.close();
    await eventually(() => expect(descriptors(held)).toEqual([]));
  });

  test('lists the ranges where it differs from another, by content', async () => {
    const [full] = files();
    const changed = await open(full, memoryFile(pages, [3, 4, 1], [510, 4, 9], [599, 3, 0]));
    expect(await changed.diff(await open(full))).toEqual([
      { offset: 510 * page, length: 4 * page },
      { offset: 599 * page, length: page },
    ]);
    expect(await changed.diff(await open(await layerOf(changed)))).toEqual([]);
  });
});

describe('flatten', () => {
  test('writes every byte to a private file, and never replaces one', async () => {
    const path = newPath();
    await (await open(...files())).flatten(path);
    expect(statSync(path).mode & 0o777).toBe(0o600);
    await expectCode(closing(MemoryImage.zeros(page)).flatten(path), 'ALREADY_EXISTS');
    expectBytes(readFileSync(path), model);
  });

  test('leaves nothing when it is aborted, has no room or meets damage', async () => {
    const paths = files();
    const image = await open(...paths);
    const path = newPath();
    await expectCode(image.flatten(path, { signal: AbortSignal.abort() }), 'ABORTED');
    await expectCode(image.flatten(join(path, 'below')), 'FILE_NOT_FOUND');
    const lift = limitFileSize(mib);
    await expectCode(image.flatten(path), 'DISK_FULL');
    lift();
    await truncate(paths[0], mib);
    await expectCode(image.flatten(path), 'LAYER_DAMAGED');
    expect(readdirSync(dirname(path))).toEqual([]);
  });
});

describe('layers', () => {
  test('of an overlay can be read while they drain, and keep their zeros in a file', async () => {
    const [full, ...diffs] = files();
    const path = newPath();
    const hold = await heldDrains();
    const image = closing((await open(full)).overlay(await open(...diffs), { path }));
    await expectImage(image, model);
    expect(() => image.overlay(image)).toThrow(expect.objectContaining({ code: 'INVALID_STATE' }));
    await hold.step();
    await expectImage(image, model);
    hold.release();
    await image.drained;
    await image.close();
    await expectImage(await open(full, path), model);
  });

  test('take holes as zeros with everyPage', async () => {
    const [full, diff] = files();
    const image = closing((await open(full)).overlay(await open(diff), { everyPage: true }));
    await image.drained;
    await expectImage(image, modelOf(pages, ...first));
  });

  test('keep their zeros when they are compacted, saved and opened again', async () => {
    const [full, ...diffs] = files();
    const image = await open(full, ...diffs);
    const before = await layersOf(image);
    expect(
      before.map(({ id, storedBytes, visibleBytes }) => [id, storedBytes / page, visibleBytes / page]),
    ).toEqual([
      ['', 600, 557],
      ['', 34, 31],
      ['', 23, 23],
    ]);
    await image.compact(before.slice(1), { dir: scratchDir() });
    await expectImage(image, model);

    const [, merged, ...others] = await layersOf(image);
    const path = newPath();
    await merged.saveAs(path, { durable: true });
    expect([merged.fileBytes, others]).toEqual([statSync(path).size, []]);
    expect(merged.id).toMatch(/^[0-9a-f]{32}$/);
    await expectCode(merged.saveAs(path), 'ALREADY_EXISTS');
    const copy = newPath();
    await writeFile(copy, readFileSync(path));
    await expectImage(await open(full, copy), model);
  });

  test("are left as they were by a compaction that fails, or that names none of the image's", async () => {
    const image = await open(...files());
    await expectCode(image.compact(await layersOf(image), { dir: newPath() }), 'FILE_NOT_FOUND');
    await image.compact([], { dir: scratchDir() });
    await image.compact(await layersOf(await open(...files())), { dir: scratchDir() });
    expect(await layersOf(image)).toHaveLength(3);
    await expectImage(image, model);
  });

  test('refuse a damaged page, name it, and still give the others', async () => {
    const path = await layerOf(await open(files()[0]));
    flipByte(path, 20 * page + 99);
    const image = await open(path);
    await expectCode(image.read(20 * page + 5, 1), 'LAYER_DAMAGED', /checksum/);
    expectBytes(await image.read(0, 20 * page), pattern([0, 20, 1]));
    expectBytes(await image.read(21 * page, page), pattern([21, 1, 1]));
    const [layer] = await layersOf(image);
    expect(await layer.findDamage()).toEqual([{ offset: 20 * page, length: page }]);

    // Nor does a copy give the damage a fresh checksum.
    const copy = newPath();
    const overlay = closing(closing(MemoryImage.zeros(image.size)).overlay(image, { path: copy }));
    await expectCode(overlay.drained, 'LAYER_DAMAGED');
    await expectCode(image.compact([layer], { dir: scratchDir() }), 'LAYER_DAMAGED');
    expect(existsSync(copy)).toBe(false);
  });
});

describe('open refuses, by name,', () => {
  const made = (make) => async () => {
    const path = newPath();
    await make(path);
    return path;
  };
  const layer = (spoil) => async () => {
    const path = await layerOf(await open(files()[0]));
    await spoil(path, statSync(path).size);
    return path;
  };

  test.each([
    ['a missing file', 'FILE_NOT_FOUND', made(() => {})],
    ['a directory', 'INVALID_FILE', scratchDir],
    ['a FIFO', 'INVALID_FILE', made((path) => execFileSync('mkfifo', [path]))],
    ['an empty file', 'INVALID_FILE', made((path) => writeFile(path, ''))],
    [
      'a file that ends inside a page',
      'INVALID_FILE',
      made((path) => writeFile(path, Buffer.alloc(page + 2))),
    ],
    ['a file of an odd size', 'INVALID_FILE', made((path) => writeFile(path, 'vmstate'))],
    ['a layer that was cut short', 'INVALID_FILE', layer((path, size) => truncate(path, size - 2))],
    ['a layer that has grown', 'INVALID_FILE', layer((path) => appendFileSync(path, 'xx'))],
    ['a layer with a damaged index', 'LAYER_DAMAGED', layer((path, size) => flipByte(path, size - 100))],
  ])('%s', async (_, code, make) => {
    const path = await make();
    await expectCode(MemoryImage.open(path), code, new RegExp(path));
    await expectCode(MemoryImage.open([files()[0], path]), code, new RegExp(path));
    await eventually(() => expect(descriptors(new RegExp(path))).toEqual([]));
  });

  test.each([pages - 1, pages + 1])('a Diff of %i pages over a base of 701', async (diffPages) => {
    const diff = memoryFile(diffPages, [0, 1, 2]);
    const message = new RegExp(`${diff} .* ${diffPages * page} .* ${pages * page}`);
    await expectCode(MemoryImage.open([files()[0], diff]), 'INVALID_FILE', message);
  });

  test('a file without checksums, with layersOnly', async () => {
    const [full] = files();
    await expectCode(MemoryImage.open(full, { layersOnly: true }), 'INVALID_FILE', new RegExp(full));
    const own = closing(await MemoryImage.open(await layerOf(await open(full)), { layersOnly: true }));
    await expectImage(own, modelOf(pages, ...base));
  });
});

onEachBench("Firecracker's own Full file and Diffs", (binary) => {
  test('make the same image as a later Full file, and a guest runs from it', async () => {
    const vm = { ...(await boot(binary, { track: true })), model: Buffer.alloc(4 * mib) };
    await fill(vm, 0, 2 * mib, 1);
    const full = await snapshot(vm, 'Full');
    await fill(vm, mib, 2 * mib, 2, 2);
    const older = await snapshot(vm, 'Diff');
    await fill(vm, mib - 2 * page, 5 * page, 0);
    const newer = await snapshot(vm, 'Diff');
    const image = await open(...[full, older, newer].map((files) => files.mem_file_path));
    const whole = readFileSync((await snapshot(vm, 'Full')).mem_file_path).subarray(arenaFileOffset);
    expectBytes(await image.read(arenaFileOffset, whole.length), whole);
    await expectGuest(await load({ binary, vmstate: newer.snapshot_path, image, model: vm.model }));
  });
});
