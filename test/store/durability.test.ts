import { execFileSync } from 'node:child_process';
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { canMount, canTrace, scriptArguments, startNode, tempDir, testStore, unless } from './setup.js';
import {
  bytesOf,
  capture,
  fill,
  keep,
  keptFiles,
  memoryOf,
  newDisk,
  page,
  sha256,
  writeSparse,
} from './states.js';

test.runIf(canTrace)(
  `files, then names, then records reach the disk${unless(canTrace, 'strace cannot run')}`,
  async () => {
    const dir = tempDir();
    const trace = join(tempDir(), 'trace');
    const script = `import { existsSync } from 'node:fs';
    const mark = (name) => existsSync('/mark/' + name);
    const store = await t.openStore(args[0]);
    const parent = await t.capture(store, 300, t.fill(0, 300, 1), { files: { root: t.newDisk(store, 1, [[0, 1]]) } });
    mark('keep'); await parent.keep({ name: 'parent' });
    mark('capture'); const child = await t.capture(store, parent, t.fill(0, 296, 2));
    mark('suspend'); await store.suspend('vm', child.state, null);
    mark('compact'); await store.snapshots.delete('parent'); await store.gc();
    mark('discard'); await store.discardSuspended('vm');
    mark('end');`;
    const calls = 'trace=/^(f(data)?sync|rename.*|unlink.*|.*access.*)$';
    execFileSync('strace', [
      '-f',
      '-y',
      '-o',
      trace,
      '-e',
      calls,
      process.execPath,
      ...scriptArguments(script, dir),
    ]);

    const events = [
      ['flush file', /sync\(\d+<.*\/scratch\/[^/]+\/.+>/],
      ['name file', /rename.*\/(layers|disks)\/[0-9a-f]{32}"/],
      ['flush directory', /sync\(\d+<.*\/(layers|disks)>/],
      ['flush records', /sync\(\d+<.*\/store\.db(-wal)?>/],
      ['remove file', /unlink.*\/(layers|disks)\/[0-9a-f]{32}"/],
    ];
    const [, ...sections] = readFileSync(trace, 'utf8').split(/"\/mark\/(\w+)"/);
    const order = (name) =>
      sections[sections.indexOf(name) + 1]
        .split('\n')
        .flatMap((line) => events.find(([, pattern]) => pattern.test(line))?.[0] ?? []);
    expect(order('keep')).toEqual([
      'flush file',
      'flush file',
      'name file',
      'name file',
      'flush directory',
      'flush directory',
      'flush records',
    ]);
    expect(order('suspend')).toEqual(['flush file', 'name file', 'flush directory', 'flush records']);
    // gc flushes the records too, at any point.
    expect(order('compact').join()).toMatch(
      /^(flush records,)+flush file,(flush records,)*name file,flush directory,(flush records,)+remove file/,
    );
    expect(order('discard').join()).toMatch(/^(flush records,)+(remove file,?){3}$/);
  },
);

// SQLite before 3.51.3 loses commits when another connection writes during a checkpoint.
test.runIf(canTrace)(
  `the WAL is copied to the database only under the write lock${unless(canTrace, 'strace cannot run')}`,
  () => {
    const trace = join(tempDir(), 'trace');
    const script = `import { existsSync, statSync } from 'node:fs';
      const store = await t.openStore(args[0]);
      existsSync('/mark/start');
      for (let index = 0; index < 300; index++) {
        store.record({ id: 'n' + index, kind: 'snapshot', parent: null, metadata: { text: 'x'.repeat(60_000) } });
        if (index % 5 === 0) await store.lineage.get('n0');
      }
      await store.gc();
      console.log(statSync(args[0] + '/records/store.db-wal').size);
      existsSync('/mark/end');
      await store.close();`;
    const tracing = ['-f', '-y', '-o', trace, '-e', 'trace=/^(fcntl|p?write(64)?|.*access.*)$'];
    const walBytes = execFileSync('strace', [
      ...tracing,
      process.execPath,
      ...scriptArguments(script, tempDir()),
    ]);
    expect(Number(walBytes)).toBeLessThan(2 * 2 ** 20);

    const writes = { locked: 0, unlocked: 0 };
    let isLocked = false;
    for (const line of readFileSync(trace, 'utf8')
      .split(/"\/mark\/\w+"/)[1]
      .split('\n')) {
      // Byte 120 of the WAL's index is the write lock.
      const [, type] = /store\.db-shm>, F_SETLK, \{l_type=(\w+), .*l_start=120,/.exec(line) ?? [];
      if (type) isLocked = type === 'F_WRLCK';
      if (/write(64)?\(\d+<[^>]*\/store\.db>/.test(line)) writes[isLocked ? 'locked' : 'unlocked']++;
    }
    expect(writes.unlocked).toBe(0);
    expect(writes.locked).toBeGreaterThan(1000);
  },
);

test('a keep is safe from the deletes and gc of another process', async () => {
  const store = await testStore();
  const enemy = startNode(
    scriptArguments(
      `const store = await t.openStore(args[0]); console.log('ready');
    for (;;) {
      await store.snapshots.delete('doomed').catch((error) => { if (error.code !== 'NOT_FOUND') throw error; });
      await store.gc();
      for (const { name } of await store.snapshots.list()) {
        await t.contentOf(store, name).catch((error) => { if (error.code !== 'NOT_FOUND') throw error; });
      }
    }`,
      store.dir,
    ),
  );
  await enemy.line();
  for (let round = 1; round <= 25; round++) {
    const parent = await capture(store, 300, fill(0, 300, round), {
      files: { root: newDisk(store, 1, [[0, round]]) },
    });
    const writes = fill(0, round % 2 ? 296 : 4, 100 + round);
    const child = await capture(store, parent, writes);
    await parent.keep({ name: 'doomed', replace: true });
    await child.keep({ name: 'survivor', replace: true });
    await Promise.all([parent.close(), child.close(), store.gc()]);
    expect(await store.snapshots.verify('survivor')).toEqual({ ok: true, damage: [] });
    expect(await memoryOf(store, 'survivor')).toBe(sha256(bytesOf(300, fill(0, 300, round), writes)));
  }
  expect(await enemy.kill()).toEqual([null, 'SIGKILL']);
});

test('a name is resolved afresh, and what is open outlives its removal by another', async () => {
  const ours = await testStore();
  const theirs = await testStore(ours.dir);
  await keep(theirs, 'best', 4, fill(0, 4, 1), { files: { root: newDisk(theirs, 1, [[0, 9]]) } });
  const running = await ours.load('best');
  await (await capture(theirs, 4, fill(0, 4, 2))).keep({ name: 'best', replace: true });
  await theirs.gc();
  expect(keptFiles(ours.dir)).toHaveLength(1);
  expect(await memoryOf(ours, 'best')).toBe(sha256(bytesOf(4, fill(0, 4, 2))));
  expect([(await running.memory.read(0, 1))[0], readFileSync(running.files.root.path)[0]]).toEqual([1, 9]);
  await running.close();
});

test('gc removes what a dead process left, and a dry run only lists it', async () => {
  const store = await testStore();
  await keep(store, 'a', 4, fill(0, 4, 1));
  const other = startNode(
    scriptArguments(
      `const store = await t.openStore(args[0]);
    t.newDisk(store, 8, t.fill(0, 8, 1)); console.log(store.scratchDir); process.stdin.resume();`,
      store.dir,
    ),
  );
  const scratch = await other.line();
  expect((await store.gc()).removed).toEqual([]);
  await other.kill();
  const orphan = writeSparse(join(store.dir, 'layers', 'e'.repeat(32)), 2, fill(0, 2, 1));
  writeFileSync(join(store.dir, 'layers', 'notes.txt'), 'not ours');

  const report = {
    removed: [
      { path: scratch, bytes: 8 * page },
      { path: orphan, bytes: 2 * page },
    ],
    freedBytes: 10 * page,
    compacted: 0,
  };
  expect(await store.gc({ dryRun: true })).toEqual(report);
  expect(await store.gc()).toEqual(report);
  expect((await store.gc()).removed).toEqual([]);
  expect(keptFiles(store.dir)).toHaveLength(2);
});

test.runIf(canMount)(
  `a Diff is refused where holes are not exact${unless(canMount, 'mounting a ramfs needs root')}`,
  () => {
    const script = `import { writeFileSync } from 'node:fs';
      const [dir, ramfs] = args;
      const store = await t.openStore(dir);
      const vmstate = ramfs + '/vmstate';
      writeFileSync(vmstate, t.vmstateOf('a machine'));
      const memory = [t.fill(0, 8, 1), t.fill(0, 4, 2, 2)].map((writes, n) => t.writeSparse(ramfs + '/' + n, 8, writes));
      await store.snapshots.import({ vmstate, memory: memory[0] });
      await store.snapshots.import({ vmstate, memory }).catch((error) => console.log(error.code, error.message));`;
    const ramfs = tempDir();
    const command = ['sh', '-c', 'mount -t ramfs none "$0" && exec "$@"', ramfs, process.execPath];
    const args = ['--mount', ...command, ...scriptArguments(script, tempDir(), ramfs)];
    expect(execFileSync('unshare', args, { encoding: 'utf8' })).toMatch(/^INVALID_FILE .* holes/);
  },
);
