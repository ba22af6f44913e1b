import { readdirSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import { expect, test } from 'vitest';
import { startNode, tempDir, testStore } from './setup.js';
import { contentOf, keptFiles, seeded } from './states.js';

const victim = fileURLToPath(new URL('./crash-victim.js', import.meta.url));
const operations = ['keep', 'import', 'compact', 'gc'];
// Each kill costs the start of a process, so the full 200 are left to `npm run test:crashes`.
const kills = Number(process.env.VMFORK_TEST_KILLS ?? 32);
const killsEach = kills / operations.length;
// To run them in pieces, give each piece a seed of its own.
const seed = Number(process.env.VMFORK_TEST_SEED ?? 0);

/** Each victim begins by opening the store and restoring everything that its predecessor left. */
async function killRepeatedly(operation, ownSeed) {
  const dir = tempDir();
  const random = seeded(ownSeed);
  let finished = {};
  let unfinished = {};
  let usualMs = 5;
  let interrupted = 0;
  const check = (found) => {
    for (const name of Object.keys({ ...finished, ...found })) {
      const allowed = [finished[name] ?? null, ...(name in unfinished ? [unfinished[name]] : [])];
      expect(allowed, `${name} after a kill in ${operation}`).toContainEqual(found[name] ?? null);
    }
    [finished, unfinished] = [found, {}];
  };

  for (let round = 0; round < killsEach; round++) {
    const { lines, kill, exited } = startNode([victim, dir, operation, String(random(2 ** 30))]);
    // Some victims finish a step first, which also shows how long one takes.
    let spared = round % 5 === 0 ? 1 : 0;
    let current: string | undefined;
    for await (const line of lines) {
      const { found, begin, changes, done, ms } = JSON.parse(line);
      if (found) check(found);
      if (begin) unfinished = changes;
      if (done) [finished, unfinished] = [{ ...finished, ...unfinished }, {}];
      if (done === operation) usualMs = ms;
      if (begin === operation && spared-- === 0) void sleep((usualMs * random(1000)) / 1000).then(kill);
      current = begin;
    }
    expect(await exited).toEqual([null, 'SIGKILL']);
    if (current === operation) interrupted++;
  }

  const store = await testStore(dir);
  await store.gc();
  const names = (await store.snapshots.list()).map(({ name }) => name);
  check(
    Object.fromEntries(await Promise.all(names.map(async (name) => [name, await contentOf(store, name)]))),
  );
  for (const name of names) await store.snapshots.delete(name);
  await store.close();
  expect([keptFiles(dir), readdirSync(join(dir, 'scratch'))]).toEqual([[], []]);
  return interrupted;
}

test(`${kills} kills in keep, import, compaction and gc lose nothing, and gc removes the rest`, {
  timeout: 600_000,
}, async () => {
  const interrupted = await Promise.all(
    operations.map((operation, index) => killRepeatedly(operation, seed * operations.length + index + 1)),
  );
  // A kill can come late, between two steps.
  expect(Math.max(...interrupted)).toBeGreaterThan(0);
});
