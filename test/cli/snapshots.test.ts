import * as fs from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { arenaFileOffset } from 'vmfork/testing';
import { linesOf, shell, withProbe } from './setup.js';

test('create, ls, diff, rm and gc', async () => {
  const { ok, json, fails, fill } = await withProbe();
  const before = (await ok('snapshot', 'create', 'box', 'Step 1 – café')).trim();
  await fill('box', 3);
  await ok('snapshot', 'create', 'box', '--name', 'after', '--meta', 'step=2');
  await fails(4, /already/, 'snapshot', 'create', 'box', 'after');
  const after = await json('snapshot', 'create', 'box', 'after', '--replace', '--meta', 'step=3');
  expect(linesOf(await ok('snapshot', 'ls'))).toEqual([
    expect.stringMatching(/^ID +NAME +MEMORY +OWN +SHARED +AGE +METADATA$/),
    expect.stringMatching(/^snap-\w{8} +Step 1 – café +16 MiB /),
    expect.stringMatching(/^snap-\w{8} +after +16 MiB +1 MiB .* step=3$/),
  ]);
  const { ranges } = await json('snapshot', 'diff', before.slice(0, 12), 'after');
  expect(ranges).toContainEqual({ offset: arenaFileOffset, length: 2 ** 20 });

  await fails(3, /no snapshot "typo"/, 'snapshot', 'rm', 'after', 'typo');
  expect(await ok('snapshot', 'rm', 'Step 1 – café\r'.normalize('NFD'))).toBe(`${before}\n`);
  expect(await ok('snapshot', 'ls', '-q')).toBe(`${after.id}\n`);
  await ok('kill', 'box');
  const records = (await json('tree')).length;
  const { pruned } = await json('snapshot', 'gc', '--history', '0', '--dry-run');
  expect([pruned, (await json('tree')).length]).toEqual([records - 1, records]);
  await ok('snapshot', 'gc', '--history', '0');
  expect(await json('tree')).toMatchObject([{ id: after.id }]);
});

test('a snapshot moves to another store as an archive, through a pipe, or as files', async () => {
  const from = await withProbe();
  await from.fill('box', 5);
  const sum = await from.checksum('box');
  await from.ok('snapshot', 'create', 'box', 'saved');
  await from.ok('snapshot', 'export', 'saved', 'Saved (1).TGZ');
  await from.ok('snapshot', 'export', 'saved', 'files');
  await from.fails(4, /files/, 'snapshot', 'export', 'saved', 'files');
  await from.fails(2, /gzip tar/, 'snapshot', 'export', 'saved', 'saved.zip');
  const { bytes } = await from.run(['snapshot', 'export', 'saved', '-']);

  const to = shell();
  const path = (name) => join(from.home, name);
  expect((await to.run(['snapshot', 'import', '-'], { input: bytes.subarray(0, 5000) })).code).toBe(7);
  expect((await to.run(['snapshot', 'import', '-'], { input: bytes })).code).toBe(0);
  await to.ok('snapshot', 'import', path('Saved (1).TGZ'), '--name', 'file');
  await to.ok('--simulator', 'snapshot', 'import', path('files'), '--name', 'directory');
  await to.ok(
    '--simulator',
    'snapshot',
    'import',
    path('files/vmstate'),
    '--memory-file',
    path('files/memory'),
  );
  expect(await to.json('snapshot', 'ls')).toHaveLength(4);
  for (const name of ['saved', 'directory'])
    expect(await to.checksum((await to.ok('start', name)).trim())).toBe(sum);
});

test('verify names damage, with an exit code of its own', async () => {
  const { dir, run, ok, fill } = await withProbe();
  await fill('box', 5);
  await ok('snapshot', 'create', 'box', 'saved');
  await ok('kill', 'box');
  expect(await ok('snapshot', 'verify')).toMatch(/^ok +saved\n$/);
  const layers = fs.readdirSync(join(dir, 'layers')).map((name) => join(dir, 'layers', name));
  const largest = layers.sort((a, b) => fs.statSync(b).size - fs.statSync(a).size)[0];
  const bytes = fs.readFileSync(largest);
  bytes[bytes.length >> 1] ^= 1;
  fs.chmodSync(largest, 0o600);
  fs.writeFileSync(largest, bytes);
  expect(await run(['snapshot', 'verify', 'saved'])).toMatchObject({
    code: 7,
    stdout: expect.stringMatching(/^DAMAGED +saved\n +layer: /),
  });
});
