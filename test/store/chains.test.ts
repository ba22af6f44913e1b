// What a keep, a listing and a restore cost follows from the length of the stack. bench/busy/keeps.ts times it.
import { readdirSync } from 'node:fs';
import { expect, test } from 'vitest';
import { reopen, testStore } from './setup.js';
import { bytesOf, capture, fill, keep, keptBytes, memoryOf, page, sha256 } from './states.js';

const pages = 1024;
const countDescriptors = () => readdirSync('/proc/self/fd').length;
/** No link hides another. Each also writes zeros over a page of the base. */
const writesOf = (link) => [
  [link, 2 + (link % 200)],
  [512 + link, 0],
];
const base = fill(512, 512, 1);

async function chain(store, depth, { keepEvery = 1 } = {}) {
  let last = await keep(store, 'base', pages, base);
  for (let link = 1; link <= depth; link++) {
    await using previous = last;
    last = await capture(store, previous, writesOf(link));
    if (link % keepEvery === 0) await last.keep({ name: `link ${link}` });
  }
  return last;
}

test.each([1, 10])('a chain of 500 that keeps every %i links has short stacks', async (keepEvery) => {
  let store = await testStore();
  const before = countDescriptors();
  const last = await chain(store, 500, { keepEvery });
  // The merges are random. These bounds are about five times what is usual.
  expect(countDescriptors() - before).toBeLessThan(200);
  expect((await last.info()).layers).toBeLessThan(170);
  expect(keptBytes(store.dir)).toBeLessThan((512 + 500 * 15) * page);

  store = await reopen(store);
  const names = (await store.snapshots.list()).map(({ name }) => name);
  expect(names).toEqual([
    'base',
    ...fill(keepEvery, 500 / keepEvery, 0, keepEvery).map(([n]) => `link ${n}`),
  ]);
  for (const depth of [10, 40, 170, 330, 500]) {
    const writes = Array.from({ length: depth }, (_, index) => writesOf(index + 1));
    expect(await memoryOf(store, `link ${depth}`)).toBe(sha256(bytesOf(pages, base, ...writes)));
  }
});

test('up to 32 layers, no page is stored twice', async () => {
  const store = await testStore();
  expect((await (await chain(store, 31)).info()).layers).toBe(32);
});

test('siblings at the depth where merging begins do not each copy the chain', async () => {
  const store = await testStore();
  const parent = await chain(store, 31);
  let merged = 0;
  for (let sibling = 0; sibling < 60; sibling++) {
    await using child = await keep(store, `sibling ${sibling}`, parent, writesOf(100 + sibling));
    if ((await child.info()).layers < 33) merged++;
  }
  // About 7 do.
  expect(merged).toBeLessThan(30);
});
