// test/linux/upgrade.test.ts runs the real agent of commit 8f0047a.
import { once } from 'node:events';
import { connect } from 'node:net';
import { expect, test } from 'vitest';
import { baseCapabilities } from '#lib/sandbox/agent/capabilities.js';
import { encodeFrame } from '#lib/sandbox/agent/frames.js';
import { fakeGuest, headerReader, startAgent } from './setup.js';

const lacking = (name) => ({ code: 'UNSUPPORTED_VERSION', message: expect.stringContaining(`"${name}"`) });

async function recordingGuest(greet) {
  const ops = [];
  const { client } = await fakeGuest((op) => ops.push(op) && [{}], {}, greet);
  return { ops, client };
}

test.each([1, 2, undefined])('the agent lists its capabilities to a host of version %s', async (version) => {
  const connection = connect((await startAgent()).socket);
  connection.end(encodeFrame({ id: 0, version, session: 'one', graceMs: 0, retentionMs: 0 }));
  const [greeting] = headerReader()((await once(connection, 'data'))[0]);
  expect(greeting.texts('capabilities')).toEqual(expect.arrayContaining([...baseCapabilities]));
});

test('an agent that demands version 1 and lists nothing gets what it knows, and nothing else', async () => {
  const refusal = { error: 'UNSUPPORTED_VERSION', errno: 0, message: 'another version' };
  const { ops, client } = await recordingGuest((hello) => [hello.integer('version') === 1 ? {} : refusal]);
  await expect(client.session.request('watch')).rejects.toMatchObject(lacking('watch'));
  const needs = 'start.cgroup';
  await expect(client.session.request('start', {}, { needs })).rejects.toMatchObject(lacking(needs));
  await client.sync();
  expect(ops).toEqual(['ping', 'sync']);
});

test('the list decides, also for what every earlier agent could do', async () => {
  const capabilities = ['ping', 'start', 'start.cgroup', 'watch', 'unheard-of'];
  const { ops, client } = await recordingGuest(() => [{ capabilities }]);
  await client.session.request('watch');
  await client.session.request('start', {}, { needs: 'start.cgroup' });
  await expect(client.sync()).rejects.toMatchObject(lacking('sync'));
  expect(ops).toEqual(['ping', 'watch', 'start']);
});

test('a rollback forgets the list, since it may bring back another agent', async () => {
  let greeting = { capabilities: ['ping', 'watch'] };
  const { client } = await recordingGuest(() => [greeting]);
  await client.session.request('watch');
  greeting = {};
  client.reset(new Error('rolled back'));
  await expect(client.session.request('watch')).rejects.toMatchObject(lacking('watch'));
});

test.each([
  ['a malformed list', () => [{ capabilities: 'all' }]],
  ['no greeting', () => undefined],
])('%s gets GUEST_PROTOCOL', async (_, greet) => {
  const { client } = await recordingGuest(greet);
  await expect(client.session.request('watch')).rejects.toMatchObject({ code: 'GUEST_PROTOCOL' });
});
