import { execFileSync } from 'node:child_process';
import {
  createReadStream,
  createWriteStream,
  existsSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  rmSync,
  statSync,
  truncateSync,
  writeFileSync,
} from 'node:fs';
import { join } from 'node:path';
import { PassThrough, Writable } from 'node:stream';
import { gunzipSync } from 'node:zlib';
import { describe, expect, test } from 'vitest';
import { reopen, tempDir, testStore, unless, works } from './setup.js';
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

function firecrackerFiles(pages, ...layers) {
  const dir = tempDir();
  writeFileSync(join(dir, 'vmstate'), vmstateOf('a machine'));
  return {
    vmstate: join(dir, 'vmstate'),
    memory: layers.map((writes, index) => writeSparse(join(dir, `memory-${index}`), pages, writes)),
  };
}

/** Has a disk of its own, a read-only drive of an odd length, and a secret that it has overwritten. */
async function withSnapshot() {
  const store = await testStore();
  const data = join(tempDir(), 'data.img');
  writeFileSync(data, 'read-only');
  const base = await keep(store, 'base', 1000, [...fill(0, 4, 0xaa), [999, 0x5e]], {
    files: { root: newDisk(store, 2000, fill(700, 2, 3)) },
  });
  const snapshot = await capture(
    store,
    base,
    [
      [1, 0],
      [999, 7],
    ],
    { linked: { data } },
  );
  await snapshot.keep({ name: 'a', metadata: { reward: 1 } });
  const content = {
    memory: sha256(
      bytesOf(1000, fill(0, 4, 0xaa), [
        [1, 0],
        [999, 7],
      ]),
    ),
    disks: { root: sha256(bytesOf(2000, fill(700, 2, 3))), data: sha256('read-only') },
  };
  return { store, snapshot, content };
}

describe("Firecracker's files", () => {
  test('in a Diff written zeros count, holes inherit, and the originals are not needed afterwards', async () => {
    const store = await testStore();
    const layers = [fill(0, 1024, 0xaa), fill(0, 512, 0, 2), [[4, 1]]];
    const files = firecrackerFiles(1024, ...layers);
    const imported = await store.snapshots.import({ ...files, name: 'a', origin: { firecracker: '1.14.2' } });
    expect(await imported.info()).toMatchObject({
      name: 'a',
      parent: null,
      origin: { ...origin, firecracker: '1.14.2' },
    });
    expect(keptBytes(store.dir)).toBeLessThan(520 * page);
    for (const path of files.memory) rmSync(path);
    expect(await memoryOf(await reopen(store), 'a')).toBe(sha256(bytesOf(1024, ...layers)));
  });

  test('bad ones are refused, and change nothing', async () => {
    const store = await testStore();
    await keep(store, 'taken', 1, fill(0, 1, 1));
    const before = keptFiles(store.dir);
    const good = firecrackerFiles(4, fill(0, 4, 1));
    const dir = tempDir();
    const file = (name, content) => {
      writeFileSync(join(dir, name), content);
      return join(dir, name);
    };
    execFileSync('mkfifo', [join(dir, 'fifo')]);
    for (const [change, code] of [
      [{ vmstate: file('cut', vmstateOf('a longer machine state').subarray(0, -1)) }, 'INVALID_FILE'],
      [{ vmstate: file('zeros', Buffer.alloc(4096)) }, 'INVALID_FILE'],
      [{ vmstate: file('empty', '') }, 'INVALID_FILE'],
      [{ vmstate: writeSparse(join(dir, 'huge'), 2 ** 18, []) }, 'INVALID_FILE'],
      [{ vmstate: join(dir, 'fifo') }, 'INVALID_FILE'],
      [{ vmstate: join(dir, 'absent') }, 'FILE_NOT_FOUND'],
      [{ memory: good.vmstate }, 'INVALID_FILE'],
      [{ memory: join(dir, 'fifo') }, 'INVALID_FILE'],
      [{ memory: [...good.memory, writeSparse(join(dir, 'shorter'), 2, [])] }, 'INVALID_FILE'],
      [{ name: 'taken' }, 'ALREADY_EXISTS'],
      [{ signal: AbortSignal.abort() }, 'ABORTED'],
    ]) {
      await expect(store.snapshots.import({ ...good, ...change })).rejects.toMatchObject({ code });
    }
    for (const options of [
      undefined,
      {},
      { ...good, memory: [] },
      { ...good, nmae: 'x' },
      { archive: 7 },
      { ...good, archive: 'x' },
    ]) {
      await expect(store.snapshots.import(options)).rejects.toThrow(TypeError);
    }
    expect([keptFiles(store.dir), readdirSync(store.scratchDir)]).toEqual([before, []]);
  });

  test('an export holds the memory and every drive, as copies', async () => {
    const { store, snapshot, content } = await withSnapshot();
    const dir = join(tempDir(), 'out');
    const files = await store.snapshots.export('a', dir);
    expect(readdirSync(dir).sort()).toEqual(['data', 'memory', 'root', 'vmstate']);
    expect(readFileSync(files.vmstate)).toEqual(vmstateOf(snapshot.id));
    expect(sha256(readFileSync(files.memory))).toBe(content.memory);
    for (const name of ['root', 'data'])
      expect(sha256(readFileSync(files.drives[name]))).toBe(content.disks[name]);
    writeFileSync(files.drives.root, 'written by a VM');
    expect((await contentOf(store, 'a')).disks.root).toBe(content.disks.root);
  });

  test('an export never overwrites', async () => {
    const { store } = await withSnapshot();
    const dir = tempDir();
    writeFileSync(join(dir, 'file.tgz'), 'mine');
    for (const [path, format] of [
      [dir, 'firecracker'],
      [join(dir, 'file.tgz'), 'firecracker'],
      [join(dir, 'file.tgz'), undefined],
    ]) {
      await expect(store.snapshots.export('a', path, { format })).rejects.toMatchObject({
        code: 'ALREADY_EXISTS',
      });
    }
    await expect(store.snapshots.export('a', new PassThrough(), { format: 'firecracker' })).rejects.toThrow(
      TypeError,
    );
    mkdirSync(join(dir, 'empty'));
    await store.snapshots.export('a', join(dir, 'empty'));
    expect(readdirSync(dir).sort()).toEqual(['empty', 'file.tgz']);
    expect(readFileSync(join(dir, 'file.tgz'), 'utf8')).toBe('mine');
  });
});

