import { createReadStream, statSync } from 'node:fs';
import { chmod, mkdtemp, readdir, readFile, rm, symlink, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { expect, onTestFinished, test } from 'vitest';
import { awkwardNames, digest, eventually, seededBytes, startAgent } from './setup.js';

const body = 256 * 1024;
const hasSecondFileSystem = ![undefined, statSync(tmpdir()).dev].includes(
  statSync('/dev/shm', { throwIfNoEntry: false })?.dev,
);

test('writes every kind of data, and reads every format', async () => {
  const { files, work } = await startAgent();
  const text = '\uFEFFhé🙂';
  const bytes = new TextEncoder().encode(text);
  const blob = new Blob([bytes]);
  const view = new DataView(Uint8Array.of(9, ...bytes, 9).buffer, 1, bytes.length);
  const kinds = [text, bytes, bytes.buffer, view, blob, blob.stream(), Readable.from([...text])];
  const written = await files.write(kinds.map((data, index) => ({ path: `a/b/${index}`, data })));
  expect(written[6]).toEqual({ name: '6', type: 'file', path: join(work, 'a/b/6') });
  for (const { path } of written) expect(await readFile(path, 'utf8')).toBe(text);

  expect(await files.read('a/b/0')).toBe(text);
  expect(await files.read('a/b/0', { format: 'bytes' })).toStrictEqual(bytes);
  expect(await (await files.read('a/b/0', { format: 'blob' })).arrayBuffer()).toEqual(bytes.buffer);
  expect(await buffer(await files.read('a/b/0', { format: 'stream' }))).toEqual(Buffer.from(text));
  expect(await files.read('/proc/self/comm')).toBe('vmfork-agent\n');
});

test.each([3 * body + 7, body + 1, body, body - 1, 0])('moves %i bytes both ways', async (length) => {
  const { files, work } = await startAgent();
  const bytes = seededBytes(length, length);
  await writeFile(join(work, 'file'), Buffer.alloc(length + 10));
  await files.write('file', bytes);
  await files.write('copy', createReadStream(join(work, 'file'), { highWaterMark: 50_000 }));
  expect(digest(await readFile(join(work, 'copy')))).toBe(digest(bytes));
  expect(digest(await files.read('file', { format: 'bytes' }))).toBe(digest(bytes));
  expect(digest(await buffer(await files.read('file', { format: 'stream' })))).toBe(digest(bytes));
});

test('keeps awkward names as text', async () => {
  const { files, work } = await startAgent();
  for (const name of awkwardNames) {
    expect([await files.makeDir(name), await files.makeDir(name)]).toEqual([true, false]);
    await files.write(`${name}/file`, name);
    expect(await files.rename(`${name}/file`, `${name}/${name}`)).toMatchObject({ name });
    expect(await readFile(join(work, name, name), 'utf8')).toBe(name);
  }
  expect((await files.list('.')).map(({ name }) => name)).toEqual(awkwardNames.toSorted());
  for (const name of awkwardNames) await files.remove(name);
  expect(await readdir(work)).toEqual([]);
});

test('describes entries to a depth, and neither lists nor removes through links', async () => {
  const { files, work } = await startAgent();
  await files.write('kept/file', 'abc');
  await files.write('top/a/b/c', '');
  await chmod(join(work, 'kept/file'), 0o751);
  await symlink('../kept', join(work, 'top/link'));
  await symlink('nowhere', join(work, 'top/loose'));
  const paths = async (depth) =>
    (await files.list('top', { depth })).map(({ path }) => path.slice(work.length));
  expect(await paths()).toEqual(['/top/a', '/top/link', '/top/loose']);
  expect(await paths(2)).toEqual(['/top/a', '/top/a/b', '/top/link', '/top/loose']);
  expect(await files.getInfo('top/link')).toMatchObject({ type: 'dir', symlinkTarget: '../kept' });
  expect(await files.getInfo('top/../kept/./file')).toMatchObject({
    path: join(work, 'kept/file'),
    type: 'file',
    size: 3,
    mode: 0o751,
    permissions: '-rwxr-x--x',
    modifiedTime: new Date(Number(statSync(join(work, 'kept/file'), { bigint: true }).mtimeMs)),
  });
  const exists = (paths) => Promise.all(paths.map((path) => files.exists(path)));
  expect(await exists(['top/loose', 'none', 'kept/file/x'])).toEqual([true, false, false]);
  for (const path of ['top/link/', 'top', 'top']) await files.remove(path);
  expect(await exists(['top', 'kept/file'])).toEqual([false, true]);
});

test('serves many requests at once, and a list longer than a frame', async () => {
  const { files } = await startAgent();
  const names = Array.from({ length: 900 }, (_, index) => String(index).padStart(200, '0'));
  await Promise.all(names.map((name) => files.write(name, name)));
  expect((await files.list('.')).map(({ name }) => name)).toEqual(names);
  expect(await Promise.all(names.map((name) => files.read(name)))).toEqual(names);
});

test.skipIf(!hasSecondFileSystem)('renames between file systems (needs /dev/shm)', async () => {
  const { files, work } = await startAgent();
  const other = await mkdtemp('/dev/shm/vmfork-agent-');
  onTestFinished(() => rm(other, { recursive: true }));
  await files.write('tree/sub/file', 'moved');
  await chmod(join(work, 'tree/sub/file'), 0o750);
  await symlink('sub/file', join(work, 'tree/link'));
  await files.write(`${other}/taken/file`, '');
  await expect(files.rename('tree', `${other}/taken`)).rejects.toMatchObject({ systemCode: 'ENOTEMPTY' });
  await files.rename('tree', `${other}/new/tree`);
  expect(await files.read(`${other}/new/tree/link`)).toBe('moved');
  expect(await files.getInfo(`${other}/new/tree/sub/file`)).toMatchObject({ mode: 0o750 });
  expect([await readdir(work), await readdir(other)]).toEqual([[], ['new', 'taken']]);
});

test('gives typed errors, and loses nothing by them', async () => {
  const { files, commands, work } = await startAgent();
  await files.write('file', 'precious');
  await commands.run(['mkfifo', 'fifo']);
  const broken = () => createReadStream(join(work, 'none'));
  for (const [code, attempt] of [
    ['FILE_NOT_FOUND', () => files.read('none')],
    ['FILE_NOT_FOUND', () => files.read('none', { format: 'stream' })],
    ['FILE_NOT_FOUND', () => files.list('file')],
    ['FILE_NOT_FOUND', () => files.rename('none', 'new/name')],
    ['FILE_NOT_FOUND', () => files.write('file/below', '')],
    ['ALREADY_EXISTS', () => files.makeDir('file')],
    ['INVALID_FILE', () => files.read('.')],
    ['INVALID_FILE', () => files.read('fifo')],
    ['INVALID_FILE', () => files.write('fifo', '')],
    ['RESOURCE_LIMIT', () => files.read('file', { maxReadBytes: 7 })],
    ['ABORTED', () => files.write('file', '', { signal: AbortSignal.abort() })],
    ['ENOENT', () => files.write([1, 2].map(() => ({ path: 'file', data: broken() })))],
  ]) {
    await expect(attempt(), String(attempt)).rejects.toMatchObject({ code });
  }
  for (const data of [undefined, null, 5, ['a'], Readable.from([{}])]) {
    await expect(files.write('file', data)).rejects.toThrow(TypeError);
  }
  await expect(files.read('a\0b')).rejects.toThrow(TypeError);
  await expect(files.list('.', { depth: 0 })).rejects.toThrow(RangeError);
  expect(await files.read('file', { maxReadBytes: 8 })).toBe('precious');
  expect(await readdir(work)).toEqual(['fifo', 'file']);
});

test.each([5, 3 * body])('overwrites a file with %i bytes, and it stays the same file', async (length) => {
  const { files, commands, work } = await startAgent();
  await files.write('file', seededBytes('old', 2 * body));
  await commands.run('chmod 750 file; ln file twin; ln -s file link');
  const bytes = seededBytes('new', length);
  await files.write('link', bytes);
  expect(digest(await files.read('twin', { format: 'bytes' }))).toBe(digest(bytes));
  expect(await files.getInfo('file')).toMatchObject({ mode: 0o750, size: length });
  expect(await readdir(work)).toEqual(['file', 'link', 'twin']);
});

test('keeps the old file when a write breaks off', async () => {
  const { files, work } = await startAgent();
  await files.write('file', 'precious');
  async function* breaking() {
    yield Buffer.alloc(3 * body);
    throw new Error('broken');
  }
  await expect(files.write('file', Readable.from(breaking()))).rejects.toThrow('broken');
  expect([await files.read('file'), await readdir(work)]).toEqual(['precious', ['file']]);
});

test('streams with little memory, and closes what is given up', async () => {
  const { files, client, agent, work } = await startAgent();
  const descriptors = async () => (await readdir(`/proc/${agent.pid}/fd`)).length;
  const peakKiB = async () => Number(/VmHWM:\s*(\d+)/.exec(await files.read('/proc/self/status'))[1]);
  await client.ping();
  const [idle, before] = [await descriptors(), await peakKiB()];
  const mebibyte = Buffer.alloc(2 ** 20);
  await files.write('big', Readable.from(Array(64).fill(mebibyte)));
  let length = 0;
  for await (const chunk of await files.read('big', { format: 'stream' })) length += chunk.length;
  expect(length).toBe(64 * 2 ** 20);
  // A sanitizer keeps freed memory aside.
  if (!process.env.VMFORK_NATIVE_DIR) expect((await peakKiB()) - before).toBeLessThan(8192);

  await (await files.read('big', { format: 'stream' })).cancel();
  await expect(files.read('big', { maxReadBytes: 1 })).rejects.toMatchObject({ code: 'RESOURCE_LIMIT' });
  const controller = new AbortController();
  const stalled = new Readable({ read() {} });
  stalled.push(mebibyte);
  const writing = files.write('partial', stalled, { signal: controller.signal });
  await eventually(() => readdir(work)).toContain('partial');
  controller.abort();
  await expect(writing).rejects.toMatchObject({ code: 'ABORTED' });
  expect(stalled.destroyed).toBe(true);
  await eventually(descriptors).toBe(idle);
});

test('a write replaces the metadata, which descriptions show, and a refused one changes nothing', async () => {
  const { files, commands, work } = await startAgent();
  const metadata = { author: 'a = "b"', empty: '' };
  expect(await files.write('a', seededBytes(3 * body, 1), { metadata })).toMatchObject({ metadata });
  expect(await files.rename('a', 'b')).toMatchObject({ metadata });
  expect(await files.write('b', 'new', { metadata: { one: '1' } })).toMatchObject({ metadata: { one: '1' } });

  const set = 'import os; os.setxattr("b", "user.e2b.two", b"2"); os.setxattr("b", "user.other", b"3")';
  await commands.run(['python3', '-c', set], { cwd: work });
  for (const bad of [{ 'a b': '' }, { '': '' }, { a: 'é' }, { a: 'b'.repeat(4087) }, { a: 1 }, []]) {
    await expect(files.write('b', 'lost', { metadata: bad })).rejects.toThrow(/metadata/);
  }
  expect((await files.list('.')).find(({ name }) => name === 'b').metadata).toEqual({ one: '1', two: '2' });
  expect(await files.read('b')).toBe('new');

  await files.write('b', '');
  expect(await files.getInfo('b')).not.toHaveProperty('metadata');
  const { stdout } = await commands.run(['python3', '-c', 'import os; print(os.listxattr("b"))'], {
    cwd: work,
  });
  expect(stdout).toContain('user.other');
});
