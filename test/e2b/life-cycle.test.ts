import { AuthenticationError, RateLimitError, Sandbox, SandboxNotFoundError } from 'e2b';
import { expect, onTestFinished, test, vi } from 'vitest';
import { VmforkError } from '#lib/base/errors.js';
import { DaemonClient } from '#lib/daemon/client.js';
import { eventually, failure } from '../sandbox/agent/setup.js';
import { simulatedGateway, withKey } from './setup.js';

const idsOf = (items) => items.map(({ sandboxId }) => sandboxId);
const secondsLeft = async (box) => ((await box.getInfo()).endAt.getTime() - Date.now()) / 1000;

test('a sandbox is created, described, paused, resumed and killed', async () => {
  const { create, client } = await simulatedGateway();
  const box = await create({ metadata: { task: 'a' }, envs: { SEED: '7' }, timeoutMs: 1_000_000 });
  const info = { templateId: expect.any(String), name: 'image', cpuCount: 1, memoryMB: 16 };
  expect(await box.getInfo()).toMatchObject({ ...info, state: 'running' });
  await client.call('updateRecord', { record: box.sandboxId, metadata: { reward: 0.5 } });
  expect((await box.getInfo()).metadata).toEqual({ task: 'a', reward: '0.5' });
  expect((await box.commands.run('echo $SEED $E2B_SANDBOX_ID')).stdout).toBe(`7 ${box.sandboxId}\n`);
  const [sample] = await box.getMetrics();
  expect(sample.memTotal).toBeGreaterThan(sample.memUsed);
  expect(await box.getMetrics({ end: new Date(1000_000) })).toEqual([]);

  await Sandbox.connect(box.sandboxId, { timeoutMs: 1000 });
  expect(await secondsLeft(box)).toBeGreaterThan(800);
  await box.setTimeout(500_000);
  expect(await secondsLeft(box)).toBeLessThanOrEqual(500);

  expect([await box.pause(), await box.pause(), await box.isRunning()]).toEqual([true, false, false]);
  expect(await box.getInfo()).toMatchObject({ ...info, state: 'paused' });
  await expect(box.commands.run('true')).rejects.toThrow('was not found');
  await expect(box.files.read('/a')).rejects.toThrow('was not found');
  await expect(box.fork()).rejects.toThrow('is paused');
  await box.connect({ timeoutMs: 2_000_000 });
  expect(await secondsLeft(box)).toBeGreaterThan(1800);

  const job = await box.commands.run('sleep 600', { background: true });
  expect([await box.kill(), await box.kill(), await box.isRunning()]).toEqual([true, false, false]);
  expect((await failure(job.wait())).name).toBe('SandboxNotRunningError');
  await expect(box.getInfo()).rejects.toThrow(SandboxNotFoundError);
});

test('a time-out kills or pauses, and a request resumes with a new deadline', async () => {
  const { create } = await simulatedGateway();
  const [doomed, napping] = [
    await create(),
    await create({ lifecycle: { onTimeout: 'pause', autoResume: true } }),
  ];
  await Promise.all([doomed.setTimeout(0), napping.setTimeout(0)]);
  await eventually(() => doomed.isRunning()).toBe(false);
  await eventually(async () => (await napping.getInfo()).state).toBe('paused');
  expect(await napping.isRunning()).toBe(false);
  expect((await napping.commands.run('echo awake')).stdout).toBe('awake\n');
  expect((await napping.getInfo()).lifecycle).toEqual({ onTimeout: 'pause', autoResume: true });
  expect(await secondsLeft(napping)).toBeLessThanOrEqual(300);
});

test('forks and snapshots start sandboxes of their own, which lists filter and page', async () => {
  const { create, client } = await simulatedGateway();
  const metadata = { 'a b&=%': 'ü+%20&' };
  const [box, other] = [await create({ metadata, envs: { A: '1' } }), await create()];
  const children = await box.fork({ count: 3 });
  expect((await children[0].commands.run('echo $E2B_SANDBOX_ID')).stdout.trim()).toBe(children[0].sandboxId);
  await children[2].pause();

  const pages = Sandbox.list({ query: { metadata }, limit: 3, order: 'asc' });
  const first = idsOf(await pages.nextItems());
  await box.kill();
  const all = [...first, ...idsOf(await pages.nextItems())];
  expect([first[0], pages.hasNext]).toEqual([box.sandboxId, false]);
  expect(all.sort()).toEqual(idsOf([box, ...children]).sort());
  const listed = async (query) => idsOf(await Sandbox.list({ query }).nextItems());
  expect(await listed({ state: ['paused'] })).toEqual([children[2].sandboxId]);
  expect(await listed({ template: 'image', state: ['running', 'paused'] })).toHaveLength(4);
  expect(await listed({ template: 'other' })).toEqual([]);
  expect(await listed({ startedAfter: new Date(Date.now() + 60_000) })).toEqual([]);

  const plain = await other.createSnapshot();
  await other.createSnapshot({ name: 'ready' });
  const named = await children[0].createSnapshot({ name: 'ready' });
  await expect(other.createSnapshot({ name: 'image' })).rejects.toThrow('name of an image');
  expect(await Sandbox.listSnapshots({ name: 'ready' }).nextItems()).toEqual([named]);
  expect(await other.listSnapshots().nextItems()).toContainEqual(plain);
  const { metadata: stored } = await client.call('getSnapshot', { snapshot: 'ready' });
  expect(stored.e2b.sandboxID).toBe(children[0].sandboxId);
  const again = await Sandbox.create(named.snapshotId);
  expect((await again.commands.run('echo $A')).stdout).toBe('1\n');
  expect((await again.getInfo()).metadata).toEqual({});
  expect(await Sandbox.deleteSnapshot(plain.snapshotId)).toBe(true);
  expect(await Sandbox.deleteSnapshot(plain.snapshotId)).toBe(false);

  const twins = await Promise.all([1, 2, 3].map(() => create({ idempotencyKey: 'once' })));
  expect(new Set(idsOf(twins)).size).toBe(1);
});

