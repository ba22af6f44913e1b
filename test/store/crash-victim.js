// Reports what a store holds, then works on it until it is killed. Each line is written before the next step.
import { writeFileSync, writeSync } from 'node:fs';
import { join } from 'node:path';
import {
  applyWrites,
  bytesOf,
  capture,
  contentOf,
  fill,
  newDisk,
  openStore,
  seeded,
  sha256,
  vmstateOf,
  writeSparse,
} from './states.js';

const [dir, operation, seed] = process.argv.slice(2);
const random = seeded(Number(seed));
const pages = 300;
const say = (message) => writeSync(1, `${JSON.stringify(message)}\n`);
const store = await openStore(dir);

const found = {};
for (const { name } of await store.snapshots.list()) found[name] = await contentOf(store, name);
say({ found });

/** Until `done` is said, each name may have its old content or the one given. Null means deleted. */
async function step(name, changes, work) {
  say({ begin: name, changes });
  const start = performance.now();
  await work();
  say({ done: name, ms: performance.now() - start });
}

async function keep(name, parent, writes, label = 'keep') {
  const rootWrites = fill(0, 2, 1 + random(255));
  const diskWrites = writes.map(([number, byte]) => [pages - 1 - number, byte]);
  const snapshot = await capture(store, parent?.snapshot ?? pages, writes, {
    files: { root: newDisk(store, 4, rootWrites) },
    diskWrites,
  });
  const bytes = applyWrites(parent?.bytes ?? bytesOf(pages), writes);
  const disk = applyWrites(parent?.disk ?? bytesOf(pages), diskWrites);
  const content = {
    memory: sha256(bytes),
    disks: { root: sha256(bytesOf(4, rootWrites)), data: sha256(disk) },
  };
  await step(label, { [name]: content }, () => snapshot.keep({ name, replace: true }));
  return { snapshot, bytes, disk, content };
}

const someWrites = () => fill(random(pages - 8), 8, random(256));
let last;

const rounds = {
  async keep() {
    last = await keep(`kept ${random(3)}`, last, someWrites());
  },
  async import() {
    const writes = someWrites();
    const memory = writeSparse(join(store.scratchDir, 'memory'), pages, writes);
    let options = { memory, vmstate: join(store.scratchDir, 'vmstate') };
    let content = { memory: sha256(bytesOf(pages, writes)), disks: {} };
    writeFileSync(options.vmstate, vmstateOf('imported'));
    if (random(2) === 0) {
      const source = await capture(store, pages, writes, {
        files: { root: newDisk(store, 1, [[0, 1]]) },
        diskWrites: writes,
      });
      options = { archive: join(store.scratchDir, `${source.id}.tgz`) };
      content = { ...content, disks: { root: sha256(bytesOf(1, [[0, 1]])), data: content.memory } };
      await store.snapshots.export(source, options.archive);
    }
    await step('import', { imported: content }, () =>
      store.snapshots.import({ ...options, name: 'imported', replace: true }),
    );
  },
  // Deleting the parent leaves a layer that is mostly hidden. gc waits for the compaction that follows.
  async compact() {
    const parent = await keep('parent', undefined, fill(0, pages, 1), 'prepare');
    const child = await keep('child', parent, fill(random(8), pages - 8, 2 + random(200)), 'prepare');
    await keep('grandchild', child, someWrites(), 'prepare');
    await step('compact', { parent: null }, async () => {
      await store.snapshots.delete('parent');
      await store.gc();
    });
  },
  async gc() {
    await keep('doomed', undefined, someWrites(), 'prepare');
    for (let index = 0; index < 20; index++)
      writeFileSync(join(dir, 'layers', sha256(`${index}`).slice(0, 32)), 'orphan');
    await step('gc', { doomed: null }, () => Promise.all([store.snapshots.delete('doomed'), store.gc()]));
  },
};

for (;;) await rounds[operation]();
