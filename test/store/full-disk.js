// Runs on a small file system, which it fills to the last block or inode.
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { randomBytes, randomUUID } from 'node:crypto';
import { appendFileSync, mkdirSync, readdirSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import {
  bytesOf,
  capture,
  fill,
  keep,
  keptFiles,
  memoryOf,
  newDisk,
  openStore,
  page,
  sha256,
  vmstateOf,
  writeSparse,
} from './states.js';

const [small, roomy, shortage] = process.argv.slice(2);
const dir = join(small, 'store');
const filler = join(small, 'filler');
const fullAt = (place) => (error) => {
  assert.equal(error.code, 'DISK_FULL', error.stack);
  assert.ok(error.path.startsWith(place) && error.message.includes(place), `${error.path}: ${error.message}`);
  return true;
};
const full = fullAt(dir);
const names = async () => (await store.snapshots.list()).map(({ name }) => name);

function untilFull(step) {
  assert.throws(
    () => {
      for (;;) step();
    },
    { code: 'ENOSPC' },
  );
}

/** ext4 frees blocks whenever it writes back or commits, so that is done between two rounds. */
function fillDisk() {
  takeAllRoom();
  execFileSync('sync', ['--file-system', small]);
  takeAllRoom();
}

/** A file system that refuses a large write may still take a small one, or a new directory. */
function takeAllRoom() {
  if (shortage === 'blocks') {
    for (const bytes of [2 ** 20, 2 ** 16, 1024]) {
      const piece = Buffer.alloc(bytes, 1);
      untilFull(() => appendFileSync(join(filler, 'blocks'), piece));
    }
  }
  untilFull(() => mkdirSync(join(filler, randomUUID())));
}

mkdirSync(filler);
writeFileSync(join(filler, 'blocks'), '');
let store = await openStore(dir);
await keep(store, 'safe', 64, fill(0, 64, 1), { files: { root: newDisk(store, 1, [[0, 1]]) } });
// It does not compress, so no blocks that a full file system still finds can hold its archive.
const noise = fill(0, 512).map(([number]) => [number, randomBytes(page)]);
await (await keep(store, 'large', 512, noise)).close();
await store.snapshots.export('large', join(roomy, 'large.tgz'));
await store.suspend('sleeper', (await capture(store, 64, fill(0, 64, 6))).state, null);
for (let index = 0; index < 5000; index++)
  store.record({ id: randomUUID(), kind: 'snapshot', parent: null, metadata: { old: true } });
await store.lineage.roots();
const files = {
  vmstate: join(roomy, 'vmstate'),
  memory: writeSparse(join(roomy, 'memory'), 512, fill(0, 512, 3)),
};
writeFileSync(files.vmstate, vmstateOf('imported'));
const unkept = await capture(store, 64, fill(0, 64, 4));
// A drain lets go of its source just after it ends. One more drain makes sure that no space comes free later.
await capture(store, 1, []);
const before = [keptFiles(dir), readdirSync(store.scratchDir)];

fillDisk();
store.record({ id: 'late', kind: 'snapshot', parent: null });
await assert.rejects(unkept.keep({ name: 'safe', replace: true }), full);
await assert.rejects(store.suspend('vm', unkept.state, null), full);
await assert.rejects(store.snapshots.import(files), full);
await assert.rejects(store.snapshots.import({ archive: join(roomy, 'large.tgz'), name: 'copy' }), full);
await assert.rejects(store.flatFile(unkept.state), full);
await assert.rejects(store.snapshots.export('large', join(small, 'out')), fullAt(small));
await assert.rejects(store.snapshots.export('large', join(small, 'out.tgz')), fullAt(small));
assert.deepEqual(await names(), ['safe', 'large']);
assert.deepEqual([keptFiles(dir), readdirSync(store.scratchDir)], before);
fillDisk();
await assert.rejects(openStore(join(small, 'new', 'store')), fullAt(small));
assert.deepEqual(
  readdirSync(small).filter((name) => /^(out|\.vmfork)/.test(name)),
  [],
);

// With room, the same keep succeeds and the history catches up.
rmSync(filler, { recursive: true });
await unkept.keep({ name: 'late' });
assert.equal((await store.lineage.get('late')).id, 'late');
await store.close();
mkdirSync(filler);
writeFileSync(join(filler, 'blocks'), '');

// Each way out works with no room at all, as one command after another would take them.
for (const wayOut of [
  async () => assert.deepEqual(await names(), ['safe', 'large', 'late']),
  async () => assert.equal((await store.size()).suspendedVms, 1),
  () => store.gc(),
  async () => assert.deepEqual(await store.lineage.prune({ metadata: { old: true } }), { removed: 5000 }),
  () => store.discardSuspended('sleeper'),
  () => store.snapshots.delete('large'),
]) {
  fillDisk();
  store = await openStore(dir);
  fillDisk();
  await wayOut();
  await store.close();
}

fillDisk();
store = await openStore(dir);
fillDisk();
assert.equal(await memoryOf(store, 'safe'), sha256(bytesOf(64, fill(0, 64, 1))));
await store.snapshots.export('safe', join(roomy, 'safe.tgz'));
rmSync(filler, { recursive: true });
await keep(store, 'after', 64, fill(0, 64, 5));
assert.deepEqual(await names(), ['safe', 'late', 'after']);
await store.close();
console.log('done');