test("sandboxes outlive the gateway and the daemon, and the daemon's own work too, by exact id", async () => {
  const { client, restart, leave, open, ask } = await simulatedGateway();
  const [{ id }] = (await client.call('restore', { from: 'image', name: 'mine' })).vms;
  for (const word of ['mine', id.slice(0, -1), 'm*', 'vm-0000000000000000']) {
    await expect(Sandbox.connect(word)).rejects.toThrow(SandboxNotFoundError);
    expect(await Sandbox.kill(word)).toBe(false);
  }
  const box = await Sandbox.connect(id);
  expect((await client.call('getVm', { vm: id })).expiresAt).toBeUndefined();
  const job = await box.commands.run('read word; echo got $word', { background: true, stdin: true });
  await restart();
  await failure(job.wait());
  const same = await box.commands.connect(job.pid);
  await box.commands.sendStdin(job.pid, 'it\n');
  expect((await same.wait()).stdout).toBe('got it\n');

  await leave();
  expect((await ask('GET', '/health')).status).toBe(503);
  await open();
  expect((await ask('GET', '/health')).status).toBe(204);
  expect([(await box.getInfo()).state, await box.isRunning()]).toEqual(['running', true]);
  expect((await box.commands.run('echo back')).stdout).toBe('back\n');
});

test('a command whose sandbox is killed says so', async () => {
  const box = await (await simulatedGateway()).create();
  const sleeper = await box.commands.run('sleep 60', { background: true });
  await box.kill();
  await expect(sleeper.wait()).rejects.toThrow('sandbox was killed or reached its end of life');
});

test('an MCP gateway is for the template to have, and the SDK to start', async () => {
  const { ask } = await simulatedGateway();
  const body = { templateID: 'image', mcp: { some_server: {} } };
  expect((await ask('POST', '/v2/sandboxes', withKey, body)).status).toBe(201);
});

test('what is wrong, not offered or too much is refused by name', async () => {
  const { create, ask, client } = await simulatedGateway();
  await expect(create({ apiKey: 'e2b_00' })).rejects.toThrow(AuthenticationError);
  await expect(Sandbox.create('absent')).rejects.toThrow('does not exist');
  const refused = {
    volumeMounts: { volumeMounts: { '/data': 'disk' } },
    'network.rules': { network: { rules: { 'a.example': [] } } },
    'network.egressProxy': { network: { egressProxy: { address: 'localhost:1' } } },
    'network.httpsPorts': { network: { httpsPorts: [443] } },
    autoPauseMemory: { lifecycle: { onTimeout: { action: 'pause', mode: 'filesystem' } } },
  };
  for (const [name, options] of Object.entries(refused)) {
    await expect(create(options)).rejects.toThrow(`vmfork does not offer ${name}`);
  }
  for (const body of ['{', '[]', '{"__proto__":{}}', '{"templateID":"image","timeout":-1}', '']) {
    const { json } = await ask(
      'POST',
      '/v2/sandboxes',
      { ...withKey, 'content-type': 'application/json' },
      body,
    );
    expect(json).toEqual({ code: 400, message: expect.any(String) });
  }
  expect((await ask('GET', '/volumes', withKey)).json.message).toContain('does not offer volumes');
  expect((await ask('GET', '/volumes')).status).toBe(401);
  expect(await client.call('listVms', {})).toEqual([]);

  const box = await create({ allowInternetAccess: false });
  expect((await box.getInfo()).allowInternetAccess).toBe(false);
  await expect(box.pause({ mode: 'filesystem' })).rejects.toThrow('does not offer memory: false');
  await expect(box.updateNetwork({ allowOut: ['a.example'] })).rejects.toThrow('no network device');
  await box.updateNetwork({ denyOut: ['0.0.0.0/0'] });
  expect((await box.getInfo()).network.denyOut).toEqual(['0.0.0.0/0']);

  const spy = vi.spyOn(DaemonClient.prototype, 'call');
  onTestFinished(() => spy.mockRestore());
  // Neither needs a look-up.
  await box.commands.run('true');
  await box.fork({ count: 2 });
  expect(spy.mock.calls.map(([name]) => name)).toEqual(['fork']);

  spy.mockRejectedValueOnce(new VmforkError('RESOURCE_LIMIT', 'No memory is left.'));
  const full = await ask('POST', `/sandboxes/${box.sandboxId}/fork`, withKey, {});
  expect([full.status, full.headers['retry-after']]).toEqual([429, '2']);
  spy.mockRejectedValueOnce(new VmforkError('RESOURCE_LIMIT', 'No memory is left.'));
  await expect(box.fork({ retries: 0 })).rejects.toThrow(RateLimitError);
});
