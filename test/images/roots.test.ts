import { execFileSync } from 'node:child_process';
import * as fs from 'node:fs';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import fc from 'fast-check';
import { describe, expect, test } from 'vitest';
import {
  build,
  checkFileSystem,
  debugfs,
  failure,
  listRoot,
  needing,
  pathsIn,
  readFromRoot,
  rootDirectory,
  scratch,
} from './harness.js';
import {
  compress,
  mtime,
  rootMark,
  rootTar,
  rootTarOfFiles,
  type TarEntry,
  tarOf,
  writeFiles,
} from './samples.js';

const oddNames = [
  'a b',
  '-rf',
  "it's",
  '"quoted"',
  'line\nbreak',
  '$(touch x)',
  '`id`',
  'back\\slash',
  'naïve 日本',
];
const raw = (text: string) => Buffer.from(text).toString('latin1');

const tars = await needing('a root from a tar', 'tar');
describe.skipIf(tars.skip)(tars.title, async () => {
  test('keeps owners, modes, links, devices and times', async () => {
    const longTarget = `/${'x'.repeat(200)}`;
    const files = await build(
      await rootTar([
        { name: 'bin/su', content: 'su', mode: 0o4755 },
        { name: 'bin/again', type: 'link', linkname: 'bin/su' },
        { name: 'bin/long', type: 'symlink', linkname: longTarget, uid: 5, gid: 6 },
        { name: 'home', type: 'directory', mode: 0o2500, uid: 100_000, gid: 200_000 },
        { name: 'home/secret', content: 'hidden', mode: 0o4000, uid: 1000, gid: 42 },
        { name: 'tmp', type: 'directory', mode: 0o1777 },
        { name: 'null', type: 'character-device', mode: 0o666, devmajor: 1, devminor: 3 },
        { name: 'disk', type: 'block-device', mode: 0o660, devmajor: 259, devminor: 300 },
        { name: 'pipe', type: 'fifo', mode: 0o600 },
      ]),
    );
    const root = await listRoot(files);
    expect(root).toMatchObject({
      bin: { mode: '40755', uid: 0, gid: 0 },
      'bin/su': { mode: '104755', uid: 0, gid: 0 },
      'bin/again': root['bin/su'],
      'bin/long': { mode: '120777', uid: 5, gid: 6 },
      home: { mode: '42500', uid: 100_000, gid: 200_000 },
      'home/secret': { mode: '104000', uid: 1000, gid: 42 },
      tmp: { mode: '41777' },
      null: { mode: '20666' },
      disk: { mode: '60660' },
      pipe: { mode: '10600' },
    });
    expect(await readFromRoot(files, 'home/secret')).toBe('hidden');
    expect(await readFromRoot(files, 'bin/long')).toBe(longTarget);
    expect(await debugfs(files.root, 'stat null')).toContain('number: 01:03');
    expect(await debugfs(files.root, 'stat disk')).toContain('number: 259:300');
    expect(await debugfs(files.root, 'stat home')).toContain(
      `mtime: 0x${(mtime.getTime() / 1000).toString(16)}`,
    );
    expect(files.config).toEqual({ env: [], workdir: '/', user: 'root' });
  });

  for (const command of ['gzip', 'bzip2', 'xz', 'zstd', 'pzstd -q', 'lz4']) {
    const { title, skip } = await needing(`may be compressed with ${command}`, command.split(' ')[0]);
    test.skipIf(skip)(title, async () => {
      const files = await build(compress(command, await rootTarOfFiles({ greeting: 'hello' })));
      expect(await readFromRoot(files, 'greeting')).toBe('hello');
    });
  }

  test('is not taken for a compressed file because of its first name', async () => {
    expect(await pathsIn(await build(await rootTarOfFiles({ BZh9: '' })))).toContain('BZh9');
  });

  test.for(['gnu', 'pax'])('keeps odd and long names in the %s format', async (format) => {
    const names = [...oddNames, 'é'.repeat(120), '.wh.no-whiteout'];
    const dir = rootDirectory(Object.fromEntries(names.map((name) => [name, name])));
    const files = await build(execFileSync('tar', ['-c', `--format=${format}`, '.'], { cwd: dir }));
    expect(await pathsIn(files)).toEqual([...names.map(raw), 'etc'].sort());
  });

  test('sizes the file system for many small files', async () => {
    const entries = Array.from({ length: 1500 }, (_, index) => ({
      name: `${index % 5}/${String(index).padEnd(90, 'x')}`,
      content: 'x',
    }));
    const files = await build(await rootTar(entries));
    expect(await pathsIn(files)).toHaveLength(1500 + 5 + 1);
    expect(fs.statSync(files.root).size % 2 ** 21).toBe(0);
  });

  test('is refused when it is cut short, empty or something else', async () => {
    const whole = await rootTarOfFiles({ a: 'x'.repeat(2000), b: 'y' });
    const betweenEntries = whole.subarray(0, 512 + 2048);
    for (const bytes of [
      whole.subarray(0, 1000),
      betweenEntries,
      Buffer.alloc(0),
      Buffer.alloc(4096, 'PK'),
    ]) {
      await expect(build(bytes)).rejects.toMatchObject(failure('INVALID_FILE', 'not a complete tar'));
    }
    const cut = compress('gzip', whole).subarray(0, -10);
    await expect(build(cut)).rejects.toMatchObject(failure('INVALID_FILE', 'damaged or cut short'));
    await expect(build(await tarOf([]))).rejects.toMatchObject(failure('INVALID_FILE', 'is empty'));
  });

  test("reads sparse entries in the pax format, and refuses GNU's", async () => {
    const cwd = rootDirectory({ holes: 'start' });
    fs.truncateSync(join(cwd, 'holes'), 300_000);
    fs.appendFileSync(join(cwd, 'holes'), 'end');
    const archive = (format: string) =>
      execFileSync('tar', ['-cS', `--format=${format}`, 'holes', rootMark], { cwd });
    expect(archive('pax').length).toBeLessThan(100_000);
    const read = await readFromRoot(await build(archive('pax')), 'holes');
    expect(read === fs.readFileSync(join(cwd, 'holes'), 'latin1')).toBe(true);
    await expect(build(archive('gnu'))).rejects.toMatchObject(failure('INVALID_FILE', '--sparse'));
  });

  test("keeps extended attributes, except labels and overlay's own", async () => {
    const names = ['user.note', 'trusted.mark', 'trusted.overlay.opaque', 'security.selinux'];
    const pax = Object.fromEntries(names.map((name) => [`SCHILY.xattr.${name}`, 'y']));
    const files = await build(await rootTar([{ name: 'dir', type: 'directory', pax }]));
    await checkFileSystem(files.root);
    const listed = (await debugfs(files.root, 'ea_list dir')).match(/\S+ \(1\) = "y"/g);
    expect(listed).toEqual(['user.note (1) = "y"', 'trusted.mark (1) = "y"']);
    const tooMuch = await rootTar([{ name: 'a', pax: { 'SCHILY.xattr.user.a': 'x'.repeat(5000) } }]);
    await expect(build(tooMuch)).rejects.toMatchObject(failure('INVALID_FILE', 'extended attributes'));
  });

  test('is refused as soon as an entry claims an absurd size', async () => {
    const archive = await rootTar([{ name: 'huge', pax: { size: String(2 ** 50) } }]);
    await expect(build(archive)).rejects.toMatchObject(failure('RESOURCE_LIMIT', 'raise maxRootMiB'));
  });

  test('is refused when it unpacks to more than maxRootMiB', async () => {
    const archive = compress(
      'gzip',
      await rootTarOfFiles({ a: Buffer.alloc(2 ** 20), b: Buffer.alloc(2 ** 20) }),
    );
    await expect(build(archive, { maxRootMiB: 1 })).rejects.toMatchObject(failure('RESOURCE_LIMIT', '1 MiB'));
  });
});

