// The client of an agent that answers, through forks, pauses, rollbacks and suspensions.
import { readFile, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { expect, onTestFinished, test } from 'vitest';
import { Sandbox } from 'vmfork/sandbox';
import { AgentClient, Commands, dialUnixSocket } from '#lib/sandbox/agent/index.js';
import { eventually, failure, startAgent } from './agent/setup.js';
import { simulatedSandbox } from './simulated.js';

const counter = 'i=0; until [ -e stop ]; do echo $((i+=1)) é; sleep 0.001; done; echo $i >&2';
const countTo = (last) => Array.from({ length: Number(last) }, (_, index) => `${index + 1} é\n`).join('');
const say = async (box, words) => (await box.commands.run(`echo ${words}`)).stdout.trimEnd();

test('each child gets its own name and envs, and the parent keeps its own', async () => {
  const { box } = await simulatedSandbox({ envs: { ROLE: 'parent', KEPT: 'yes' } });
  await using fork = await box.fork({ count: 3, each: (index) => ({ envs: { ROLE: `child${index}` } }) });
  for (const [index, child] of fork.children.entries()) {
    expect(await say(child, '$HOSTNAME $ROLE $KEPT')).toBe(`${child.id} child${index} yes`);
  }
  expect(await say(box, '$HOSTNAME $ROLE')).toBe(`${box.id} parent`);
});

test("a parent's stream and requests go on through forks, with no byte lost or repeated", async () => {
  const { box } = await simulatedSandbox();
  const handle = await box.commands.run(counter, { background: true });
  const appends = [];
  for (let round = 0; round < 8; round++) {
    appends.push(box.commands.run(`echo ${round} >>log`));
    const forking = box.fork();
    appends.push(box.commands.run(`echo ${round} >>log`));
    await (await forking).close();
  }
  await Promise.all(appends);
  await box.files.write('stop', '');
  const { stdout, stderr } = await handle.wait();
  expect(stdout).toBe(countTo(stderr));
  expect((await box.files.read('log')).split('\n').sort().join('')).toBe('0011223344556677');
});

test("a child reads an inherited command from the byte at which its parent's reader stood", async () => {
  const { box, guests } = await simulatedSandbox();
  const handle = await box.commands.run(counter, { background: true });
  await eventually(() => handle.stdout).not.toBe('');
  await box.pause();
  const before = handle.stdout;
  guests.next = guests.agentOf(box);
  await using fork = await box.fork();
  const inherited = await fork.children[0].commands.connect(handle.pid);
  await fork.children[0].files.write('stop', '');
  const { stdout, stderr } = await inherited.wait();
  expect(before + stdout).toBe(countTo(stderr));
});

test('a rollback and a suspension end what is open, with its output, and the command can be found again', async () => {
  const { host, box, guests } = await simulatedSandbox();
  guests.next = guests.agentOf(box);
  const first = await box.commands.run('echo one; cat', { background: true, stdin: true });
  await eventually(() => first.stdout).toBe('one\n');
  await using point = await box.checkpoint();
  await box.rollback(point);
  expect(await failure(first.wait())).toMatchObject({ reason: 'rolled-back', stdout: 'one\n' });
  expect(first.error).toContain('rolled back');

  const second = await box.commands.connect(first.pid);
  await second.sendStdin('two\n');
  await eventually(() => second.stdout).toBe('two\n');
  await box.suspend();
  expect(await failure(second.wait())).toMatchObject({ reason: 'suspended', stdout: 'two\n' });
  expect(await say(await Sandbox.wake(host, box.id), '$HOSTNAME')).toBe(box.id);
});

test.for(['box', 'vm'])(
  'commands start again after a pause of the %s, and after a capture that fails',
  async (which) => {
    const { box } = await simulatedSandbox();
    // While this is open, the guest has a client, and so never thaws by itself.
    await using _open = await box.commands.run('sleep 999', { background: true });
    const pausable = which === 'box' ? box : box.vm;
    await pausable.pause();
    await pausable.resume();
    expect(await say(box, 'resumed')).toBe('resumed');
    for (let delayMs = 0; delayMs < 6; delayMs++) {
      await pausable.checkpoint({ signal: AbortSignal.timeout(delayMs) }).then(
        (snapshot) => snapshot.close(),
        (error) => expect(error.code).toBe('ABORTED'),
      );
      expect(await say(box, 'aborted')).toBe('aborted');
    }
  },
);

test('a frozen guest starts nothing until it is thawed, or has been without a client', async () => {
  const { client, commands, socket, work } = await startAgent();
  await client.freeze();
  const waiting = commands.run('echo ran >file');
  await client.ping();
  await sleep(200);
  await expect(readFile(join(work, 'file'))).rejects.toMatchObject({ code: 'ENOENT' });
  await client.thaw();
  await waiting;

  await client.freeze();
  client.close();
  await sleep(4000);
  const next = new AgentClient({ dial: dialUnixSocket(socket) });
  onTestFinished(() => next.close());
  expect((await new Commands(next).run('cat file')).stdout).toBe('ran\n');
});

test('a hook that fails ends the children, and the parent goes on', async () => {
  const { host, box, guests } = await simulatedSandbox();
  guests.next = await startAgent();
  await writeFile(join(guests.next.root, 'etc/vmfork/after-fork'), '#!/bin/sh\nexit 3\n', { mode: 0o755 });
  await expect(box.fork()).rejects.toMatchObject({ code: 'HOOK_FAILED', exitCode: 3 });
  expect(host.vms.list()).toEqual([box.vm]);
  expect(await say(box, 'alive')).toBe('alive');
});

test("children inherit their parent's metadata and deadline, unless they get their own", async () => {
  const { host, box } = await simulatedSandbox({ metadata: { task: 7 }, lifetimeMs: 3_600_000 });
  await host.lineage.update(box.id, { reward: 1 });
  await using heirs = await box.fork({
    count: 2,
    each: (index) => (index ? { metadata: { own: true } } : {}),
  });
  const records = await Promise.all(heirs.children.map(({ id }) => host.lineage.get(id)));
  expect(records.map(({ metadata }) => metadata)).toEqual([{ task: 7, reward: 1 }, { own: true }]);
  expect(heirs.children.map(({ expiresAt }) => expiresAt)).toEqual([box.expiresAt, box.expiresAt]);

  await using lasting = await box.fork({ lifetimeMs: 0 });
  await using restored = await Sandbox.restore(host, heirs.snapshot);
  expect(lasting.children[0].expiresAt).toBeUndefined();
  expect(Number(restored.children[0].expiresAt)).toBeGreaterThan(Number(box.expiresAt));
  expect((await host.lineage.get(restored.children[0].id)).metadata).toEqual({});
});

test('the end of a lifetime is named in `exited` and in the lineage, and a kill is not taken for one', async () => {
  const { host, box } = await simulatedSandbox();
  await using fork = await box.fork({ lifetimeMs: 3_600_000 });
  const open = await box.commands.run('sleep 999', { background: true });
  box.configure({ lifetimeMs: 1 });
  await expect(open.wait()).rejects.toMatchObject({ code: 'INVALID_STATE', reason: 'expired' });
  expect(await box.exited).toMatchObject({ reason: 'killed', cause: 'lifetime' });
  expect((await host.lineage.get(box.id)).ended).toMatchObject({ reason: 'killed', cause: 'lifetime' });
  expect(await say(fork.children[0], 'alive')).toBe('alive');
  await fork.children[0].kill();
  expect(await fork.children[0].exited).not.toHaveProperty('cause');
});

test('the lineage has the timings of a fork with its after-fork steps', async () => {
  const { host, box } = await simulatedSandbox();
  await using fork = await box.fork({ count: 2 });
  const { timings } = await host.lineage.get(fork.snapshot.id);
  for (const [name, ms] of Object.entries(fork.timings)) expect(timings[name]).toBeCloseTo(ms, 2);
});

test('a watch goes on through a fork', async () => {
  const { box } = await simulatedSandbox();
  const names = new Set();
  await using _watch = await box.files.watchDir('.', ({ name }) => names.add(name));
  await box.files.makeDir('before');
  await (await box.fork()).close();
  await box.files.makeDir('after');
  await eventually(() => [...names]).toEqual(['before', 'after']);
});

test('what a snapshot fixes is refused before the parent is paused, with the remedy', async () => {
  const { host, box } = await simulatedSandbox();
  let captures = 0;
  host.on('checkpoint', () => captures++);
  const noDevice = { code: 'UNSUPPORTED', message: expect.stringContaining('no network device') };
  await expect(box.fork({ network: true })).rejects.toMatchObject(noDevice);
  await expect(box.fork({ each: () => ({ network: { allow: ['example.test'] } }) })).rejects.toMatchObject(
    noDevice,
  );
  await expect(box.setNetwork(true)).rejects.toMatchObject(noDevice);
  await expect(box.fork({ memoryMiB: 128 })).rejects.toThrow(/no option 'memoryMiB'/);
  await expect(Sandbox.create(host, 'image', { vcpus: 2 })).rejects.toThrow(/Only an image from buildImage/);
  expect(captures).toBe(0);
  await box.setNetwork(false);
  await using fork = await box.fork({ network: false });
  expect(await say(fork.children[0], 'closed')).toBe('closed');
});
