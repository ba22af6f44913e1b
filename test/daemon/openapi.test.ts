import { join } from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import { Host } from 'vmfork';
import { probeGuest, simulator } from 'vmfork/testing';
import { schemas } from '#lib/daemon/api/schemas.js';
import { Daemon } from '#lib/daemon/daemon.js';
import { pytest, pythonTest } from '../python/setup.js';
import { makeDirectory } from '../sandbox/agent/setup.js';
import { simulatedDaemon } from './setup.js';

pythonTest(
  'generated requests get the replies that api/openapi.json describes',
  async () => {
    // Not simulatedDaemon: its agents would run the generated commands on this machine.
    const dir = join(await makeDirectory(), 'store');
    const host = await Host.open({ dir, firecracker: simulator, pool: 0 });
    const vm = await host.boot({ ...probeGuest, memoryMiB: 16 });
    await vm.snapshot({ name: 'probe' }).finally(() => host.close());
    const daemon = await Daemon.open({ dir, firecracker: simulator, stays: true, limits: false });
    onTestFinished(() => {
      daemon.leave();
      return daemon.left;
    });

    const { code, output } = await pytest('test_openapi.py', { VMFORK_TEST_STORE: dir });
    expect(code, output).toBe(0);
  },
  600_000,
);

test('the replies that need an agent follow their schemas too', async () => {
  const { client } = await simulatedDaemon();
  const [{ id: vm }] = (await client.call('restore', { from: 'image' })).vms;
  const check = async (name, args, options = {}) => {
    const reply = await client.call(name, { vm, ...args }, options);
    // Parsing drops the fields that the schema lacks.
    expect(schemas[name].result.parse(reply), name).toEqual(reply);
  };
  await check('run', { cmd: 'echo out; kill $$' });
  await check('writeFile', { path: 'a' }, { input: [Buffer.from('text')] });
  await check('makeDir', { path: 'b' });
  await check('makeLink', { path: 'c', target: 'a' });
  await check('moveFile', { path: 'b', to: 'd' });
  await check('fileInfo', { path: 'c' });
  await check('listFiles', { path: '.' });
  await check('removeFile', { path: 'd' });
  await check('metrics', {});

  const events = await client.events('startCommand', { vm, cmd: ['cat'], stdin: true });
  const seen = [(await events.next()).value];
  const [{ pid }] = seen;
  await check('sendInput', { pid }, { input: [Buffer.from('text')] });
  seen.push((await events.next()).value);
  await check('listCommands', { includeFinished: true });
  await check('signalCommand', { pid });
  for await (const event of events) seen.push(event);
  expect(seen.map((event) => Object.keys(event)[0])).toEqual(['pid', 'stdout', 'exit']);
  expect(seen.map((event) => schemas.startCommand.result.parse(event))).toEqual(seen);
});
