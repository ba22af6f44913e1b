// COPY, ADD, WORKDIR and the context.
import * as fs from 'node:fs';
import { join } from 'node:path';
import { gzipSync } from 'node:zlib';
import { describe, expect, test } from 'vitest';
import { buildProject, listing, pathsOf, project, rootMark, textOf } from './dockerfiles.js';
import { debugfs, failure, needing, saved } from './harness.js';
import { listOverlay } from './overlay.js';
import { type Files, type TarEntry, tarOf } from './samples.js';

const base = await tarOf([
  rootMark,
  { name: 'etc/passwd', content: 'root:x:0:0::/:\napp:x:10:20::/:\n' },
  { name: 'etc/group', content: 'staff:x:50:\n' },
  { name: 'usr/bin', type: 'directory', mode: 0o711, uid: 3 },
  { name: 'bin', type: 'symlink', linkname: '../usr/bin' },
]);
const baseListing = ['etc/passwd', 'etc/group', 'usr', 'usr/bin', 'bin'];

/** Modes are set here, because they would depend on the umask. */
function onBase(steps: string, files: Files = {}): string {
  const dir = project(`FROM ./base.tar\n${steps}`, { ...files, 'base.tar': base });
  for (const name of fs.readdirSync(dir, { recursive: true }) as string[]) {
    fs.chmodSync(join(dir, name), fs.statSync(join(dir, name)).isDirectory() ? 0o750 : 0o640);
  }
  return dir;
}

async function added(dir: string): Promise<Record<string, string>> {
  const entries = Object.entries(await listing(await buildProject(dir)));
  return Object.fromEntries(entries.filter(([path]) => !baseListing.includes(path)));
}

