import { appendFileSync, existsSync, readdirSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { MemoryImage } from 'vmfork/memory';
import { checkCompatible, checkMetadata, checkName, currentOrigin, SavedState } from '#lib/store/index.js';
import { reopen, tempDir, testStore } from './setup.js';
import {
  bytesOf,
  capture,
  contentOf,
  fill,
  keep,
  keptBytes,
  keptFiles,
  memoryOf,
  newDisk,
  origin,
  page,
  sha256,
  vmstateOf,
  writeSparse,
} from './states.js';

describe('keeping', () => {
  test('a snapshot outlives its ancestors, a gc and the process', async () => {
    let store = await testStore();
    const a = await keep(store, 'a', 64, fill(0, 32, 1), {
      files: { root: newDisk(store, 8, fill(1, 2, 9)) },
    });
    const b = await capture(store, a, fill(8, 8, 2));
    const c = await capture(store, b, fill(12, 8, 3));
    store.record({ id: c.id, kind: 'snapshot', parent: 'run-1' });
    await c.keep({ name: 'c', metadata: { reward: 1 } });
    await Promise.all([a, b, c].map((each) => each.close()));
    await store.snapshots.delete('a');
    await store.gc();

    store = await reopen(store);
    expect(await contentOf(store, 'c')).toEqual({
      memory: sha256(bytesOf(64, fill(0, 32, 1), fill(8, 8, 2), fill(12, 8, 3))),
      disks: { root: sha256(bytesOf(8, fill(1, 2, 9))) },
    });
    const state = await store.load(c.id);
    expect({ ...state, vmstate: Buffer.from(state.vmstate) }).toMatchObject({
      id: c.id,
      origin,
      machine: { vcpus: 1 },
      vmstate: vmstateOf(c.id),
    });
    await state.close();
    expect(await store.snapshots.list()).toMatchObject([
      { id: c.id, name: 'c', parent: 'run-1', metadata: { reward: 1 }, memoryBytes: 64 * page, layers: 3 },
    ]);
  });

  test('scattered pages cost little more than their size, and rewritten ones nothing', async () => {
    const store = await testStore();
    const root = newDisk(store, 64, fill(0, 64, 5));
    const base = await keep(store, 'base', 2048, fill(0, 2048, 1), { files: { root } });
    const before = keptBytes(store.dir);
    const child = await capture(store, base, [...fill(0, 1024, 2, 2), ...fill(1, 1024, 1, 2)]);
    const unkept = await child.info();
    await child.keep({ name: 'child' });
    expect(keptBytes(store.dir) - before).toBeLessThan(1.02 * 1024 * page);

    const info = await child.info();
    expect(info.ownBytes).toBeGreaterThan(1024 * page);
    expect(info.ownBytes).toBeLessThan(1.02 * 1024 * page);
    expect(info.sharedBytes).toBeGreaterThan((2048 + 64) * page);
    expect(unkept).toMatchObject({
      name: null,
      keptAt: null,
      ownBytes: info.ownBytes,
      sharedBytes: info.sharedBytes,
    });
    expect(readdirSync(join(store.dir, 'disks'))).toHaveLength(1);
  });

  test('memory that is all zeros, or still in a file of Firecracker, can be kept', async () => {
    let store = await testStore();
    await keep(store, 'zeros', 4, []);
    const path = writeSparse(join(tempDir(), 'memory'), 4, fill(1, 1, 7));
    const fields = { id: 'raw', vmstate: vmstateOf('raw'), machine: null, origin, files: {}, linked: {} };
    await store.snapshotOf(new SavedState({ ...fields, memory: await MemoryImage.open([path]) })).keep();
    rmSync(path);
    store = await reopen(store);
    expect(await memoryOf(store, 'zeros')).toBe(sha256(bytesOf(4)));
    expect(await memoryOf(store, 'raw')).toBe(sha256(bytesOf(4, fill(1, 1, 7))));
  });

  test('a name that is taken is refused, unless it is replaced', async () => {
    const store = await testStore();
    await keep(store, 'best', 8, fill(0, 8, 1));
    const files = keptFiles(store.dir);
    const next = await capture(store, 8, fill(0, 8, 2));
    await expect(next.keep({ name: 'best' })).rejects.toMatchObject({ code: 'ALREADY_EXISTS' });
    expect(keptFiles(store.dir)).toEqual(files);
    expect(next.name).toBeUndefined();

    await next.keep({ name: 'best', replace: true });
    expect(await memoryOf(store, 'best')).toBe(sha256(bytesOf(8, fill(0, 8, 2))));
    expect(keptFiles(store.dir)).toHaveLength(1);
  });

  test('of concurrent keeps under one name exactly one wins', async () => {
    const store = await testStore();
    const rivals = await Promise.all([1, 2, 3, 4].map((byte) => capture(store, 8, fill(0, 8, byte))));
    const results = await Promise.allSettled(rivals.map((each) => each.keep({ name: 'one' })));
    expect(results.map((each) => each.reason?.code).sort()).toEqual([
      ...Array(3).fill('ALREADY_EXISTS'),
      undefined,
    ]);
    expect(keptFiles(store.dir)).toHaveLength(1);
  });

  test('a snapshot can have several names, and goes with the last', async () => {
    const store = await testStore();
    const snapshot = await keep(store, 'first', 8, fill(0, 8, 1));
    await snapshot.keep({ name: 'second' });
    await snapshot.keep({ name: 'third' });
    await snapshot.keep();
    expect((await store.snapshots.list()).map(({ name }) => name)).toEqual(['first', 'second', 'third']);
    expect(await store.snapshots.delete('first')).toEqual({ freedBytes: 0 });
    expect((await store.snapshots.delete(snapshot)).freedBytes).toBeGreaterThan(8 * page);
    expect(await store.snapshots.list()).toEqual([]);
    expect(keptFiles(store.dir)).toEqual([]);
    await expect(store.snapshots.delete('second')).rejects.toMatchObject({ code: 'NOT_FOUND' });
  });

  test('an open handle survives deletion, and can be kept again', async () => {
    let store = await testStore();
    await keep(store, 'a', 8, fill(0, 8, 1), { files: { root: newDisk(store, 2, fill(0, 1, 3)) } });
    const expected = await contentOf(store, 'a');
    store = await reopen(store);
    const handle = await store.snapshots.get('a');
    await store.snapshots.delete('a');
    expect(keptFiles(store.dir)).toEqual([]);
    await expect(store.load('a')).rejects.toMatchObject({ code: 'NOT_FOUND' });
    expect(await contentOf(store, handle.id)).toEqual(expected);
    await handle.keep({ name: 'again' });
    expect(await contentOf(await reopen(store), 'again')).toEqual(expected);
  });

  test('closing finishes pending keeps, and then refuses everything', async () => {
    const store = await testStore();
    const snapshot = await capture(store, 8, fill(0, 8, 1));
    const keeping = snapshot.keep({ name: 'late' });
    await Promise.all([snapshot.close(), store.close(), keeping]);
    for (const call of [
      store.snapshots.list(),
      store.lineage.roots(),
      store.gc(),
      snapshot.keep(),
      store.load('late'),
    ]) {
      await expect(call).rejects.toMatchObject({ code: 'CLOSED' });
    }
    store.record({ id: 'ignored', kind: 'run', parent: null });
    expect(existsSync(store.scratchDir)).toBe(false);
    expect(await memoryOf(await testStore(store.dir), 'late')).toBe(sha256(bytesOf(8, fill(0, 8, 1))));
  });

  test('an aborted keep leaves nothing', async () => {
    const store = await testStore();
    const snapshot = await capture(store, 8, fill(0, 8, 1));
    const controller = new AbortController();
    const keeping = snapshot.keep({ name: 'a', signal: controller.signal });
    controller.abort();
    await expect(keeping).rejects.toMatchObject({ code: 'ABORTED' });
    expect([await store.snapshots.list(), keptFiles(store.dir), readdirSync(store.scratchDir)]).toEqual([
      [],
      [],
      [],
    ]);
  });

  test('loads share one state, and a closed snapshot that was never kept is gone', async () => {
    let store = await testStore();
    const unkept = await capture(store, 8, []);
    await unkept.close();
    await expect(store.load(unkept.id)).rejects.toMatchObject({ code: 'NOT_FOUND' });
    await expect(store.load(unkept)).rejects.toMatchObject({ code: 'CLOSED' });
    await keep(store, 'a', 8, fill(0, 1, 1));
    store = await reopen(store);
    const states = await Promise.all([store.load('a'), store.load('a')]);
    await Promise.all(states.map((state) => state.close()));
    states.push(await store.load('a'));
    expect(new Set(states.map(({ memory }) => memory)).size).toBe(1);
    await states[0].close();
  });

  test('diff gives the changed ranges', async () => {
    const store = await testStore();
    const a = await keep(store, 'a', 64, fill(0, 32, 1));
    const b = await capture(store, a, [...fill(2, 3, 2), [10, 1], [20, 0], [40, 0]]);
    expect(await store.snapshots.diff('a', b)).toEqual({
      disks: {},
      ranges: [
        { offset: 2 * page, length: 3 * page },
        { offset: 20 * page, length: page },
      ],
      bytes: 4 * page,
    });
    await expect(store.snapshots.diff(a, await capture(store, 8, []))).rejects.toMatchObject({
      code: 'INCOMPATIBLE',
    });
  });

  test('a read-only drive that has changed is refused', async () => {
    let store = await testStore();
    const path = join(tempDir(), 'data.img');
    writeFileSync(path, 'data');
    await keep(store, 'a', 8, [], { linked: { data: path } });
    store = await reopen(store);
    const state = await store.load('a');
    expect(state.linked).toMatchObject({ data: { path } });
    await state.close();
    appendFileSync(path, 'more');
    await expect(store.load('a')).rejects.toMatchObject({ code: 'DRIVE_CHANGED', path });
    expect((await store.snapshots.verify('a')).damage).toMatchObject([{ part: 'drive', path }]);
  });
});

describe('names and metadata', () => {
  test('are only text', async () => {
    const store = await testStore();
    const names = [
      "'; DROP TABLE states; --",
      '../../escape',
      '/',
      '%',
      '__proto__',
      '$(id)',
      'a\nb',
      '雪🙂',
      '007',
      'x'.repeat(255),
    ];
    for (const name of names) {
      await (await capture(store, 1, [])).keep({ name, metadata: { [name]: `${name}\0` } });
      expect(await store.lineage.find({ metadata: { [name]: `${name}\0` } })).toMatchObject([{ name }]);
    }
    expect((await store.snapshots.list()).map(({ name }) => name)).toEqual(names);
    for (const name of names) await store.snapshots.delete(name);
  });

  test('have limits', () => {
    for (const name of ['', 'a\0b', '\ud800', 'x'.repeat(256)])
      expect(() => checkName(name)).toThrow(RangeError);
    expect(() => checkName(7)).toThrow(TypeError);
    const cycle = { self: {} };
    cycle.self = cycle;
    for (const value of [cycle, { a: 'x'.repeat(65_536) }])
      expect(() => checkMetadata(value)).toThrow(RangeError);
    for (const value of [[], null, { a: Number.NaN }, { a: [1n] }, { a: new Date() }, { a: [undefined] }]) {
      expect(() => checkMetadata(value)).toThrow(TypeError);
    }
    expect(checkMetadata({ a: undefined, b: [{ c: null }] })).toStrictEqual({ b: [{ c: null }] });
  });
});

describe('compatibility', () => {
  test('names each difference, and lets the kernel differ within a series', async () => {
    checkCompatible(origin, { ...origin, kernel: '6.1.99-2' });
    expect(() => checkCompatible(origin, { ...origin, kernel: '6.12.0', firecracker: '1.17.0' })).toThrow(
      expect.objectContaining({
        code: 'INCOMPATIBLE',
        message: expect.stringMatching(/1\.16\.1.*1\.17\.0.*6\.1\.0-1.*6\.12\.0/),
      }),
    );
    const here = await currentOrigin('1.16.1');
    expect(here.cpu).toMatch(/^\w+ family \d+ model \d+$/);
    expect(() => checkCompatible(origin, here)).toThrow(/the CPU was TestVendor/);
  });
});
