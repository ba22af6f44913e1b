import { connect } from 'node:net';
import { text } from 'node:stream/consumers';
import { expect, test } from 'vitest';
import { sendUntilHeld, serve } from '../sandbox/agent/setup.js';
import { eventually, linesOf } from './setup.js';
import { withAgents } from './with-agent.js';

test('meta sets rewards, also after the end, and ls filters by them', async () => {
  const { ok, json, fails } = await withAgents('box');
  const { snapshot } = await json('fork', 'box', '-n', '2', '--name', 'try', '--meta', 'plan=a');
  await ok('kill', 'try-2');
  expect(await ok('meta', 'try-2', 'reward=0.5', 'python=3.10')).toBe(
    'plan="a"\nreward=0.5\npython="3.10"\n',
  );
  expect(await json('meta', 'try-1', '--replace', 'reward=1')).toEqual({ reward: 1 });
  expect(await json('meta', 'image')).toEqual({});
  const names = async (...flags) => (await json('ls', ...flags)).map(({ name }) => name).join();
  const filters = [
    ['--meta', 'reward=1'],
    ['--state', 'killed', '--name', 'try-*'],
    ['--from', 'image'],
    ['-a', '--from', snapshot],
    ['--name', 'bo'],
  ];
  expect(await Promise.all(filters.map((flags) => names(...flags)))).toEqual([
    'try-1',
    'try-2',
    'box',
    'try-1,try-2',
    '',
  ]);
  await fails(3, /no VM or snapshot "nobody"/, 'meta', 'nobody', 'a=1');
});

test('inspect and stats describe a sandbox', async () => {
  const { ok, json } = await withAgents('box');
  const [box, image, stats] = await Promise.all([
    ok('inspect', 'box').then(JSON.parse),
    json('inspect', 'image'),
    ok('stats'),
  ]);
  expect(box).toMatchObject({
    name: 'box',
    state: 'running',
    from: image.id,
    runs: [{ kind: 'run' }],
    metrics: { oomKills: 0 },
  });
  expect(image).toMatchObject({ name: 'image', record: { kept: true } });
  expect(linesOf(stats)).toEqual([
    expect.stringMatching(/^ID +NAME +CPU +MEMORY/),
    expect.stringMatching(/^vm-\w+ +box .*iB/),
  ]);
});

test('forward leads a local port to the guest, until the sandbox ends', async () => {
  const { begin, ok, fails } = await withAgents('box');
  const { port } = await serve((socket) => socket.pipe(socket), { port: 0 });
  const { printed, done } = begin(['forward', 'box', `0:${port}`]);
  await eventually(printed).toMatch(/^127\.0\.0\.1:\d+\n$/);
  expect(await text(connect(Number(printed().split(':')[1]), '127.0.0.1').end('echo'))).toBe('echo');
  await Promise.all([
    fails(2, /Give a port/, 'forward', 'box', '80:'),
    fails(4, /EADDRINUSE/, 'forward', 'box', `${port}`),
  ]);
  await ok('kill', 'box');
  expect(await done).toMatchObject({ code: 4, stderr: expect.stringContaining('has ended') });
});

test('forward ends the tunnel of a client that dies while the guest holds its bytes back', async () => {
  const { begin, client, ok } = await withAgents('box');
  const openRequests = async () => (await client.call('stats', {})).daemon.openRequests;
  const { port } = await serve(() => {}, { port: 0 });
  const { printed, done } = begin(['forward', 'box', `0:${port}`]);
  await eventually(printed).toMatch(/\n$/);
  const socket = connect(Number(printed().split(':')[1]), '127.0.0.1');
  await sendUntilHeld(socket);
  const withTunnel = await openRequests();

  socket.resetAndDestroy();
  await eventually(openRequests).toBe(withTunnel - 1);
  await ok('kill', 'box');
  await done;
});