const escapes = await needing('an image that points outside its root');
describe.skipIf(escapes.skip)(escapes.title, () => {
  test('has its absolute paths and links resolved inside the root', async () => {
    const outside = writeFiles(scratch(), { victim: 'intact' });
    const files = await build(
      await rootTar([
        { name: `${outside}/absolute`, content: 'x' },
        { name: 'link', type: 'symlink', linkname: outside },
        { name: 'link/victim', content: 'x' },
        { name: 'up', type: 'symlink', linkname: '../'.repeat(20) },
        { name: `up${outside}/relative`, content: 'x' },
        { name: 'replaced', type: 'symlink', linkname: join(outside, 'victim') },
        { name: 'replaced', content: 'x' },
        { name: 'etc', type: 'symlink', linkname: outside },
      ]),
    );
    expect(fs.readdirSync(outside)).toEqual(['victim']);
    expect(fs.readFileSync(join(outside, 'victim'), 'utf8')).toBe('intact');
    const inside = ['absolute', 'victim', 'relative', 'vmfork/image.json'].map((name) =>
      join(outside, name).slice(1),
    );
    expect(await pathsIn(files)).toEqual(expect.arrayContaining(inside));
  });

  test.for<[string, TarEntry[]]>([
    ['points outside the root', [{ name: 'a/../../b' }]],
    ['hard link that points outside', [{ name: 'a', type: 'link', linkname: '../b' }]],
    ['hard link to no file in the image', [{ name: 'a', type: 'link', linkname: process.execPath }]],
    ['loop of symbolic links', [{ name: 'a', type: 'symlink', linkname: 'a' }, { name: 'a/b' }]],
    ['not a directory', [{ name: 'a' }, { name: 'a/b' }]],
    ['would replace the directory', [{ name: '.', type: 'symlink', linkname: '/' }]],
    ['too long a name', [{ name: 'x'.repeat(256) }]],
    ['too long a name', [{ name: `${'x/'.repeat(5000)}x` }]],
    ['impossible owner', [{ name: 'a', pax: { uid: '-1' } }]],
  ])('is refused when an entry %s', async ([problem, entries]) => {
    await expect(build(await rootTar(entries))).rejects.toMatchObject(failure('INVALID_FILE', problem));
  });

  test('writes nothing beside its output, whatever its paths and links', async () => {
    const path = fc
      .array(fc.constantFrom('a', 'b', 'victim', '..', '.'), { minLength: 1, maxLength: 3 })
      .map((names) => names.join('/'));
    const parent = writeFiles(scratch(), { victim: 'intact' });
    const linkname = fc.oneof(path, fc.constantFrom(parent, '../../..', join(parent, 'victim')));
    const type = fc.constantFrom('file', 'directory', 'symlink');
    const name = fc.oneof({ arbitrary: fc.constantFrom('a', 'b', 'a/victim', 'b/a'), weight: 4 }, path);
    const entries = fc.array(fc.record({ name, type, linkname }), { minLength: 2, maxLength: 4 });
    let built = 0;
    const property = fc.asyncProperty(entries, async (list) => {
      const dir = join(parent, 'out');
      await build(await rootTar(list), { dir }).then(
        () => built++,
        (error) => expect(error.code).toBe('INVALID_FILE'),
      );
      fs.rmSync(dir, { recursive: true, force: true });
      expect(fs.readdirSync(parent)).toEqual(['victim']);
      expect(fs.readFileSync(join(parent, 'victim'), 'utf8')).toBe('intact');
    });
    await fc.assert(property, { seed: 5, numRuns: 25 });
    expect(built).toBeGreaterThan(5);
  });
});

