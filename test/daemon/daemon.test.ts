import { request } from 'node:http';
import { buffer, json, text } from 'node:stream/consumers';
import { setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, test } from 'vitest';
import { eventually, failure, seededBytes, serve, startAgent } from '../sandbox/agent/setup.js';
import { simulatedDaemon } from './setup.js';

async function withBox(args = {}, settings = {}) {
  const agent = await startAgent();
  const daemon = await simulatedDaemon(settings);
  daemon.guests.next = agent;
  const { vms } = await daemon.client.call('restore', { from: 'image', ...args });
  return { ...daemon, agent, vm: vms[0].id };
}

function raw({ agent }, method, path, body = undefined) {
  return new Promise((resolve, reject) => {
    const headers = body === undefined ? {} : { 'content-type': 'application/json' };
    request({ agent, method, path, headers }, async (reply) =>
      resolve({ status: reply.statusCode, headers: reply.headers, ...(await json(reply)) }),
    )
      .on('error', reject)
      .end(body);
  });
}

const stateOf = async (client, vm) => (await client.call('getVm', { vm })).state;

test('a fork gives each child its own options, and the lineage ranks their rewards', async () => {
  const { client, guests, vm } = await withBox({ metadata: { task: 1 }, annotations: { note: 'kept' } });
  guests.next = undefined;
  const children = [
    { name: 'a', envs: { SEED: '1' } },
    { envs: { SEED: '2' }, metadata: { plan: 'b' } },
  ];
  const { vms, snapshot } = await client.call('fork', { vm, children, envs: { ALL: 'x' } });
  expect(vms).toMatchObject([{ name: 'a', annotations: { note: 'kept' } }, { name: null }]);
  for (const { id } of vms) {
    const { stdout } = await client.call('run', { vm: id, cmd: 'echo $ALL$SEED' });
    await client.call('updateRecord', { record: id, metadata: { reward: Number(stdout[1]), said: stdout } });
    await client.call('kill', { vm: id });
  }
  const ranked = await client.call('findRecords', { parent: snapshot, orderBy: 'reward', descending: true });
  expect(ranked.map(({ metadata }) => metadata)).toEqual([
    { plan: 'b', reward: 2, said: 'x2\n' },
    { task: 1, reward: 1, said: 'x1\n' },
  ]);
  expect((await client.call('ancestors', { record: vms[0].id }))[1].vm).toBe(vm);
  expect(await client.call('kill', { vm: vms[0].id })).toEqual({ killed: false });
});

test('a checkpoint can be rolled back to, started from, kept and deleted, and it expires', async () => {
  const { client, guests, vm } = await withBox();
  const { id } = await client.call('checkpoint', { vm });
  expect(await client.call('rollback', { vm, to: id })).toMatchObject({ id: vm, snapshot: id });
  guests.next = undefined;
  expect((await client.call('restore', { from: id, count: 2 })).vms).toHaveLength(2);
  await client.call('nameSnapshot', { snapshot: id, name: 'best' });
  expect(await client.call('getSnapshot', { snapshot: 'best' })).toMatchObject({ id, name: 'best' });
  await client.call('deleteSnapshot', { snapshot: id });
  expect((await client.call('listSnapshots', {})).map(({ name }) => name)).toEqual(['image']);

  const brief = await client.call('checkpoint', { vm, expiresInMs: 1 });
  await eventually(async () => (await client.call('stats', {})).daemon.checkpoints).toBe(0);
  expect(await failure(client.call('rollback', { vm, to: brief.id }))).toMatchObject({ code: 'NOT_FOUND' });
});

