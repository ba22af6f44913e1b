import { execFileSync } from 'node:child_process';
import { chmodSync, readdirSync, readFileSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { type BootFilesOptions, makeOverlayDisk } from '#lib/images/index.js';
import { build, checkFileSystem, debugfs, failure, listRoot, needing, saved, scratch } from './harness.js';
import { builtIn, rootTar, rootTarOfFiles, vmlinux, writeFiles } from './samples.js';

const root = await rootTarOfFiles({ file: '' });

const { title, skip } = await needing('prepareBootFiles');
describe.skipIf(skip)(title, () => {
  test('leaves three files, and never replaces them', async () => {
    const dir = scratch();
    const results = await Promise.allSettled([build(root, { dir }), build(root, { dir })]);
    const refused = results.filter((result) => result.status === 'rejected');
    expect(refused).toMatchObject([{ reason: { code: 'ALREADY_EXISTS' } }]);
    await expect(build(root, { dir })).rejects.toMatchObject(failure('ALREADY_EXISTS', 'use another dir'));
    expect(readdirSync(dir).sort()).toEqual(['initrd.cpio', 'root.ext4', 'vmlinux']);
  });

  test.for(['kernel', 'unpack', 'filesystem'])('leaves nothing when aborted at the step %s', async (last) => {
    const parent = scratch();
    const controller = new AbortController();
    const building = build(root, {
      dir: join(parent, 'new/out'),
      signal: controller.signal,
      onProgress: ({ step }) => step === last && controller.abort(),
    });
    await expect(building).rejects.toMatchObject({ code: 'ABORTED' });
    expect(readdirSync(parent)).toEqual([]);
  });

  test.for(['rootfs', 'images/rootfs.tar', 'app:1.tar.gz'])(
    'does not take %s for a reference',
    async (from) => {
      await expect(build(from)).rejects.toMatchObject(failure('FILE_NOT_FOUND', 'does not exist'));
    },
  );

  test('refuses to write into the directory that it reads', async () => {
    const from = writeFiles(scratch(), { file: '' });
    await expect(build(from, { dir: join(from, 'out') })).rejects.toThrow(RangeError);
  });

  test.for<[object, ErrorConstructor]>([
    [{ from: '' }, TypeError],
    [{ from: 'docker://--help' }, TypeError],
    [{ kernal: 'vmlinux' }, TypeError],
    [{ onProgress: true }, TypeError],
    [{ tag: 3 }, TypeError],
    [{ from: '127.0.0.1:1/app:1', tag: 'app:2' }, TypeError],
    [{ extraModules: 'fuse' }, TypeError],
    [{ extraModules: ['fuse,tun'] }, RangeError],
    [{ root: 'nfs' }, RangeError],
    [{ maxRootMiB: 0 }, RangeError],
  ])('refuses the options %j', async ([options, type]) => {
    await expect(build(root, options as BootFilesOptions)).rejects.toThrow(type);
  });

  const isRoot = process.getuid?.() === 0;
  const reason = isRoot ? '' : ' (skipped: every other test already runs as one)';
  test.skipIf(!isRoot)(`keeps owners and devices for an ordinary user${reason}`, async () => {
    const archive = await rootTar([
      { name: 'locked', type: 'directory', mode: 0o500, uid: 7, gid: 8 },
      { name: 'locked/su', content: 'x', mode: 0o4111 },
      { name: 'null', type: 'character-device', mode: 0o666, devmajor: 1, devminor: 3 },
    ]);
    const cwd = writeFiles(scratch(), { 'root.tar': archive, kernel: vmlinux(builtIn.boot), agent: '' });
    chmodSync(cwd, 0o777);
    const script = `
      const { prepareBootFiles } = await import(process.argv[1]);
      process.setgroups([]);
      process.setgid(65534);
      process.setuid(65534);
      const files = await prepareBootFiles({ from: 'root.tar', kernel: 'kernel', agent: 'agent', dir: 'out' });
      console.log(JSON.stringify(files));`;
    const library = new URL('../../dist/images/index.js', import.meta.url).href;
    const output = execFileSync(process.execPath, ['--input-type=module', '-e', script, library], { cwd });
    const files = JSON.parse(output.toString());
    expect(statSync(files.root).uid).toBe(65534);
    expect(await listRoot(files)).toMatchObject({
      locked: { mode: '40500', uid: 7, gid: 8 },
      'locked/su': { mode: '104111', uid: 0, gid: 0 },
      null: { mode: '20666', uid: 0 },
    });
  });
});

const disks = await needing('makeOverlayDisk');
describe.skipIf(disks.skip)(disks.title, () => {
  test('makes a sound file system that takes little space', async () => {
    const disk = join(scratch(), '-disk');
    await makeOverlayDisk(disk, 32_768);
    await checkFileSystem(disk);
    const { size, blocks } = statSync(disk);
    expect(size).toBe(2 ** 35);
    expect(blocks * 512).toBeLessThan(2 ** 20);
    const summary = await debugfs(disk, 'stats -h');
    expect(summary).toMatch(/^Reserved block count: +0$.*^Block size: +4096$/ms);
    expect(summary).not.toContain('has_journal');
  });

  test('never overwrites a file', async () => {
    const path = saved('precious');
    await expect(makeOverlayDisk(path, 16)).rejects.toMatchObject({ code: 'ALREADY_EXISTS' });
    expect(readFileSync(path, 'utf8')).toBe('precious');
  });
});
