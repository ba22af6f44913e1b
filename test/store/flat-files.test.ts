import {
  existsSync,
  readdirSync,
  readFileSync,
  statSync,
  truncateSync,
  utimesSync,
  writeFileSync,
} from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { reopen, reportedErrors, tempDir, testStore } from './setup.js';
import { bytesOf, capture, fill, keep, page, sha256 } from './states.js';

const cached = (store) => readdirSync(join(store.dir, 'flat')).map((name) => join(store.dir, 'flat', name));
const inode = ({ path }) => statSync(path).ino;

test('a flat file is made once, and goes with a snapshot that was never kept', async () => {
  const store = await testStore();
  const snapshot = await capture(store, await capture(store, 16, fill(0, 8, 0xaa)), [[2, 0]]);
  const files = await Promise.all([1, 2, 3].map(() => store.flatFile(snapshot.state)));
  const file = await store.flatFile(snapshot.state);
  expect(new Set([...files, file].map(inode)).size).toBe(1);
  await Promise.all(files.map((file) => file.close()));
  await snapshot.close();
  expect(sha256(readFileSync(file.path))).toBe(sha256(bytesOf(16, fill(0, 8, 0xaa), [[2, 0]])));
  await file.close();
  expect([cached(store), readdirSync(store.scratchDir)]).toEqual([[], []]);
});

test('that of a kept snapshot serves the next process, until the snapshot is deleted', async () => {
  let store = await testStore();
  const snapshot = await capture(store, 16, fill(0, 8, 1));
  const first = inode(await store.flatFile(snapshot.state));
  await snapshot.keep({ name: 'a' });
  store = await reopen(store);
  expect(cached(store)).toHaveLength(1);
  const file = await store.flatFile((await store.snapshots.get('a')).state);
  expect(inode(file)).toBe(first);
  await store.snapshots.delete('a');
  expect(cached(store)).toEqual([]);
  expect(existsSync(file.path)).toBe(true);
});

test('the budget evicts cached files, but never one that is in use', async () => {
  const store = await testStore(tempDir(), { cacheBytes: 20 * page });
  const files = [];
  for (const byte of [1, 2, 3, 4])
    files.push(await store.flatFile((await keep(store, `s${byte}`, 16, fill(0, 8, byte))).state));
  expect(cached(store)).toHaveLength(2);
  expect(cached(store).map((path) => inode({ path }))).toContain(inode(files[3]));
  expect(files.map(({ path }) => readFileSync(path)[0])).toEqual([1, 2, 3, 4]);
  await Promise.all(files.map((file) => file.close()));

  const tooLarge = await capture(store, 32, fill(0, 32, 5));
  const both = await Promise.all([store.flatFile(tooLarge.state), store.flatFile(tooLarge.state)]);
  expect(readFileSync(both[1].path)[0]).toBe(5);
  await Promise.all(both.map((file) => file.close()));
  expect(readdirSync(store.scratchDir)).toEqual([]);
});

test('a truncated one is made again, and gc removes those of an earlier boot', async () => {
  const store = await testStore();
  const { state } = await keep(store, 'a', 16, fill(0, 16, 1));
  await (await store.flatFile(state)).close();
  truncateSync(cached(store)[0], page);
  expect(statSync((await store.flatFile(state)).path).size).toBe(16 * page);

  const stale = join(store.dir, 'flat', 'f'.repeat(32));
  writeFileSync(stale, 'old');
  expect((await store.gc()).removed).toMatchObject([{ path: stale }]);
  expect(cached(store)).toHaveLength(1);
});

test('one caller that aborts does not disturb another', async () => {
  const store = await testStore();
  const { state } = await capture(store, 16, fill(0, 16, 1));
  const controller = new AbortController();
  const [aborted, patient] = [store.flatFile(state, { signal: controller.signal }), store.flatFile(state)];
  controller.abort();
  await expect(aborted).rejects.toMatchObject({ code: 'ABORTED' });
  expect(readFileSync((await patient).path)[0]).toBe(1);
});

const right = sha256(bytesOf(16, fill(0, 8, 1)));

function flip(path, offset) {
  const bytes = readFileSync(path);
  bytes[offset] ^= 1;
  writeFileSync(path, bytes, { flag: 'r+' });
}

/** As a failing disk would, which leaves the times alone. */
function rot(path, offset) {
  const { atime, mtime } = statSync(path);
  flip(path, offset);
  utimesSync(path, atime, mtime);
}

test.each([
  ['a kept snapshot', (store) => keep(store, 'a', 16, fill(0, 8, 1))],
  ['one that is only open', (store) => capture(store, 16, fill(0, 8, 1))],
])('a flat file of %s that was written to is reported, and made again', async (_, take) => {
  const [store, reported] = [await testStore(), reportedErrors()];
  const { state } = await take(store);
  // One in the data, and one in a hole.
  for (const offset of [3 * page, 12 * page]) {
    await using first = await store.flatFile(state);
    flip(first.path, offset);
    await using second = await store.flatFile(state);
    expect(sha256(readFileSync(second.path))).toBe(right);
  }
  expect(reported).toMatchObject([
    { error: { code: 'LAYER_DAMAGED' } },
    { error: { code: 'LAYER_DAMAGED' } },
  ]);
});

test('the next process finds damage that left no trace', async () => {
  let store = await testStore();
  await store.flatFile((await keep(store, 'a', 16, fill(0, 8, 1))).state);
  store = await reopen(store);
  rot(cached(store)[0], 5);
  const file = await store.flatFile((await store.snapshots.get('a')).state);
  expect(sha256(readFileSync(file.path))).toBe(right);
});

test('verify leaves a sound flat file, and names and removes a damaged one', async () => {
  const store = await testStore();
  const { state } = await keep(store, 'a', 16, fill(0, 8, 1));
  await store.flatFile(state);
  expect(await store.snapshots.verify('a')).toEqual({ ok: true, damage: [] });
  const [path] = cached(store);
  rot(path, 3 * page + 1);
  expect(await store.snapshots.verify('a')).toMatchObject({
    ok: false,
    damage: [{ part: 'flat', path, ranges: [{ offset: 3 * page, length: page }] }],
  });
  expect(sha256(readFileSync((await store.flatFile(state)).path))).toBe(right);
  expect((await store.snapshots.verify('a')).ok).toBe(true);
});