describe('archives', () => {
  test('a stream carries a snapshot to another store, with its origin, name and metadata', async () => {
    const { store, snapshot, content } = await withSnapshot();
    const elsewhere = await testStore(tempDir(), { origin: { ...origin, kernel: '6.12' } });
    const pipe = new PassThrough();
    const [imported] = await Promise.all([
      elsewhere.snapshots.import({ archive: pipe }),
      store.snapshots.export('a', pipe),
    ]);
    expect(await imported.info()).toMatchObject({ name: 'a', origin, metadata: { reward: 1 } });
    expect(imported.state).toMatchObject({
      machine: { vcpus: 1 },
      vmstate: vmstateOf(snapshot.id),
      linked: {},
    });
    expect((await elsewhere.lineage.get('a')).details).toEqual({
      imported: 'archive',
      sourceId: snapshot.id,
    });
    expect(keptBytes(elsewhere.dir)).toBeLessThan(16 * page);
    expect(await contentOf(await reopen(elsewhere), 'a')).toEqual(content);
  });

  test('tar reads one, and it holds neither zeros nor hidden pages', async () => {
    const { store, content } = await withSnapshot();
    const path = join(tempDir(), 'a.tar.gz');
    await store.snapshots.export('a', path);
    expect(statSync(path).mode & 0o777).toBe(0o600);
    expect(execFileSync('tar', ['-tzf', path], { encoding: 'utf8' }).trim().split('\n')).toEqual([
      'manifest.json',
      'vmstate',
      'memory/0000000',
      'memory/0000003',
      'drives/root/0000002',
      'drives/data/0000000',
      'sha256',
    ]);
    expect(gunzipSync(readFileSync(path)).includes(Buffer.alloc(page, 0x5e))).toBe(false);

    await expect(store.snapshots.import({ archive: path })).rejects.toMatchObject({ code: 'ALREADY_EXISTS' });
    await expect(store.snapshots.import({ archive: path, name: 'b', maxBytes: page })).rejects.toMatchObject({
      code: 'RESOURCE_LIMIT',
    });
    await expect(store.snapshots.import({ archive: `${path}x` })).rejects.toMatchObject({
      code: 'FILE_NOT_FOUND',
    });
    const web = new Blob([readFileSync(path)]).stream();
    expect(await contentOf(store, await store.snapshots.import({ archive: web, name: 'b' }))).toEqual(
      content,
    );
  });

  const hasZstd = works('zstd', '--version');
  const repackings = [
    ['plain', 'tar -cf "$0" -C x .'],
    ['with gzip', 'tar -czf "$0" -C x .'],
    ['with zstd', 'tar -c -C x . | zstd -q -o "$0"'],
    [
      'with the manifest last',
      'cd x; find . -type f | sort -r | grep -v manifest | tar -cf "$0" -T - ./manifest.json',
    ],
    ['sorted by name', 'tar -cf "$0" --sort=name -C x .'],
    ['with its folder', 'tar -czf "$0" x'],
    ['in the pax format', 'tar -cf "$0" --format=posix --pax-option=comment=hello -C x .'],
    ['on macOS', 'echo a > x/.DS_Store; echo b > x/memory/._0000000; echo c > ._x; tar -czf "$0" ._x x'],
  ];
  for (const [how, command] of repackings) {
    const canRun = hasZstd || !command.includes('zstd');
    test.runIf(canRun)(`one that was repacked ${how} is imported${unless(canRun, 'no zstd')}`, async () => {
      const { store, content } = await withSnapshot();
      const cwd = tempDir();
      const archive = join(cwd, 'repacked');
      await store.snapshots.export('a', join(cwd, 'a.tgz'));
      execFileSync('sh', ['-ec', `mkdir x; tar -xf a.tgz -C x; ${command}`, archive], { cwd });
      const elsewhere = await testStore();
      const imported = await elsewhere.snapshots.import({ archive });
      expect(await imported.info()).toMatchObject({ name: 'a', metadata: { reward: 1 } });
      expect(await contentOf(elsewhere, imported)).toEqual(content);

      const trickle = createReadStream(archive, { highWaterMark: 500 });
      await elsewhere.snapshots.import({ archive: trickle, name: 'streamed' });
      expect(await contentOf(elsewhere, 'streamed')).toEqual(content);
      await expect(elsewhere.snapshots.import({ archive, name: 'b', maxBytes: page })).rejects.toMatchObject({
        code: 'RESOURCE_LIMIT',
      });
      truncateSync(archive, Math.floor(statSync(archive).size / 2));
      await expect(elsewhere.snapshots.import({ archive, name: 'b' })).rejects.toMatchObject({
        code: 'INVALID_FILE',
      });
    });
  }

  test.each([
    ['lost a piece', 'rm x/memory/0000003'],
    ['had a byte changed', 'printf x | dd of=x/drives/root/0000002 conv=notrunc status=none'],
  ])('a repacked one that %s is refused', async (_, harm) => {
    const { store } = await withSnapshot();
    const cwd = tempDir();
    await store.snapshots.export('a', join(cwd, 'a.tgz'));
    execFileSync('sh', ['-ec', `mkdir x; tar -xf a.tgz -C x; ${harm}; tar -cf b.tar -C x .`], { cwd });
    await expect(store.snapshots.import({ archive: join(cwd, 'b.tar'), name: 'b' })).rejects.toThrow(
      /checksum/,
    );
  });

  test('a stream that fails or stalls ends the call', async () => {
    const { store } = await withSnapshot();
    const failing = new Writable({ write: (_chunk, _encoding, done) => done(new Error('connection reset')) });
    await expect(store.snapshots.export('a', failing)).rejects.toThrow(/connection reset/);

    const nowhere = join(tempDir(), 'no', 'file');
    await expect(store.snapshots.export('a', createWriteStream(nowhere))).rejects.toMatchObject({
      code: 'FILE_NOT_FOUND',
    });
    await expect(store.snapshots.import({ archive: createReadStream(nowhere) })).rejects.toMatchObject({
      code: 'FILE_NOT_FOUND',
    });

    const controller = new AbortController();
    const stalled = () => new Writable({ write: () => controller.abort() });
    await expect(store.snapshots.export('a', stalled(), { signal: controller.signal })).rejects.toMatchObject(
      { code: 'ABORTED' },
    );

    const silent = new PassThrough();
    const pending = [store.snapshots.export('a', stalled()), store.snapshots.import({ archive: silent })];
    const settled = Promise.allSettled(pending);
    await store.snapshots.list();
    await store.close();
    expect((await settled).map(({ reason }) => reason.code)).toEqual(['CLOSED', 'CLOSED']);
    expect([existsSync(store.scratchDir), silent.destroyed]).toEqual([false, true]);
  });
});