describe('a deadline', () => {
  test('kills or suspends, and can be moved and removed', async () => {
    const { client, vm } = await withBox({
      expiresInMs: 3_600_000,
      onExpiry: 'suspend',
      wakesOnRequest: true,
    });
    await client.call('updateVm', { vm, expiresInMs: 0 });
    await eventually(() => stateOf(client, vm)).toBe('suspended');
    const answers = await Promise.all([1, 2, 3].map((n) => client.call('run', { vm, cmd: `echo ${n}` })));
    expect(answers.map(({ stdout }) => stdout).join('')).toBe('1\n2\n3\n');
    expect((await client.call('getVm', { vm })).expiresAt).toBeUndefined();
    await client.call('updateVm', { vm, expiresInMs: 0, onExpiry: 'kill' });
    await eventually(() => stateOf(client, vm)).toBe('killed');
    expect((await client.call('getRecord', { record: vm })).ended.cause).toBe('lifetime');
  });

  test('outlasts the daemon, whose successor wakes a VM on its first request but not one that a client suspended', async () => {
    const { client, guests, leave, open, vm } = await withBox({
      expiresInMs: 3_600_000,
      annotations: { a: 1 },
    });
    const next = guests.next;
    guests.next = undefined;
    const [brief, paused] = (await client.call('fork', { vm, count: 2 })).vms.map(({ id }) => id);
    await client.call('suspend', { vm: paused });
    const { expiresAt } = await client.call('getVm', { vm });
    await client.call('updateVm', { vm: brief, expiresInMs: 1500 });
    await leave();
    await sleep(1500);
    await open();
    guests.next = next;
    expect(await client.call('getVm', { vm })).toMatchObject({
      state: 'suspended',
      interrupted: true,
      expiresAt,
    });
    expect(await client.call('run', { vm, cmd: 'echo awake' })).toMatchObject({ stdout: 'awake\n' });
    expect(await client.call('getVm', { vm })).toMatchObject({
      state: 'running',
      expiresAt,
      annotations: { a: 1 },
    });
    expect(await stateOf(client, brief)).toBe('killed');
    expect(await failure(client.call('run', { vm: paused, cmd: 'true' }))).toMatchObject({
      code: 'INVALID_STATE',
      state: 'suspended',
    });
  });
});

describe('a command', () => {
  const collect = async (events) => {
    let output = '';
    for await (const { stdout = '', exit } of events) output += exit ? `exit ${exit.exitCode}` : atob(stdout);
    return output;
  };

  test.for([{}, { terminal: { cols: 80, rows: 24 } }])(
    'outlives its client, and is followed by the next: %j',
    async (kind) => {
      const { client, vm } = await withBox();
      const first = await client.events('startCommand', {
        vm,
        cmd: 'read -r word; echo "got $word"; exit 3',
        stdin: true,
        ...kind,
      });
      const { pid } = (await first.next()).value;
      await first.return();
      await eventually(async () => (await client.call('stats', {})).daemon.openRequests).toBe(1);
      const second = await client.events('followCommand', { vm, pid });
      await client.call('sendInput', { vm, pid }, { input: [Buffer.from('it\n')] });
      expect(await collect(second)).toMatch(/got it\r?\nexit 3$/);
    },
  );

  test('that times out has its output first, in a stream and in a reply', async () => {
    const { client, vm } = await withBox();
    const args = { vm, cmd: 'echo partial; sleep 99', timeoutMs: 1000 };
    const seen = [];
    const read = async () => {
      for await (const { stdout } of await client.events('startCommand', args))
        seen.push(stdout && atob(stdout));
    };
    const [streamed, whole] = await Promise.all([failure(read()), failure(client.call('run', args))]);
    expect([streamed.code, seen]).toEqual(['TIMEOUT', [undefined, 'partial\n']]);
    expect(whole).toMatchObject({ code: 'TIMEOUT', stdout: 'partial\n' });
  });

  test('waits for a slow reader, and so costs the daemon little', async () => {
    const { client, vm } = await withBox();
    const events = await client.events('startCommand', { vm, cmd: 'head -c 30000000 /dev/zero; : >done' });
    await sleep(500);
    expect(await failure(client.call('fileInfo', { vm, path: 'done' }))).toMatchObject({
      code: 'FILE_NOT_FOUND',
    });
    expect((await collect(events)).length).toBe(30_000_000 + 'exit 0'.length);
  });
});

test('files go in and out whole, are watched, and an upload that is cut short keeps the old one', async () => {
  const { client, vm } = await withBox();
  const [path, data] = ['a b/é?&#%.bin', seededBytes(1, 3_000_000)];
  const read = async () => {
    const parts = [];
    for await (const part of await client.readFile({ vm, path })) parts.push(part);
    return Buffer.concat(parts);
  };
  const events = await client.events('watchDir', { vm, path: '.' });
  await client.call('writeFile', { vm, path }, { input: [data] });
  expect((await events.next()).value).toEqual({ name: 'a b', type: 'create' });
  await events.return();
  async function* broken() {
    yield Buffer.alloc(1_000_000);
    await sleep(100);
    throw new Error('the source failed');
  }
  await expect(client.call('writeFile', { vm, path }, { input: broken() })).rejects.toThrow(
    'the source failed',
  );
  await eventually(async () => (await client.call('stats', {})).daemon.openRequests).toBe(1);
  expect((await read()).equals(data)).toBe(true);
  expect(await failure(client.call('writeFile', { vm, path: 'a b' }, { input: [data] }))).toMatchObject({
    code: 'INVALID_FILE',
  });
});

