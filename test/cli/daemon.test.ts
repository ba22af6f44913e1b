import { once } from 'node:events';
import {
  chmodSync,
  existsSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  rmSync,
  statSync,
  symlinkSync,
} from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { probeGuest } from 'vmfork/testing';
import { connectUnix } from '#lib/base/unix-socket.js';
import { DaemonClient } from '#lib/daemon/client.js';
import { encodeFrame } from '#lib/sandbox/agent/frames.js';
import { serve } from '../sandbox/agent/setup.js';
import { faultySimulator } from '../vm/setup.js';
import { eventually, holderOf, isAlive, shell, withProbe } from './setup.js';

test('commands that race share one daemon, which leaves with its last VM', async () => {
  const { dir, ok, json } = shell({ store: `long ${'x'.repeat(200)}` });
  const started = await Promise.all([1, 2, 3].map(() => json('--simulator', 'start', '-m', '16')));
  const holders = [...new Set(started.map(({ vms }) => vms[0].holderPid))];
  expect(holders).toHaveLength(1);
  expect(statSync(join(dir, 'holder')).mode & 0o777).toBe(0o700);
  await ok('kill', '--all');
  await eventually(() => isAlive(holders[0])).toBe(false);
  expect(existsSync(join(dir, 'holder/socket'))).toBe(false);
});

test('commands that only read the store need no Firecracker, and start no daemon', async () => {
  const { dir, json } = shell({ env: { VMFORK_FIRECRACKER: '/missing/firecracker' } });
  expect(await Promise.all([json('ls'), json('tree'), json('snapshot', 'ls')])).toEqual([[], [], []]);
  expect(existsSync(join(dir, 'holder'))).toBe(false);
});

test('SIGTERM suspends the VMs, and tells a command that was waiting', async () => {
  const { begin, ok, states, fill, checksum, box } = await withProbe();
  await fill('box', 7);
  const before = await checksum('box');
  await ok('fork', 'box');
  const follower = begin(['logs', '-f', 'box']);
  await eventually(follower.printed).toContain('probe ready');
  process.kill(box.holderPid, 'SIGTERM');
  expect(await follower.done).toMatchObject({
    code: 1,
    stderr: expect.stringContaining('vmfork start --all'),
  });
  await eventually(() => isAlive(box.holderPid)).toBe(false);
  expect(await states()).toEqual(['box suspended', 'box-1 suspended']);
  await ok('start', '--all');
  expect([await checksum('box'), await checksum('box-1')]).toEqual([before, before]);
});

test('SIGTERM saves a VM whose Firecracker was stopped', async () => {
  const { ok, states, fill, checksum, box } = await withProbe();
  await fill('box', 7);
  const before = await checksum('box');
  process.kill(box.pid, 'SIGSTOP');
  process.kill(box.holderPid, 'SIGTERM');
  await eventually(() => [box.holderPid, box.pid].some(isAlive)).toBe(false);
  expect(await states()).toEqual(['box suspended']);
  await ok('start', 'box');
  expect(await checksum('box')).toBe(before);
});

test('a VM that hangs does not keep SIGTERM from saving the others, and its loss is logged', async () => {
  const { dir, json, states, box } = await withProbe();
  // It loses the ability to save only after the trial of a live fork, which saves twice in one process.
  const { binary } = faultySimulator('hang-create@3');
  const [hung] = (await json('--firecracker', binary, 'start', '--name', 'hung', '-m', '16M')).vms;
  for (const name of ['one', 'two']) await json('snapshot', 'create', 'hung', name);
  process.kill(box.holderPid, 'SIGTERM');
  await eventually(states).toEqual(['box suspended', 'hung elsewhere']);
  // Otherwise it would take the deadline of the request.
  process.kill(hung.pid, 'SIGKILL');
  await eventually(() => isAlive(box.holderPid)).toBe(false);
  expect(readFileSync(join(dir, 'holder/log'), 'utf8')).toContain(`suspending ${hung.id}, which is lost`);
});

test('bytes that are not HTTP end their connection, and not the daemon', async () => {
  const { dir, states } = await withProbe();
  const socket = await connectUnix(join(dir, 'holder/socket'));
  socket.resume().write(Buffer.alloc(8, 0xff));
  await once(socket, 'close');
  expect(await states()).toEqual(['box running']);
});

