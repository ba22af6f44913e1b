import { mkdir, rename, rm, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { awkwardNames, eventually, failure, fakeGuest, startAgent } from './setup.js';

async function watching(options = {}) {
  const agent = await startAgent();
  const [events, exits] = [[], []];
  const onEvent = ({ type, name }) => events.push(`${type} ${name}`);
  await mkdir(join(agent.work, 'old/deep'), { recursive: true });
  const watch = await agent.files.watchDir('.', onEvent, {
    onExit: (error) => exits.push(error),
    ...options,
  });
  return { ...agent, events, exits, watch };
}

test('reports each kind of event in order, and nothing from below', async () => {
  const { commands, events } = await watching();
  await commands.run('echo x >a; chmod 600 a; echo x >old/unseen; mv a b; rm b');
  await eventually(() => events).toEqual([
    'create a',
    'write a',
    'chmod a',
    'rename a',
    'create b',
    'remove b',
  ]);
});

test('follows directories that were there, are made, and are moved', async () => {
  const { commands, events, work } = await watching({ recursive: true });
  await commands.run('mkdir old/deep/one; mkdir -p new/a/b; mkdir new/a/b/two');
  await eventually(() => events).toEqual(
    expect.arrayContaining(['create old/deep/one', 'create new/a/b/two']),
  );
  await rename(join(work, 'new'), join(work, 'moved'));
  await eventually(() => events).toContain('create moved/a/b/two');
  for (const name of awkwardNames) await mkdir(join(work, 'moved/a', name));
  await eventually(() => events.slice(-awkwardNames.length)).toEqual(
    awkwardNames.map((name) => `create moved/a/${name}`),
  );
});

test('ends with stop, its signal, or its directory, and says which', async () => {
  const stopped = await watching();
  await stopped.watch.stop();
  await stopped.commands.run('touch late');
  expect([stopped.events, stopped.exits]).toEqual([[], [undefined]]);

  const controller = new AbortController();
  const aborted = await watching({ signal: controller.signal });
  controller.abort();
  await eventually(() => aborted.exits).toMatchObject([{ code: 'ABORTED' }]);

  const removed = await watching();
  await rm(removed.work, { recursive: true });
  await eventually(() => removed.exits).toMatchObject([{ code: 'FILE_NOT_FOUND' }]);
  expect(removed.events).toEqual(['remove old']);
});

test("refuses what is not a directory, and keeps no command's input open", async () => {
  const { files, commands, work } = await startAgent();
  await writeFile(join(work, 'file'), '');
  for (const path of ['missing', 'file']) {
    expect(await failure(files.watchDir(path, () => {}))).toMatchObject({ code: 'FILE_NOT_FOUND' });
  }
  const cat = await commands.run('cat', { background: true, stdin: true });
  await using _watch = await files.watchDir('.', () => {});
  await cat.closeStdin();
  expect(await cat.wait()).toMatchObject({ exitCode: 0 });
});

test.for(['../up', '/etc', 'a/../../b'])('a guest cannot name %s in an event', async (name) => {
  const body = Buffer.from(`{}\n${JSON.stringify({ name, type: 'write' })}\n`);
  const capabilities = ['watch', 'ping', 'read', 'close'];
  const { files } = await fakeGuest(
    (op) => op !== 'read' && [{}, op === 'watch' ? body : undefined],
    {},
    () => [{ capabilities }],
  );
  const seen = [];
  await files.watchDir('.', (event) => seen.push(event), { onExit: (error) => seen.push(error.code) });
  await eventually(() => seen).toEqual(['GUEST_PROTOCOL']);
});
