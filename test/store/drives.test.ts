// A read-only drive of the user's that is no longer the one of the capture is never kept, exported or restored.
import { cpSync, readdirSync, renameSync, utimesSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { Readable, Writable } from 'node:stream';
import { expect, test } from 'vitest';
import { reopen, tempDir, testStore } from './setup.js';
import { capture, fill, keep, keptFiles, seeded } from './states.js';

/** Puts a new file at the path. */
function install(path, content, modifiedAt = 1e9) {
  writeFileSync(`${path}.new`, content);
  utimesSync(`${path}.new`, modifiedAt, modifiedAt);
  renameSync(`${path}.new`, path);
  return path;
}

const replacements = [
  ['a newer file', 2e9],
  ['a file of the same size and time', 1e9],
];

test.each(replacements)('%s is refused at a keep, a suspend and an export', async (_, modifiedAt) => {
  const [store, out] = [await testStore(), tempDir()];
  const path = install(join(tempDir(), 'drive'), 'old');
  const snapshot = await capture(store, 8, fill(0, 8, 1), { linked: { data: path } });
  install(path, 'new', modifiedAt);
  for (const call of [
    () => snapshot.keep(),
    () => store.suspend('vm', snapshot.state, null),
    () => store.snapshots.export(snapshot, join(out, 'files')),
    () => store.snapshots.export(snapshot, join(out, 'a.tgz')),
  ]) {
    await expect(call()).rejects.toMatchObject({ code: 'DRIVE_CHANGED', path });
  }
  expect([keptFiles(store.dir), readdirSync(out)]).toEqual([[], []]);
});

test.each(replacements)(
  '%s is refused in the next process, and a backup is accepted',
  async (_, modifiedAt) => {
    let store = await testStore();
    const path = install(join(tempDir(), 'drive'), 'old');
    await keep(store, 'a', 8, [], { linked: { data: path } });
    cpSync(path, `${path}.backup`, { preserveTimestamps: true });
    store = await reopen(store);
    install(path, 'new', modifiedAt);
    const out = join(tempDir(), 'a.tgz');
    for (const call of [() => store.load('a'), () => store.snapshots.export('a', out)])
      await expect(call()).rejects.toMatchObject({ code: 'DRIVE_CHANGED', path });
    expect((await store.snapshots.verify('a')).damage).toMatchObject([{ part: 'drive', path }]);

    renameSync(`${path}.backup`, path);
    await store.snapshots.export('a', out);
  },
);

test('one that is replaced during an export fails it, and what was written cannot be imported', async () => {
  const store = await testStore();
  const path = install(join(tempDir(), 'drive'), 'old');
  // Memory that fills every buffer on the way, so that the drive is read after the first write.
  const random = seeded(1);
  const writes = Array.from({ length: 4096 }, (_, number) => [number, 1 + random(255)]);
  await keep(store, 'a', 4096, writes, { linked: { data: path } });
  const chunks = [];
  const destination = new Writable({
    write(chunk, _encoding, done) {
      if (chunks.push(chunk) === 1) install(path, 'new');
      done();
    },
  });
  await expect(store.snapshots.export('a', destination)).rejects.toMatchObject({ code: 'DRIVE_CHANGED' });
  await expect(store.snapshots.import({ archive: Readable.from(chunks), name: 'b' })).rejects.toMatchObject({
    code: 'INVALID_FILE',
  });
});