test('a port carries bytes both ways with a half-close, and a closed one is refused', async () => {
  const { client, vm } = await withBox();
  const { port } = await serve(
    async (socket) => {
      const parts = [];
      socket
        .on('data', (part) => parts.push(part))
        .on('end', () => socket.end(String(Buffer.concat(parts)).toUpperCase()));
    },
    { port: 0 },
  );
  const socket = await client.connectPort({ vm, port });
  expect(await text(socket.end('hello'))).toBe('HELLO');
  expect(await failure(client.connectPort({ vm, port: 1 }))).toMatchObject({ systemCode: 'ECONNREFUSED' });
});

test('a client that leaves while a guest holds its bytes back is noticed, and one that waits loses none', async () => {
  const { client, vm } = await withBox();
  const openRequests = async () => (await client.call('stats', {})).daemon.openRequests - 1;
  const accepted = [];
  const { port } = await serve((socket) => accepted.push(socket), { port: 0 });
  const events = await client.events('startCommand', { vm, cmd: 'sleep 999', stdin: true });
  const { pid } = (await events.next()).value;
  await events.return();
  await eventually(openRequests).toBe(0);

  const [data, leaving] = [Buffer.alloc(64 * 2 ** 20), new AbortController()];
  const sending = failure(client.call('sendInput', { vm, pid }, { input: [data], signal: leaving.signal }));
  const waiting = (await client.connectPort({ vm, port })).end(data);
  const abandoned = (await client.connectPort({ vm, port })).on('error', () => {}).end(data);
  await eventually(openRequests).toBe(3);
  await sleep(1000);
  leaving.abort();
  abandoned.destroy();
  await sending;
  await eventually(openRequests).toBe(1);

  waiting.resume();
  expect((await buffer(accepted[0].end())).length).toBe(data.length);
});

test('a full host answers 429 with Retry-After', async () => {
  const { client } = await simulatedDaemon({ minFreeMiB: 2 ** 30 });
  expect(await raw(client, 'POST', '/v1/vms', '{"from":"image"}')).toMatchObject({
    status: 429,
    headers: { 'retry-after': '2' },
    error: { code: 'RESOURCE_LIMIT' },
  });
});

test('a wrong request names its fault, and changes nothing', async () => {
  const { client, vm } = await withBox({ name: 'box' });
  for (const [status, words, ...call] of [
    [400, 'count', 'POST', '/v1/vms/box/forks', '{"count":1001}'],
    [400, 'cuont', 'POST', '/v1/vms/box/forks', '{"cuont":2}'],
    [400, 'children has 1', 'POST', '/v1/vms/box/forks', '{"count":2,"children":[{}]}'],
    [409, 'already a VM named', 'POST', '/v1/vms/box/forks', '{"children":[{"name":"x"},{"name":"x"}]}'],
    [
      400,
      'annotations may take',
      'POST',
      '/v1/vms/box/forks',
      JSON.stringify({ annotations: { a: 'x'.repeat(3e5) } }),
    ],
    [400, 'JSON', 'POST', '/v1/vms/box/forks', '{'],
    [400, 'JSON object', 'POST', '/v1/vms/box/forks', '[]'],
    [400, 'force', 'DELETE', '/v1/vms/box?force=yes'],
    [400, 'Upgrade', 'GET', '/v1/vms/box/ports/80'],
    [404, 'no VM', 'GET', '/v1/vms/vm-0000000000000000'],
    [404, 'openapi.json', 'GET', '/v2'],
  ]) {
    expect(await raw(client, ...call)).toMatchObject({
      status,
      error: { message: expect.stringContaining(words) },
    });
  }
  expect(await client.call('listVms', {})).toMatchObject([{ id: vm, state: 'running' }]);
});
