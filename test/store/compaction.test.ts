import { readdirSync } from 'node:fs';
import { expect, test, vi } from 'vitest';
import { reopen, testStore } from './setup.js';
import {
  applyWrites,
  bytesOf,
  capture,
  contentOf,
  fill,
  keep,
  keptBytes,
  keptFiles,
  memoryOf,
  newDisk,
  page,
  seeded,
  sha256,
} from './states.js';

const layersOf = async (store) =>
  Object.fromEntries((await store.snapshots.list()).map(({ name, layers }) => [name, layers]));

/** Keeps s1 to s<length> over `base`. Link n writes page n, and zeros over one of the base's pages. */
async function chain(store, length) {
  const base = await keep(store, 'base', 256, fill(0, 256, 0xaa));
  const links = [{ snapshot: base, bytes: bytesOf(256, fill(0, 256, 0xaa)) }];
  for (let index = 1; index <= length; index++) {
    const writes = [
      [index, index],
      [100 + index, 0],
    ];
    const { snapshot, bytes } = links.at(-1);
    links.push({
      snapshot: await keep(store, `s${index}`, snapshot, writes),
      bytes: applyWrites(bytes, writes),
    });
  }
  return links;
}

test('a chain compacts by itself once its links are deleted, and written zeros stay zeros', async () => {
  let store = await testStore();
  const links = await chain(store, 40);
  expect((await store.gc()).compacted).toBe(0);
  const before = keptBytes(store.dir);
  for (let index = 39; index >= 1; index--) await store.snapshots.delete(`s${index}`);
  await vi.waitFor(async () => expect((await layersOf(store)).s40).toBeLessThanOrEqual(17), {
    timeout: 60_000,
  });
  store = await reopen(store);
  expect(keptBytes(store.dir)).toBeLessThan(before);
  expect(await memoryOf(store, 's40')).toBe(sha256(links[40].bytes));
  expect(await memoryOf(store, 'base')).toBe(sha256(links[0].bytes));
});

test('descendants move to the merged layer, also one that hides some of the old ones', async () => {
  let store = await testStore();
  const links = await chain(store, 22);
  const hiding = [
    [20, 7],
    [120, 7],
    [3, 7],
  ];
  await keep(store, 'hider', links[20].snapshot, hiding);
  for (let index = 19; index >= 1; index--) await store.snapshots.delete(`s${index}`);
  await store.gc();
  store = await reopen(store);
  const layers = await layersOf(store);
  expect(layers.s20).toBeLessThan(8);
  expect(layers).toMatchObject({ s21: layers.s20 + 1, s22: layers.s20 + 2 });
  expect(keptFiles(store.dir)).toHaveLength(layers.s20 + 3);
  for (const index of [20, 21, 22])
    expect(await memoryOf(store, `s${index}`)).toBe(sha256(links[index].bytes));
  expect(await memoryOf(store, 'hider')).toBe(sha256(applyWrites(links[20].bytes, hiding)));
});

test('a sibling is never taken for a descendant, and what it shares is not copied', async () => {
  let store = await testStore();
  const parent = await keep(store, 'parent', 512, fill(0, 512, 1));
  await keep(store, 'left', parent, fill(0, 500, 2));
  await keep(store, 'right', parent, fill(0, 10, 3));
  const files = keptFiles(store.dir);
  await store.snapshots.delete('parent');
  await store.gc();
  store = await reopen(store);
  expect(keptFiles(store.dir)).toEqual(files);
  expect(await memoryOf(store, 'right')).toBe(sha256(bytesOf(512, fill(0, 512, 1), fill(0, 10, 3))));

  await store.snapshots.delete('right');
  await store.gc();
  expect(keptBytes(store.dir)).toBeLessThan(520 * page);
  expect(await memoryOf(await reopen(store), 'left')).toBe(
    sha256(bytesOf(512, fill(0, 512, 1), fill(0, 500, 2))),
  );
});

