// Runs on a small file system, which it fills to the last byte.
import assert from 'node:assert/strict';
import { appendFileSync, readdirSync, rmSync, statSync, truncateSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import {
  bytesOf,
  capture,
  fill,
  keep,
  keptFiles,
  memoryOf,
  openStore,
  page,
  sha256,
  vmstateOf,
  writeSparse,
} from './states.js';

const [small, roomy] = process.argv.slice(2);
const dir = join(small, 'store');
const filler = join(small, 'filler');
const full = { code: 'DISK_FULL' };
const fillDisk = () =>
  assert.throws(() => appendFileSync(filler, Buffer.alloc(2 ** 24, 1)), { code: 'ENOSPC' });
const names = async () => (await store.snapshots.list()).map(({ name }) => name);

let store = await openStore(dir);
await keep(store, 'safe', 64, fill(0, 64, 1));
await (await keep(store, 'large', 512, fill(0, 512, 2))).close();
await store.snapshots.export('large', join(roomy, 'large.tgz'));
const files = {
  vmstate: join(roomy, 'vmstate'),
  memory: writeSparse(join(roomy, 'memory'), 512, fill(0, 512, 3)),
};
writeFileSync(files.vmstate, vmstateOf('imported'));
const unkept = await capture(store, 64, fill(0, 64, 4));
// A drain lets go of its source just after it ends. One more drain makes sure that no space comes free later.
await capture(store, 1, []);
const before = keptFiles(dir);

fillDisk();
store.record({ id: 'late', kind: 'snapshot', parent: null });
await assert.rejects(unkept.keep({ name: 'safe', replace: true }), full);
await assert.rejects(store.suspend('vm', unkept.state, null), full);
await assert.rejects(store.snapshots.import(files), full);
await assert.rejects(store.snapshots.import({ archive: join(roomy, 'large.tgz'), name: 'copy' }), full);
await assert.rejects(store.flatFile(unkept.state), full);
await assert.rejects(store.snapshots.export('large', join(small, 'out')), full);
await assert.rejects(store.snapshots.export('large', join(small, 'out.tgz')), full);
assert.deepEqual(await names(), ['safe', 'large']);
assert.deepEqual([keptFiles(dir), readdirSync(store.scratchDir)], [before, []]);
assert.deepEqual(readdirSync(small).sort(), ['filler', 'store']);

// With a little room, the same keep succeeds and the history catches up.
truncateSync(filler, statSync(filler).size - 128 * page);
await unkept.keep({ name: 'late' });
assert.equal((await store.lineage.get('late')).id, 'late');
await store.close();

// Even with none, the store opens and a delete gets through.
fillDisk();
store = await openStore(dir);
fillDisk();
assert.equal(await memoryOf(store, 'safe'), sha256(bytesOf(64, fill(0, 64, 1))));
await store.snapshots.delete('large');
await store.gc();
await keep(store, 'after', 64, fill(0, 64, 5));
assert.deepEqual(await names(), ['safe', 'late', 'after']);
await store.close();
rmSync(filler);
console.log('done');
