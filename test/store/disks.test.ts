import { closeSync, openSync, readFileSync, writeSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { reopen, tempDir, testStore } from './setup.js';
import { bytesOf, contentOf, fill, keep, keptBytes, keptFiles, newDisk, page, sha256 } from './states.js';

const pages = 600;
const diskOf = async (store, name) => (await contentOf(store, name)).disks.data;

function flipBit(path, offset) {
  const descriptor = openSync(path, 'r+');
  writeSync(descriptor, Buffer.of(readFileSync(path)[offset] ^ 1), 0, 1, offset);
  closeSync(descriptor);
}

test('a snapshot stores only the blocks that changed, and diff names them', async () => {
  const store = await testStore();
  const files = { root: newDisk(store, 2, fill(0, 2, 3)) };
  const base = await keep(store, 'base', pages, [], { diskWrites: fill(0, pages, 1), files });
  const child = await keep(store, 'child', base, [[3, 3]], {
    diskWrites: [...fill(10, 2, 2), [20, 1], [30, 0]],
  });
  const { ownBytes, sharedBytes } = await child.info();
  expect([ownBytes < 5 * page, sharedBytes > pages * page]).toEqual([true, true]);
  const at = (first, count) => ({ offset: first * page, length: count * page });
  expect(await store.snapshots.diff('base', 'child')).toEqual({
    ranges: [at(3, 1)],
    bytes: page,
    disks: { data: { ranges: [at(10, 2), at(30, 1)], bytes: 3 * page }, root: { ranges: [], bytes: 0 } },
  });

  await keep(store, 'other', pages, [], { files: { root: newDisk(store, 2, [[0, 3]]) } });
  expect((await store.snapshots.diff('other', 'child')).disks).toEqual({
    data: { ranges: [at(0, pages)], bytes: pages * page },
    root: { ranges: [at(1, 1)], bytes: page },
  });
});

test('deleting a parent frees the blocks that its descendants have overwritten', async () => {
  let store = await testStore();
  const writes = [fill(0, pages, 1), fill(0, pages - 4, 2), fill(7, 1, 0)];
  let snapshot = pages;
  for (const [index, diskWrites] of writes.entries())
    snapshot = await keep(store, `s${index}`, snapshot, [], { diskWrites });
  await store.snapshots.delete('s0');
  await store.gc();
  store = await reopen(store);
  expect(keptBytes(store.dir)).toBeLessThan(1.05 * pages * page);
  expect(await diskOf(store, 's1')).toBe(sha256(bytesOf(pages, ...writes.slice(0, 2))));
  expect(await diskOf(store, 's2')).toBe(sha256(bytesOf(pages, ...writes)));
  for (const name of ['s1', 's2']) await store.snapshots.delete(name);
  expect(keptFiles(store.dir)).toEqual([]);
});

test('a disk leaves in both kinds of export, and comes back from an archive in layers', async () => {
  const [store, other, out] = [await testStore(), await testStore(), tempDir()];
  const diskWrites = [
    [0, 1],
    [pages - 1, 2],
  ];
  await keep(store, 'a', pages, [], { diskWrites });
  const { drives } = await store.snapshots.export('a', join(out, 'plain'));
  expect(sha256(readFileSync(drives.data))).toBe(sha256(bytesOf(pages, diskWrites)));
  await store.snapshots.export('a', join(out, 'a.tgz'));
  await other.snapshots.import({ archive: join(out, 'a.tgz') });
  expect(await contentOf(other, 'a')).toEqual(await contentOf(store, 'a'));
  expect(keptFiles(other.dir)).toEqual([expect.stringMatching(/^layers/)]);
});

test("a flipped bit in a disk's layer is named, and never exported", async () => {
  let store = await testStore();
  await keep(store, 'a', pages, [], { diskWrites: fill(4, 8, 1) });
  store = await reopen(store);
  const path = join(store.dir, keptFiles(store.dir)[0]);
  flipBit(path, 2 * page + 5);
  expect((await store.snapshots.verify('a')).damage).toMatchObject([
    {
      part: 'disk',
      path,
      ranges: [{ offset: 6 * page, length: page }],
      message: expect.stringContaining('data'),
    },
  ]);
  for (const name of ['plain', 'a.tgz'])
    await expect(store.snapshots.export('a', join(tempDir(), name))).rejects.toMatchObject({
      code: 'LAYER_DAMAGED',
    });
});

test.each([
  ['data', 5],
  ['a hole', page + 5],
])(
  'a flipped bit in %s of a plain drive is refused, also once the snapshot has been used',
  async (_, offset) => {
    let store = await testStore();
    await keep(store, 'a', 1, [], { files: { root: newDisk(store, 3, [[0, 3]]) } });
    store = await reopen(store);
    await contentOf(store, 'a');
    const path = join(store.dir, keptFiles(store.dir)[0]);
    flipBit(path, offset);
    await expect(store.load('a')).rejects.toMatchObject({ code: 'LAYER_DAMAGED' });
    await expect(store.snapshots.export('a', join(tempDir(), 'a'))).rejects.toMatchObject({
      code: 'LAYER_DAMAGED',
    });
    expect((await store.snapshots.verify('a')).damage).toMatchObject([{ part: 'disk', path }]);
    flipBit(path, offset);
    expect((await contentOf(store, 'a')).disks.root).toBe(sha256(bytesOf(3, [[0, 3]])));
  },
);
