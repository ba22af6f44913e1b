import {
  closeSync,
  copyFileSync,
  openSync,
  readdirSync,
  readFileSync,
  rmSync,
  statSync,
  truncateSync,
  writeFileSync,
  writeSync,
} from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { reopen, runSql, tempDir, testStore } from './setup.js';
import { fill, keep, keptFiles, memoryOf, newDisk, page, vmstateOf } from './states.js';

describe('damage', () => {
  async function keptAndClosed() {
    const store = await testStore();
    await keep(store, 'other', 16, fill(0, 4, 8));
    const [other] = keptFiles(store.dir);
    await keep(store, 'a', 16, fill(4, 8, 1), { files: { root: newDisk(store, 2, fill(0, 2, 3)) } });
    const [disk, layer] = keptFiles(store.dir)
      .filter((name) => name !== other)
      .map((name) => join(store.dir, name));
    expect(await store.snapshots.verify('a')).toEqual({ ok: true, damage: [] });
    return { store: await reopen(store), disk, layer, other: join(store.dir, other) };
  }

  test('a flipped bit is named, and its page is never served', async () => {
    const { store, layer } = await keptAndClosed();
    const descriptor = openSync(layer, 'r+');
    writeSync(descriptor, Buffer.of(0), 0, 1, 2 * page + 5);
    closeSync(descriptor);
    expect(await store.snapshots.verify('a')).toMatchObject({
      ok: false,
      damage: [{ part: 'layer', path: layer, ranges: [{ offset: 6 * page, length: page }] }],
    });
    const out = tempDir();
    for (const use of [
      () => memoryOf(store, 'a'),
      () => store.snapshots.export('a', join(out, 'a')),
      () => store.snapshots.export('a', join(out, 'a.tgz')),
    ]) {
      await expect(use()).rejects.toMatchObject({ code: 'LAYER_DAMAGED' });
    }
    expect(readdirSync(out)).toEqual([]);
  });

  test.each([
    ['a truncated layer', 'layer', ({ layer }) => truncateSync(layer, statSync(layer).size - 1)],
    ['a layer cut at a page', 'layer', ({ layer }) => truncateSync(layer, 4 * page)],
    ['a missing layer', 'layer', ({ layer }) => rmSync(layer)],
    ['a foreign file for a layer', 'layer', ({ layer }) => writeFileSync(layer, 'hello')],
    ['another layer in its place', 'layer', ({ layer, other }) => copyFileSync(other, layer)],
    ['a truncated disk', 'disk', ({ disk }) => truncateSync(disk, page)],
    ['a missing disk', 'disk', ({ disk }) => rmSync(disk)],
  ])('%s is refused and named', async (_, part, harm) => {
    const files = await keptAndClosed();
    const { store } = files;
    harm(files);
    await expect(store.load('a')).rejects.toMatchObject({ code: 'LAYER_DAMAGED' });
    expect(readdirSync(store.scratchDir)).toEqual([]);
    expect(await store.snapshots.verify('a')).toMatchObject({
      ok: false,
      damage: [{ part, path: files[part] }],
    });
    expect((await store.snapshots.verify('other')).ok).toBe(true);
    await store.snapshots.delete('a');
    expect(keptFiles(store.dir)).toHaveLength(1);
  });

  test.each([
    ['layers', '[[1]]'],
    ['layers', '{'],
    ['disks', '[[1, "../root"]]'],
    ['stacks', '[{ "name": "../data", "bytes": 1, "layers": [] }]'],
    ['linked', '[{ "name": "data" }]'],
    ['origin', 'null'],
    ['memory_bytes', '5'],
  ])('a manifest with %s = %s is refused, and the column is named', async (column, value) => {
    const { store } = await keptAndClosed();
    await runSql(store.dir, `UPDATE states SET ${column} = '${value}' WHERE disks != '[]'`);
    await expect(store.load('a')).rejects.toMatchObject({
      code: 'STORE_DAMAGED',
      message: expect.stringContaining(`(${column}`),
    });
    expect((await store.snapshots.verify('other')).ok).toBe(true);
  });

  test('a damaged vmstate is refused and named', async () => {
    let { store } = await keptAndClosed();
    const { id } = await store.snapshots.get('a');
    await store.close();
    const path = join(store.dir, 'records', 'store.db');
    const bytes = readFileSync(path);
    bytes[bytes.indexOf(vmstateOf(id))] ^= 1;
    writeFileSync(path, bytes);
    store = await testStore(store.dir);
    await expect(store.load('a')).rejects.toMatchObject({ code: 'LAYER_DAMAGED' });
    expect((await store.snapshots.verify('a')).damage).toMatchObject([{ part: 'vmstate' }]);
  });
});