test.each([
  ['replaces one name', (_store, snapshot) => snapshot.keep({ name: 'best', replace: true })],
  [
    'keeps the last three',
    async (store, snapshot, round) => {
      await snapshot.keep({ name: `round ${round}` });
      if (round >= 3) await store.snapshots.delete(`round ${round - 3}`);
    },
  ],
])('a loop that %s uses flat disk and descriptors without gc', async (_, keepWinner) => {
  const store = await testStore();
  const random = seeded(9);
  let bytes = bytesOf(2048, fill(0, 64, 1));
  let current = await capture(store, 2048, fill(0, 64, 1));
  const descriptors = readdirSync('/proc/self/fd').length;
  const peak = { layers: 0, descriptors: 0 };
  for (let round = 0; round < 120; round++) {
    // One page is never written again, so no layer is ever wholly hidden.
    const writes = [[1000 + round, 1], ...fill(random(32), 16, 2 + round)];
    const next = await capture(store, current, writes);
    await current.close();
    [current, bytes] = [next, applyWrites(bytes, writes)];
    await keepWinner(store, current, round);
    peak.layers = Math.max(peak.layers, keptFiles(store.dir).length);
    peak.descriptors = Math.max(peak.descriptors, readdirSync('/proc/self/fd').length - descriptors);
  }
  expect(peak.layers).toBeLessThan(60);
  expect(peak.descriptors).toBeLessThan(80);
  expect(await memoryOf(await reopen(store), current.id)).toBe(sha256(bytes));
});

test.each([1, 2, 3])('keep, delete, gc and reopening agree with a model (seed %i)', async (seed) => {
  const random = seeded(seed);
  const pick = (list) => list[random(list.length)];
  const pages = 400;
  let store = await testStore();
  const kept = new Map();
  let open = [];
  const contentIn = ({ bytes, disks }) => ({ memory: sha256(bytes), disks });
  const checkAll = async () => {
    expect((await store.snapshots.list()).map(({ name }) => name).sort()).toEqual([...kept.keys()].sort());
    for (const [name, model] of kept) expect(await contentOf(store, name)).toEqual(contentIn(model));
  };
  const grow = async () => {
    const parent = random(5) === 0 ? pick(open) : open.at(-1);
    const writes =
      random(5) === 0
        ? fill(random(20), 370, 1 + random(255))
        : [...fill(random(390), 4, random(4) * 60), [random(pages), 9]];
    const diskWrites = random(6) === 0 && fill(0, 1, random(256));
    const files = diskWrites ? { root: newDisk(store, 1, diskWrites) } : {};
    open.push({
      snapshot: await capture(store, parent?.snapshot ?? pages, writes, { files }),
      bytes: applyWrites(parent?.bytes ?? bytesOf(pages), writes),
      disks: diskWrites ? { root: sha256(bytesOf(1, diskWrites)) } : (parent?.disks ?? {}),
    });
  };
  const keepOne = async () => {
    const [model, name] = [random(4) === 0 ? pick(open) : open.at(-1), `name ${random(6)}`];
    await model?.snapshot.keep({ name, replace: true });
    if (model) kept.set(name, model);
  };
  const deleteOne = async () => {
    const name = pick([...kept.keys()]);
    if (kept.delete(name)) await store.snapshots.delete(name);
  };
  const closeOne = async () => {
    const [model] = open.splice(random(open.length), 1);
    if (model) expect(await contentOf(store, model.snapshot)).toEqual(contentIn(model));
    await model?.snapshot.close();
  };
  const restoreOne = async () => {
    const name = pick([...kept.keys()]);
    if (name) open.push({ ...kept.get(name), snapshot: await store.snapshots.get(name) });
  };
  const collect = async () => expect((await store.gc()).removed).toEqual([]);
  const steps = [grow, grow, grow, grow, keepOne, keepOne, keepOne, deleteOne, closeOne, restoreOne, collect];

  for (let step = 1; step <= 180; step++) {
    await pick(steps)();
    if (step % 60 !== 0) continue;
    store = await reopen(store);
    open = [];
    await checkAll();
    await restoreOne();
  }
  for (const name of kept.keys()) await store.snapshots.delete(name);
  expect(keptFiles((await reopen(store)).dir)).toEqual([]);
});