const directories = await needing('a root from a directory');
describe.skipIf(directories.skip)(directories.title, () => {
  test('keeps owners, modes, links and odd names, and leaves the directory alone', async () => {
    const outside = writeFiles(scratch(), { private: 'host' });
    const dir = rootDirectory(Object.fromEntries([...oddNames, 'bin/su'].map((name) => [name, 'x'])));
    fs.writeFileSync(Buffer.concat([Buffer.from(`${dir}/`), Buffer.from('caf\xe9', 'latin1')]), '');
    if (process.getuid?.() === 0) fs.chownSync(join(dir, 'bin/su'), 1234, 5678);
    fs.chmodSync(join(dir, 'bin/su'), 0o4511);
    fs.linkSync(join(dir, 'bin/su'), join(dir, 'again'));
    fs.symlinkSync(outside, join(dir, 'out'));
    const before = fs.statSync(join(dir, 'bin/su'));

    const files = await build(dir);
    const root = await listRoot(files);
    const others = ['caf\xe9', 'bin', 'bin/su', 'again', 'out', 'etc'];
    expect(Object.keys(root).sort()).toEqual([...oddNames.map(raw), ...others].sort());
    expect(root['bin/su']).toMatchObject({ mode: '104511', uid: before.uid, gid: before.gid });
    expect(root.again).toEqual(root['bin/su']);
    expect(root.out.mode).toBe('120777');
    expect(fs.statSync(join(dir, 'bin/su')).ctimeMs).toBe(before.ctimeMs);
    expect(fs.existsSync(join(dir, 'etc'))).toBe(false);
  });

  test.for(['', '\ufeff'])('takes its defaults from /etc/vmfork/image.json (prefix %j)', async (prefix) => {
    const config = { env: ['A=1'], workdir: '/srv', user: 'app' };
    const dir = writeFiles(scratch(), { 'etc/vmfork/image.json': prefix + JSON.stringify(config) });
    expect((await build(dir)).config).toEqual(config);
  });

  test.for(['{', '[]', '{"env":{"A":"1"}}'])('is refused when that file holds %s', async (text) => {
    const dir = writeFiles(scratch(), { 'etc/vmfork/image.json': text });
    await expect(build(dir)).rejects.toMatchObject(failure('INVALID_FILE', 'image.json'));
  });

  test('holds a file of over 4 GiB, whose holes take no room', async () => {
    const dir = rootDirectory({ large: '' });
    const blocks = 2 ** 20 + 5;
    fs.truncateSync(join(dir, 'large'), blocks * 4096);
    fs.appendFileSync(join(dir, 'large'), 'the end');
    const { root } = await build(dir);
    await checkFileSystem(root);
    expect(await debugfs(root, 'stat large')).toContain(`Size: ${blocks * 4096 + 7}`);
    const offset = 4096 * Number(await debugfs(root, `bmap large ${blocks}`));
    expect(await text(fs.createReadStream(root, { start: offset, end: offset + 6 }))).toBe('the end');
    expect(fs.statSync(root).blocks * 512).toBeLessThan(2 ** 20);
  });

  test('is refused when a sparse file in it is absurdly large', async () => {
    const dir = rootDirectory({ huge: '' });
    fs.truncateSync(join(dir, 'huge'), 2 ** 40);
    await expect(build(dir)).rejects.toMatchObject(failure('RESOURCE_LIMIT', 'maxRootMiB'));
  });
});
