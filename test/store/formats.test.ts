// Every release must pass these with the fixtures as they are: never write one anew.
import { spawnSync } from 'node:child_process';
import { cpSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { expect, test } from 'vitest';
import { canTrace, scriptArguments, tempDir, testStore, unless } from './setup.js';
import { bytesOf, contentOf, fill, keep, origin, sha256 } from './states.js';

const fixtureOf = (format) => fileURLToPath(new URL(`../fixtures/store-v${format}`, import.meta.url));

function copyOf(format) {
  const dir = join(tempDir(), 'store');
  cpSync(join(fixtureOf(format), 'store'), dir, { recursive: true });
  return dir;
}

const disks = { root: sha256(bytesOf(2, fill(1, 1, 0x44))) };
const base = bytesOf(16, fill(0, 3, 0xaa));
const child = bytesOf(16, fill(0, 3, 0xaa), [
  [1, 0],
  [9, 0xbb],
]);

async function expectFormat1Content(store) {
  expect(await store.snapshots.list()).toMatchObject([
    { name: 'base', origin, layers: 1, parent: 'run-1' },
    { name: 'child', layers: 2, metadata: { reward: 0.5 } },
  ]);
  expect(await contentOf(store, 'base')).toEqual({ memory: sha256(base), disks });
  expect(await contentOf(store, 'child')).toEqual({ memory: sha256(child), disks });
  expect(await store.snapshots.verify('child')).toEqual({ ok: true, damage: [] });
  expect(await store.lineage.ancestors('child')).toMatchObject([
    { id: 'run-2', vm: 'vm-2', name: 'sleeper', ended: { reason: 'suspended' }, timings: { startMs: 1.5 } },
    { name: 'base', kept: true },
    { id: 'run-1', parent: null, ended: { reason: 'exited', code: 0 } },
  ]);
  const claim = await store.claimSuspended('sleeper');
  expect(claim).toMatchObject({ vm: 'vm-2', info: { note: 'asleep' } });
  expect(await claim.state.memory.read(0, base.length)).toEqual(bytesOf(16, fill(0, 3, 0xaa), [[2, 0xcc]]));
  await claim.close();
  expect((await store.gc()).removed).toEqual([]);
}

test('the store and archive of format 1 open, and the store then takes disks in layers', async () => {
  const store = await testStore(copyOf(1));
  await expectFormat1Content(store);
  expect(readFileSync(join(store.dir, 'format'), 'utf8')).toBe('vmfork store 2\n');
  const imported = await store.snapshots.import({
    archive: join(fixtureOf(1), 'child.tar.gz'),
    name: 'imported',
  });
  expect(await contentOf(store, imported)).toEqual({ memory: sha256(child), disks });

  await keep(store, 'next', await store.snapshots.get('child'), [], { diskWrites: fill(0, 3, 0xaa) });
  expect(await contentOf(store, 'next')).toEqual({
    memory: sha256(child),
    disks: { ...disks, data: sha256(base) },
  });
});

test.runIf(canTrace).each(['pwrite64', 'fsync'])(
  `a store of format 1 is whole after a kill at any %s of its migration${unless(canTrace, 'strace does not work')}`,
  { timeout: 300_000 },
  async (call) => {
    let kills = 0;
    for (let isDone = false; !isDone; ) {
      const dir = copyOf(1);
      const inject = [
        '-f',
        '-o',
        '/dev/null',
        '-e',
        `trace=${call}`,
        '-e',
        `inject=${call}:signal=KILL:when=${kills + 1}`,
      ];
      const program = scriptArguments('await (await t.openStore(args[0])).close();', dir);
      const { status, signal } = spawnSync('strace', [...inject, process.execPath, ...program]);
      isDone = status === 0;
      if (!isDone) expect([++kills, signal]).toEqual([kills, 'SIGKILL']);
      const store = await testStore(dir);
      await expectFormat1Content(store);
      await store.close();
    }
    expect(kills).toBeGreaterThan(1);
  },
);

test('the store and archive of format 2 open', async () => {
  const store = await testStore(copyOf(2));
  // The disk ends inside a page, and the child's layer has its pages out of order and an unused slot.
  const onDisk = (...writes) => sha256(bytesOf(8, ...writes).subarray(0, -512));
  const first = fill(0, 4, 0x11);
  const content = (...writes) => ({
    memory: sha256(base),
    disks: { ...disks, data: onDisk(first, ...writes) },
  });
  const last = content([
    [7, 0x77],
    [5, 0x55],
    [1, 0],
  ]);
  expect(await contentOf(store, 'base')).toEqual(content());
  expect(await contentOf(store, 'child')).toEqual(last);
  expect(await store.snapshots.verify('child')).toEqual({ ok: true, damage: [] });
  expect((await store.gc()).removed).toEqual([]);
  const imported = await store.snapshots.import({
    archive: join(fixtureOf(2), 'child.tar.gz'),
    name: 'imported',
  });
  expect([await contentOf(store, imported), Object.keys(imported.state.disks)]).toEqual([last, ['data']]);
});
