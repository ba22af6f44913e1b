// Extended attributes, access lists and times, from each kind of source.
import { spawnSync } from 'node:child_process';
import { linkSync, utimesSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { build, checkFileSystem, debugfs, failure, listRoot, needing, scratch } from './harness.js';
import { dockerSave, rootTar, tarOf, writeFiles } from './samples.js';

const withRecords = async (pax: Record<string, string>) =>
  build(await rootTar([{ name: 'file', mode: 0o640, pax }]));
const netRaw = `01 00 00 02 00 20${' 00'.repeat(14)}`;

const { title, skip } = await needing('an entry', 'tar');
describe.skipIf(skip)(title, () => {
  test("keeps a layer's file capabilities", async () => {
    const value = Buffer.from(netRaw.replaceAll(' ', ''), 'hex').toString('latin1');
    const layers = [await tarOf([{ name: 'ping', pax: { 'SCHILY.xattr.security.capability': value } }])];
    const { root } = await build(await dockerSave({ layers }));
    expect(await debugfs(root, 'ea_list ping')).toContain(`security.capability (20) = ${netRaw}`);
  });

  test("keeps bsdtar's attributes, and names that a tar escapes", async () => {
    const { root } = await withRecords({
      'LIBARCHIVE.xattr.user.bytes': '/wD+',
      'LIBARCHIVE.xattr.user.a%20b': 'eA',
      'SCHILY.xattr.user.a%20b': 'x',
      'SCHILY.xattr.user.c%3Dd': 'y',
      'LIBARCHIVE.xattr.com.apple.provenance': 'eA',
    });
    expect((await debugfs(root, 'ea_list file')).match(/user\..*\S/g)).toEqual([
      'user.a b (1) = "x"',
      'user.c=d (1) = "y"',
      'user.bytes (3) = ff 00 fe',
    ]);
    await expect(withRecords({ 'LIBARCHIVE.xattr.user.a': '*' })).rejects.toMatchObject(
      failure('INVALID_FILE', 'damaged extended attribute'),
    );
  });

  test('keeps an access list that is text, unless it has names without ids', async () => {
    const files = await withRecords({
      'SCHILY.acl.access': 'user::rw-,group::r--,other::---,user:app:rwx:7,mask::rwx',
    });
    expect((await listRoot(files)).file.mode).toBe('100670');
    expect(await debugfs(files.root, 'ea_get -r -x file system.posix_acl_access')).toContain(
      '01 00 00 00 01 00 06 00 02 00 07 00 07 00 00 00 04 00 04 00 10 00 07 00 20 00 00 00',
    );
    await expect(withRecords({ 'SCHILY.acl.access': 'user::rw-\ngroup:adm:r--\n' })).rejects.toMatchObject(
      failure('INVALID_FILE', '--xattrs'),
    );
  });

  test("keeps a directory source's attributes", async (context) => {
    const dir = writeFiles(scratch(), { 'wrapper/bin/sh': '', 'wrapper/-é\n\\t/file': 'data' });
    linkSync(join(dir, 'wrapper/-é\n\\t/file'), join(dir, 'wrapper/twin'));
    const script = "import os, sys\nfor path in sys.argv[1:]: os.setxattr(path, 'user.note', b'\\xff\\0')";
    const { status } = spawnSync('python3', ['-c', script, 'wrapper/twin', 'wrapper/bin'], { cwd: dir });
    context.skip(status !== 0, 'the temporary directory takes no extended attributes');
    const { root } = await build(dir);
    for (const path of ['twin', 'bin'])
      expect(await debugfs(root, `ea_list ${path}`)).toContain('user.note (2) = ff 00');
    expect(await debugfs(root, 'ea_list bin/sh')).not.toContain('user.note');
  });

  /** The seconds as an inode has them, and four times the nanoseconds plus the epoch. */
  const stored = (low: number, extra: number) =>
    `mtime: 0x${[low >>> 0, extra].map((word) => word.toString(16).padStart(8, '0')).join(':')}`;

  test.for([
    ['1580608922.123456789', stored(1580608922, 4 * 123456000)],
    ['1580608922.999999999', stored(1580608922, 4 * 999999000)],
    ['4102444800.5', stored(4102444800, 4 * 500000000 + 1)],
    ['-0.25', stored(-1, 4 * 750000000)],
    ['99999999999999', stored(2 ** 31 - 1, 3)],
  ])('keeps the time %s as nearly as it can', async ([mtime, expected]) => {
    const { root } = await withRecords({ mtime });
    await checkFileSystem(root);
    expect(await debugfs(root, 'stat file')).toContain(expected);
  });

  test('keeps its time from a directory, and is refused for a time that is no number', async () => {
    const dir = writeFiles(scratch(), { 'bin/sh': '' });
    utimesSync(join(dir, 'bin/sh'), 0, 1580608922.25);
    expect(await debugfs((await build(dir)).root, 'stat bin/sh')).toContain(
      stored(1580608922, 4 * 250000000),
    );
    await expect(withRecords({ mtime: 'noon' })).rejects.toMatchObject(
      failure('INVALID_FILE', 'impossible time'),
    );
  });
});