const copying = await needing('copying');
describe.skipIf(copying.skip)(copying.title, () => {
  const files = { 'a.txt': 'a', 'b.txt': 'b', '.c.txt': 'c', 'd/e/f': 'f', 'x y': 'z' };

  test.for<[string, string[]]>([
    ['COPY a.txt /n', ['n']],
    ['COPY a.txt /n/', ['n', 'n/a.txt']],
    ['COPY a.txt /usr', ['usr/a.txt']],
    ['COPY d /n', ['n', 'n/e', 'n/e/f']],
    ['COPY *.txt none* /n/.', ['n', 'n/.c.txt', 'n/a.txt', 'n/b.txt']],
    ['COPY [a-b].txt ?/*/f d/* /', ['a.txt', 'b.txt', 'f']],
    ['COPY ["x y", "/n m/"]', ['n m', 'n m/x y']],
    ['WORKDIR /w\nARG N=a\nCOPY ../../$N.txt .\nCOPY /b.txt ../n', ['n', 'w', 'w/a.txt']],
    [
      'COPY a.txt /bin\nCOPY d /bin/\nWORKDIR /bin/w',
      ['usr/bin/a.txt', 'usr/bin/e', 'usr/bin/e/f', 'usr/bin/w'],
    ],
  ])('%j', async ([steps, expected]) => {
    expect(Object.keys(await added(onBase(steps, files)))).toEqual(expected);
  });

  test('gives owners and modes to what it makes, and leaves the directories that were there', async () => {
    const steps = `COPY d /plain
      COPY --chown=app d /usr/bin
      COPY --chown=7 --chmod=4711 a.txt /p/seven
      COPY --chown=app:staff --chmod=go=,a+X,u+s d /q
      COPY --chown=nobody a.txt /unknown
      USER app
      WORKDIR /usr/w/x`;
    const result = await buildProject(onBase(steps, files));
    expect(await listing(result)).toMatchObject({
      ...{ plain: '40755 0/0', 'plain/e': '40750 0/0', 'plain/e/f': '100640 0/0' },
      ...{ 'usr/bin': '40711 3/0', 'usr/bin/e': '40750 10/20', p: '40711 7/7', 'p/seven': '104711 7/7' },
      ...{ q: '40755 10/50', 'q/e': '44711 10/50', 'q/e/f': '104600 10/50', unknown: '100640 0/0' },
      ...{ usr: '40755 0/0', 'usr/w': '40755 10/20', 'usr/w/x': '40755 10/20' },
    });
    expect(result.messages).toContainEqual(expect.stringMatching(/^Dockerfile:6: "nobody" is not in/));
  });

  test('keeps modification times to the microsecond', async () => {
    const dir = onBase('COPY d /n', files);
    for (const path of ['d/e/f', 'd/e']) fs.utimesSync(join(dir, path), 0, 256.015625);
    const [top] = (await buildProject(dir)).root;
    // The second word has the nanoseconds, two bits up.
    const time = `mtime: 0x00000100:${(15_625_000 * 4).toString(16).padStart(8, '0')}`;
    for (const path of ['n/e/f', 'n/e']) expect(await debugfs(top.path, `stat ${path}`)).toContain(time);
  });

  test('with --link does not look at the stage', async () => {
    const result = await buildProject(onBase('COPY --link a.txt /bin/', files));
    expect(await listing(result)).toMatchObject({ bin: '40755 0/0', 'bin/a.txt': '100640 0/0' });
  });

  test.for([
    ['COPY a.txt /etc/passwd/', '"/etc/passwd" is not a directory'],
    ['WORKDIR /etc/passwd/x', '"/etc/passwd" is not a directory'],
    ['COPY dir /', '"/bin" is a symlink'],
    ['COPY file /', '"/usr" is a directory'],
  ])('refuses %s', async ([step, message]) => {
    const building = buildProject(onBase(step, { ...files, 'dir/bin/x': '', 'file/usr': '' }));
    await expect(building).rejects.toMatchObject(failure('INVALID_FILE', `^Dockerfile:2: ${message}`));
  });

  test('writes heredocs, with variables unless the name is quoted', async () => {
    const steps = `ARG V=1\nCOPY <<one <<-'two' /h/\n"$V" '$V' \\$V\none\n\t$V\n\ttwo\nADD --chmod=755 <<EOF /run\nx\nEOF`;
    const result = await buildProject(onBase(steps));
    expect([await textOf(result, 'h/one'), await textOf(result, 'h/two')]).toEqual([`"1" '1' $V\n`, '$V\n']);
    expect(await listing(result)).toMatchObject({ 'h/one': '100644 0/0', run: '100755 0/0' });
  });

  test('follows a link that it is given, keeps those in a directory, and never leaves the context', async () => {
    const outside = saved('secret');
    const linking = (steps: string): string => {
      const dir = onBase(steps, files);
      const links = {
        rooted: '/a.txt',
        climbing: '../../../d',
        'd/out': outside,
        up: join(outside, '..'),
        loop: 'loop',
      };
      for (const [name, target] of Object.entries(links)) fs.symlinkSync(target, join(dir, name));
      fs.linkSync(join(dir, 'd/e/f'), join(dir, 'd/g'));
      return dir;
    };
    const result = await buildProject(linking('COPY rooted climbing /n/'));
    expect(await textOf(result, 'n/rooted')).toBe('a');
    expect((await listing(result))['n/out']).toBe('120777 0/0');
    expect(await listOverlay(result.root.map(({ path }) => path))).toContain('n/g 100640 0/0 1 n/e/f');
    for (const source of ['d/out', 'up/file', 'up/*', 'd/o*']) {
      await expect(buildProject(linking(`COPY ${source} /`))).rejects.toMatchObject({
        code: 'FILE_NOT_FOUND',
      });
    }
    await expect(buildProject(linking('COPY loop /'))).rejects.toMatchObject(
      failure('INVALID_FILE', 'loop of'),
    );
  });

  test('with ADD unpacks what is a tar, whatever its name', async () => {
    const entries: TarEntry[] = [
      { name: './', type: 'directory', mode: 0o700 },
      { name: 'p/f', content: 'x', uid: 5, mode: 0o600 },
      { name: 'p/g', type: 'link', linkname: 'p/f' },
      { name: 'l', type: 'symlink', linkname: '/p' },
      { name: 'l/.wh.h', uid: 6 },
    ];
    const tar = await tarOf(entries);
    const archives = { packed: gzipSync(tar), plain: tar, 'no.tar.gz': gzipSync('text'.repeat(999)) };
    const steps = 'ADD packed no.tar.gz /n/\nADD --chown=app plain /o\nCOPY plain /kept';
    expect(await added(onBase(steps, archives))).toEqual({
      ...{ n: '40755 0/0', 'n/p': '40755 0/0', 'n/p/f': '100600 5/0', 'n/p/g': '100600 5/0' },
      ...{ 'n/l': '120777 0/0', 'n/p/.wh.h': '100644 6/0', 'n/no.tar.gz': '100640 0/0', kept: '100640 0/0' },
      ...{ o: '40755 10/20', 'o/p': '40755 0/0', 'o/p/f': '100600 10/20', 'o/p/g': '100600 10/20' },
      ...{ 'o/l': '120777 10/20', 'o/p/.wh.h': '100644 10/20' },
    });
    const building = buildProject(onBase('ADD cut /', { cut: tar.subarray(0, 1100) }));
    await expect(building).rejects.toMatchObject(failure('INVALID_FILE', ':2: cut is not a complete tar'));
  });

  test.for<[string, string]>([
    ['*.log\n# c++\n/keep/../d/', 'c++ c++/A.LOG c++/x.log'],
    ['**/*.log\r\nd\r\n', 'c++ c++/A.LOG'],
    ['\ufeffc++\n d/*/f \n', 'a.log d d/e d/e/g.log'],
    ['*\n!d/e/f', 'd d/e d/e/f'],
    ['**\n!**/?.log\nd/**', 'a.log c++ c++/x.log'],
  ])('leaves out what %j ignores', async ([rules, expected]) => {
    const context = project('', {
      'a.log': '',
      'c++/x.log': '',
      'c++/A.LOG': '',
      'd/e/f': '',
      'd/e/g.log': '',
    });
    fs.writeFileSync(join(context, '.dockerignore'), `${rules}\n.dockerignore\nDockerfile`);
    const result = await buildProject(project('FROM scratch\nCOPY . /'), { context });
    expect((await pathsOf(result)).join(' ')).toBe(expected);
  });

  test("prefers the Dockerfile's own ignore file, and names the line of a bad pattern", async () => {
    const ignores = { '.dockerignore': 'a.txt', 'Dockerfile.dockerignore': 'b.txt' };
    expect(Object.keys(await added(onBase('COPY ?.txt /', { ...files, ...ignores })))).toEqual(['a.txt']);
    await expect(buildProject(onBase('COPY b.txt /', { ...files, ...ignores }))).rejects.toMatchObject(
      failure('FILE_NOT_FOUND', 'dockerignore'),
    );
    await expect(buildProject(onBase('', { '.dockerignore': 'a\n[b' }))).rejects.toMatchObject(
      failure('INVALID_FILE', '^.dockerignore:2: '),
    );
  });

  test('refuses more than maxRootMiB before reading it, a missing context, and a store in the context', async () => {
    const dir = project('FROM scratch\nCOPY . /', { huge: '' });
    fs.truncateSync(join(dir, 'huge'), 2 ** 36);
    await expect(buildProject(dir)).rejects.toMatchObject(failure('RESOURCE_LIMIT', ':2: .*maxRootMiB'));
    await expect(buildProject(dir, { context: join(dir, 'none') })).rejects.toMatchObject(
      failure('FILE_NOT_FOUND', 'context'),
    );
    await expect(buildProject(dir, { dir: join(dir, 'a-store') })).rejects.toMatchObject(
      failure('INVALID_FILE', 'store lies inside'),
    );
    fs.writeFileSync(join(dir, '.dockerignore'), '*\n!**/Dockerfile');
    expect(await pathsOf(await buildProject(dir, { dir: join(dir, 'ignored') }))).toEqual(['Dockerfile']);
  });

  test('refuses a file that changes between its key and its copy', async () => {
    const dir = project('FROM scratch\nCOPY a /', { a: 'old' });
    const onProgress = ({ message }: { message: string }) => {
      if (message.includes('COPY')) fs.writeFileSync(join(dir, 'a'), 'new');
    };
    await expect(buildProject(dir, { onProgress })).rejects.toMatchObject(
      failure('INVALID_FILE', 'changed while'),
    );
  });
});