test('a client of another release is told how to replace the daemon', async () => {
  const { dir, box } = await withProbe();
  using client = new DaemonClient(join(dir, 'holder/socket'), { 'vmfork-version': '9.9.9' });
  await expect(client.call('kill', { vm: box.id })).rejects.toThrow(`Run "kill ${box.holderPid}"`);
});

test('after a crash no VM is left, ls says so, and what was saved still starts', async () => {
  const { begin, run, ok, states, box } = await withProbe();
  await ok('fork', 'box', '--name', 'asleep');
  await ok('suspend', 'asleep');
  const follower = begin(['logs', '-f', 'box']);
  await eventually(follower.printed).toContain('probe ready');
  process.kill(box.holderPid, 'SIGKILL');
  expect(await follower.done).toMatchObject({
    code: 1,
    stderr: expect.stringContaining('ended unexpectedly'),
  });
  await eventually(() => [box.holderPid, box.pid].some(isAlive)).toBe(false);
  expect((await run(['ls'])).stderr).toContain('The last daemon died');
  await eventually(() => states('--all')).toEqual(['box lost', 'asleep suspended']);
  await ok('start', 'asleep');
  expect(await states()).toEqual(['asleep running']);
});

test.each([
  ['SIGINT', 130],
  ['SIGKILL', null],
])('a boot whose command gets %s leaves no VM, and frees its name', async (signal, code) => {
  const { dir, begin, run, states } = shell();
  const boot = ['--simulator', 'start', '--kernel', probeGuest.kernel, '--name', 'box', '--ready'];
  const { child, done } = begin([...boot, 'never printed', '--ready-timeout', '1h']);
  await eventually(() => holderOf(dir)).toBeDefined();
  await eventually(async () => vmsUnder(await holderOf(dir)).length).toBeGreaterThan(0);
  child.kill(signal);
  expect(await done).toMatchObject({ code, stdout: '', stderr: '' });
  expect(await states('--all')).toEqual([]);
  await eventually(async () => (await run([...boot, probeGuest.ready])).code).toBe(0);
});

test('Ctrl-C during a fork leaves all of the children or none, and says which', async () => {
  const { begin, ok, json, box } = await withProbe();
  const { child, done } = begin(['fork', 'box', '-n', '100']);
  await eventually(() => vmsUnder(box.holderPid).length).toBeGreaterThan(24);
  child.kill('SIGINT');
  const { code, stdout } = await done;
  const [parent, ...children] = await json('ls');
  expect([code, children.length]).toEqual(stdout ? [0, 100] : [130, 0]);
  expect(parent).toMatchObject({ name: 'box', state: 'running' });
  await ok('fork', 'box');
});

test('a daemon that can no longer be found leaves, and saves its VMs if the store is still there', async () => {
  const [kept, removed] = await Promise.all([withProbe(), withProbe()]);
  rmSync(join(kept.dir, 'holder/socket'));
  rmSync(removed.dir, { recursive: true, maxRetries: 5 });
  await eventually(() => [kept, removed].flatMap(({ box }) => [box.pid, box.holderPid]).some(isAlive)).toBe(
    false,
  );
  expect(await kept.states()).toEqual(['box suspended']);
  expect(existsSync(removed.dir)).toBe(false);
});

test('a socket that others could reach is not used', async () => {
  const { dir, fails } = await withProbe();
  chmodSync(join(dir, 'holder'), 0o755);
  await fails(5, /mode 700/, 'fork', 'box');
});

test('a process of 0.1.0 on the socket is not talked to', async () => {
  const { dir, ok, fails } = shell();
  await ok('ls');
  const hello = { type: 'hello', version: '0.0.1', pid: process.pid };
  const socket = await serve((connection) => connection.write(encodeFrame(hello)));
  mkdirSync(join(dir, 'holder'), 0o700);
  symlinkSync(socket, join(dir, 'holder/socket'));
  await fails(5, new RegExp(`earlier release\\. Run "kill ${process.pid}"`), 'kill', '--all');
});

function vmsUnder(holder) {
  return readdirSync('/proc').filter((pid) => {
    try {
      return (
        readFileSync(`/proc/${pid}/status`, 'utf8').includes(`\nPPid:\t${holder}\n`) &&
        readFileSync(`/proc/${pid}/cmdline`, 'utf8').includes('--api-sock')
      );
    } catch {
      return false;
    }
  });
}
