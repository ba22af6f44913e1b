import { execFileSync } from 'node:child_process';
import * as fs from 'node:fs';
import { join } from 'node:path';
import { expect, onTestFinished, test, vi } from 'vitest';
import { Files } from '#lib/sandbox/files.js';
import { awkwardNames, digest, seededBytes } from '../sandbox/agent/setup.js';
import { eventually } from './setup.js';
import { withAgents } from './with-agent.js';

function contentsOf(dir) {
  return fs
    .readdirSync(dir)
    .sort()
    .map((name) => {
      const path = join(dir, name);
      const status = fs.lstatSync(path);
      if (status.isSymbolicLink()) return [name, fs.readlinkSync(path)];
      return [
        name,
        status.mode & 0o700,
        status.isDirectory() ? contentsOf(path) : digest(fs.readFileSync(path)),
      ];
    });
}

test('a tree goes in and comes back, with its names, modes and links', async () => {
  const { home, guests, ok, json } = await withAgents('box');
  const tree = join(home, 'My Project');
  fs.mkdirSync(join(tree, 'deep/empty'), { recursive: true });
  for (const name of awkwardNames) fs.writeFileSync(join(tree, name), `\ufeff${name}\r\n`);
  fs.writeFileSync(join(tree, 'deep/run.sh'), seededBytes(1, 3e6), { mode: 0o755 });
  fs.writeFileSync(join(tree, '.empty'), '');
  fs.symlinkSync('../nowhere', join(tree, 'deep/-link'));
  fs.symlinkSync('deep', join(tree, 'shortcut'));

  expect(await json('cp', '-r', 'My Project/', 'box:')).toMatchObject({ files: awkwardNames.length + 2 });
  expect(contentsOf(join(guests.box.work, 'My Project'))).toEqual(contentsOf(tree));
  await ok('cp', 'My Project/.', 'box:My Project');
  await ok('cp', 'box:My Project', 'back');
  expect(contentsOf(join(home, 'back'))).toEqual(contentsOf(tree));
  await ok('cp', 'box:My Project/shortcut', 'followed');
  expect(contentsOf(join(home, 'followed'))).toEqual(contentsOf(join(tree, 'deep')));
});

test('files land where cp would put them, in every VM of a pattern', async () => {
  const { home, guests, ok } = await withAgents('try-1', 'try-2');
  for (const name of ['a:1', 'b']) fs.writeFileSync(join(home, name), name);
  await ok('cp', './a:1', 'b', 'try-*:new/');
  await ok('cp', 'b', 'try-1:new/a:1');
  await ok('cp', 'try-1:new/a:1', 'one');
  await ok('cp', 'try-2:new/a:1', 'try-2:new/b', 'out/');
  const read = (path) => fs.readFileSync(join(home, path), 'utf8');
  expect(['one', 'out/a:1', 'out/b'].map(read)).toEqual(['b', 'a:1', 'b']);
  expect(fs.readdirSync(join(guests['try-1'].work, 'new'))).toEqual(['a:1', 'b']);
});

test('mistakes are explained, and leave no partial file', async () => {
  const { home, guests, fails } = await withAgents('box');
  fs.mkdirSync(join(home, 'dir'));
  for (const dir of [home, guests.box.work]) fs.writeFileSync(join(dir, 'big'), seededBytes(dir, 3e6));
  const before = [contentsOf(guests.box.work), digest(fs.readFileSync(join(home, 'big')))];
  await Promise.all([
    fails(2, /from the host to a VM, or back/, 'cp', 'a', 'b'),
    fails(2, /from the host to a VM, or back/, 'cp', 'box:a', 'box:b'),
    fails(3, /missing/, 'cp', 'missing', 'box:'),
    fails(3, /no missing in the guest/, 'cp', 'box:missing', '.'),
    fails(3, /nowhere'/, 'cp', 'box:big', 'nowhere/big'),
    fails(7, /not a directory/, 'cp', 'dir', 'box:big'),
    fails(6, /--max-size/, 'cp', 'big', 'box:', '--max-size', '1M'),
    fails(6, /--max-size/, 'cp', 'box:big', '.', '--max-size', '1M'),
  ]);
  expect([contentsOf(guests.box.work), digest(fs.readFileSync(join(home, 'big')))]).toEqual(before);
  expect(fs.readdirSync(home).sort()).toEqual(['big', 'dir', 'store']);
});

test('Ctrl-C leaves no partial file in the guest', async () => {
  const { guests, begin } = await withAgents('box');
  const { child, done } = begin(['cp', '/dev/zero', 'box:endless']);
  await eventually(() => fs.readdirSync(guests.box.work)).toHaveLength(1);
  child.kill('SIGINT');
  expect((await done).code).toBe(130);
  expect(fs.readdirSync(guests.box.work)).toEqual([]);
});

test("a guest's pipes are left out, and its set-id bits dropped", async () => {
  const { home, guests, run } = await withAgents('box');
  execFileSync('sh', ['-c', 'mkfifo pipe; touch tool; chmod 4755 tool'], { cwd: guests.box.work });
  expect(await run(['cp', 'box:.', 'out'])).toMatchObject({
    code: 0,
    stderr: expect.stringMatching(/Left out .*pipe/),
  });
  expect(fs.readdirSync(join(home, 'out'))).toEqual(['tool']);
  expect(fs.statSync(join(home, 'out/tool')).mode & 0o7700).toBe(0o700);
});

test("whatever a guest lists, nothing is written outside the copy's directory", async () => {
  const { home, guests, fails } = await withAgents('box');
  const { work } = guests.box;
  const list = vi.spyOn(Files.prototype, 'list');
  onTestFinished(() => list.mockRestore());
  const outside = join(home, 'outside');
  fs.mkdirSync(outside);
  const link = { path: `${work}/link`, type: 'dir', mode: 0o777, symlinkTarget: outside };
  const directory = (path) => ({ path, type: 'dir', mode: 0o755 });
  for (const [code, listing] of [
    [1, [link, directory(`${work}/link/made`)]],
    [4, [link, directory(link.path), directory(`${work}/link/made`)]],
    [1, [directory(join(work, '../outside/made'))]],
  ]) {
    list.mockResolvedValue(listing.map((entry) => ({ ...entry, modifiedTime: new Date() })));
    await fails(code, /Do not trust it|not a directory/, 'cp', 'box:.', 'out');
  }
  expect(fs.readdirSync(outside)).toEqual([]);
});
