import { execFile } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { readFileSync, writeFileSync } from 'node:fs';
import { createServer, request } from 'node:http';
import { dirname, join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { promisify } from 'node:util';
import { gunzipSync } from 'node:zlib';
import { Sandbox, Template } from 'e2b';
import { afterEach, beforeAll, describe, expect, onTestFinished, test, vi } from 'vitest';
import { VmforkError } from 'vmfork';
import { Sandbox as LocalSandbox } from 'vmfork/sandbox';
import { abortable, deferred } from '#lib/base/waiting.js';
import { operations } from '#lib/daemon/operations/index.js';
import { Bucket } from '#lib/fleet/bucket.js';
import { askAdmin } from '#lib/fleet/calls.js';
import { connectPeer } from '#lib/fleet/peer-link.js';
import { setState } from '#lib/fleet/tables/hosts.js';
import { eventually, main, shell } from '../cli/setup.js';
import { shared } from '../lifetime.js';
import { failure, makeDirectory, sendUntilHeld, serve } from '../sandbox/agent/setup.js';
import { read, write } from './probe.js';
import { leaseMs, simulatedFleet, whyNoFleet } from './setup.js';

const user = String(process.getuid());

test("a fleet's options and commands say what they lack", async () => {
  const { fails } = shell();
  const database = ['--database', 'postgres://127.0.0.1:1/none'];
  await Promise.all([
    fails(2, /Give --remote/, 'serve', ...database),
    fails(2, /--advertise/, 'serve', ...database, '--remote', 's3://none', '--host', '::'),
    fails(2, /Give --database/, 'serve', '--lease', '5s'),
    fails(3, /No host of a fleet serves/, 'hosts'),
  ]);
});

describe.skipIf(whyNoFleet)(`three hosts${whyNoFleet ? ` (skipped: ${whyNoFleet})` : ''}`, () => {
  const fleet = shared(simulatedFleet);
  const api = (name, args = {}, host = fleet().hosts[0]) => host.client.call(name, args);
  const start = async (args = {}) => (await api('restore', { from: 'probe', ...args })).vms[0].id;
  const stateOf = async (vm) => (await api('getVm', { vm })).state;
  const command = async (host, ...args) =>
    (await promisify(execFile)(process.execPath, [main, '--dir', host.dir, ...args])).stdout;
  const admin = (name, args = {}) => askAdmin(fleet().hosts[0].client, name, args, {});

  beforeAll(async () => {
    for (const name of ['image', 'probe']) await command(fleet().hosts[0], 'publish', name, '--no-rehearse');
  });

  afterEach(async () => {
    for (const { id } of await api('listVms')) await api('kill', { vm: id, force: true });
    for (const { name } of fleet().hosts) await admin('drain', { host: name, cancel: true });
    await eventually(async () => (await admin('hosts')).map(({ reservedMiB }) => reservedMiB)).toEqual([
      0, 0, 0,
    ]);
    expect(fleet().hosts.flatMap((host) => host.running())).toEqual([]);
  });

  test("any host takes any of the SDK's requests, with another's token", async () => {
    const { hosts, strangersTo } = fleet();
    const created = await Sandbox.create('image', { ...hosts[1].sdk, metadata: { task: 'x' } });
    const { sandboxId: vm } = created;
    const [one, other] = strangersTo(vm);
    const box = await Sandbox.connect(vm, one.sdk);
    expect(box.envdAccessToken).toBe(created.envdAccessToken);
    const [path, bytes] = [join(await makeDirectory(), 'file'), randomBytes(3 << 20)];
    await box.files.write(path, new Blob([bytes]), { user });
    expect(bytes.equals(await box.files.read(path, { user, format: 'bytes' }))).toBe(true);
    const events = await other.client.events('startCommand', { vm, cmd: 'cat', stdin: true });
    const { pid } = (await events.next()).value;
    await one.client.call('sendInput', { vm, pid, close: true }, { input: [Buffer.from('abc')] });
    const rest = [];
    for await (const event of events) rest.push(event);
    expect(rest).toEqual([{ stdout: btoa('abc') }, { exit: { exitCode: 0 } }]);
    await expect(api('fileInfo', { vm, path: `${path}.absent` }, other)).rejects.toMatchObject({
      code: 'FILE_NOT_FOUND',
    });

    const { port } = await serve((socket) => socket.on('data', (data) => socket.end(`${data}!`)), {
      port: 0,
    });
    const tunnel = await other.client.connectPort({ vm, port });
    expect(String((await once(tunnel.end('hello'), 'data'))[0])).toBe('hello!');
    tunnel.destroy();
    expect(await Sandbox.list(other.sdk).nextItems()).toMatchObject([
      { sandboxId: vm, metadata: { task: 'x' } },
    ]);
    expect([await Sandbox.kill(vm, other.sdk), await Sandbox.kill(vm, one.sdk)]).toEqual([true, false]);
  });

  test('children stay beside their parent, and those that do not fit start elsewhere from the same instant', async () => {
    const { ownerOf, hosts } = fleet();
    const vm = await start({ from: 'image', name: 'box', metadata: { task: 1 } });
    await write(hosts[1].client, vm, 7);
    const near = await api('fork', { vm: 'box' }, hosts[2]);
    expect(near.vms.map(({ id, name }) => [ownerOf(id).name, name])).toEqual([[ownerOf(vm).name, 'box-1']]);
    const { vms, snapshot } = await api('fork', { vm, count: 5 }, hosts[1]);
    expect(vms.filter(({ id }) => ownerOf(id) === ownerOf(vm))).toHaveLength(2);
    expect(await Promise.all(vms.map(({ id }) => read(hosts[0].client, id)))).toEqual([7, 7, 7, 7, 7]);

    // Room is left for five.
    await expect(api('fork', { vm, count: 6 })).rejects.toMatchObject({ code: 'RESOURCE_LIMIT' });
    await expect(start({ name: 'box-6' })).rejects.toMatchObject({ code: 'ALREADY_EXISTS' });
    expect(await api('listVms')).toHaveLength(7);

    const far = vms.at(-1).id;
    await api('updateRecord', { record: far, metadata: { reward: 1 } }, hosts[2]);
    expect(await api('getVm', { vm: far })).toMatchObject({
      from: snapshot,
      metadata: { task: 1, reward: 1 },
    });
    expect(await api('ancestors', { record: far })).toMatchObject([
      { id: snapshot },
      { vm },
      { name: 'image', kept: true },
    ]);
    expect(await api('findRecords', { under: vm, kind: 'run', running: true })).toHaveLength(6);
  });

  test('a paused sandbox wakes once, on any host, by itself if it asked to', async () => {
    const { ownerOf, hosts } = fleet();
    const vm = await start({ annotations: { note: 1 } });
    await write(hosts[0].client, vm, 8);
    const first = ownerOf(vm);
    expect([await api('suspend', { vm }), await api('suspend', { vm })]).toEqual([
      { suspended: true },
      { suspended: false },
    ]);
    expect(await first.daemon.manager.store.listSuspended()).toEqual([]);
    await expect(read(hosts[1].client, vm)).rejects.toMatchObject({ state: 'suspended' });
    await admin('drain', { host: first.name });
    const woken = await Promise.all([...hosts, ...hosts].map((host) => api('wake', { vm }, host)));
    expect(woken.filter((each) => each.woken)).toMatchObject([{ id: vm, annotations: { note: 1 } }]);
    expect(hosts.filter((host) => host.running().includes(vm))).toEqual([
      expect.not.objectContaining({ name: first.name }),
    ]);

    await api('updateVm', { vm, expiresInMs: 0, onExpiry: 'suspend', wakesOnRequest: true }, first);
    await eventually(() => stateOf(vm)).toBe('suspended');
    expect(await read(first.client, vm)).toBe(8);
    await api('updateVm', { vm, expiresInMs: 0, onExpiry: 'kill' }, first);
    await eventually(() => stateOf(vm)).toBe('killed');
  });

  test('the command drains a host, and what finds no room wakes on its next request', async () => {
    const { ownerOf, hosts, strangersTo } = fleet();
    const vm = await start({ expiresInMs: 3_600_000 });
    await write(hosts[0].client, vm, 9);
    const [{ expiresAt }, first, [second, third]] = [
      await api('getVm', { vm }),
      ownerOf(vm),
      strangersTo(vm),
    ];
    await admin('drain', { host: third.name });
    expect(await command(first, 'drain')).toBe(`${vm}\n`);
    expect(ownerOf(vm).name).toBe(second.name);
    expect(await command(third, 'hosts')).toMatch(new RegExp(`^${second.name} +host-\\w+ +ready +1 `, 'm'));

    expect(await admin('drain', { host: second.name })).toEqual({ moved: [], paused: [vm], failed: [] });
    await expect(start()).rejects.toMatchObject({ code: 'RESOURCE_LIMIT' });
    await admin('drain', { host: first.name, cancel: true });
    expect(await read(third.client, vm)).toBe(9);
    expect(await api('getVm', { vm })).toMatchObject({ state: 'running', expiresAt });
  });

  test('snapshots and checkpoints serve every host, and a sweep frees only what nothing needs', async () => {
    const { hosts, ownerOf, strangersTo, db } = fleet();
    const vm = await start();
    const [stranger] = strangersTo(vm);
    await write(stranger.client, vm, 10);
    const { id: checkpoint } = await api('checkpoint', { vm }, stranger);
    await write(stranger.client, vm, 11);
    const kept = await api('snapshot', { vm, name: 'kept', metadata: { score: 1 } }, stranger);
    expect(kept).toMatchObject({ name: 'kept', metadata: { score: 1 } });
    await expect(api('snapshot', { vm, name: 'kept' })).rejects.toMatchObject({ code: 'ALREADY_EXISTS' });
    for (const [to, seed] of [
      [checkpoint, 10],
      ['kept', 11],
    ]) {
      await api('rollback', { vm, to }, stranger);
      expect(await read(stranger.client, vm)).toBe(seed);
    }
    expect(await read(stranger.client, await start({ from: checkpoint }))).toBe(10);
    await api('nameSnapshot', { snapshot: checkpoint, name: 'earlier' }, stranger);
    for (const { id } of await api('listVms')) if (id !== vm) await api('kill', { vm: id });
    await admin('drain', { host: ownerOf(vm).name });
    await api('kill', { vm });

    const child = await start({ from: 'kept' });
    await api('deleteSnapshot', { snapshot: 'kept' });
    await expect(start({ from: 'kept' })).rejects.toMatchObject({ code: 'NOT_FOUND' });
    const host = await hosts[0].daemon.manager.hosts.for(undefined);
    const sweep = async () => {
      await new Bucket(db, host, undefined).sweep(0);
      return (await host.remote.list()).map(({ id }) => id).sort();
    };
    const published = (await api('listSnapshots')).slice(0, 2).map(({ id }) => id);
    expect(await sweep()).toEqual([...published, checkpoint, kept.id].sort());
    expect(await read(stranger.client, child)).toBe(11);
    await api('kill', { vm: child });
    expect(await sweep()).toEqual([...published, checkpoint].sort());
    expect(await read(stranger.client, await start({ from: 'earlier' }))).toBe(10);
  });

  test('a snapshot of another machine is placed only if it can boot again, and its sandbox then moves', async () => {
    const { db } = fleet();
    const parent = await start();
    const startForeign = async () => {
      const { id } = await api('snapshot', { vm: parent });
      await db.query(
        `UPDATE vmfork.objects SET info = jsonb_set(info, '{origin,cpu}', '"other"') WHERE id = $1`,
        id,
      );
      return start({ from: id });
    };
    await expect(startForeign()).rejects.toMatchObject({ code: 'INCOMPATIBLE' });
    // Only the database takes it for foreign, since the simulator could boot no image.
    const spy = vi.spyOn(LocalSandbox, 'isPortable').mockReturnValue(true);
    const vm = await startForeign().finally(() => spy.mockRestore());
    await api('suspend', { vm });
    expect(await api('wake', { vm })).toMatchObject({ woken: true });
  });

  test("a host takes connections only with the fleet's secret, and only those meant for it", async () => {
    const [secret, [host, other]] = [await fleet().db.secret('peers'), await admin('hosts')];
    (await connectPeer(secret, host)).destroy();
    await expect(connectPeer('wrong', host)).rejects.toThrow('cannot be reached');
    await expect(connectPeer(secret, { ...host, id: other.id })).rejects.toThrow('cannot be reached');
    await expect(fetch(`http://127.0.0.1:${host.port}/v1/vms`)).rejects.toThrow();
    const { url, sdk } = fleet().hosts[0];
    const passedOn = await fetch(`${url}/fleet/drain`, {
      method: 'POST',
      headers: { 'x-api-key': sdk.apiKey },
    });
    expect(passedOn.status).toBe(400);
  });

  test("a sandbox's host notices a client of another host that leaves while the guest holds its bytes back", async () => {
    const vm = await start({ from: 'image' });
    const [{ client }] = fleet().strangersTo(vm);
    const spies = [vi.spyOn(operations, 'sendInput'), vi.spyOn(operations, 'connectPort')];
    for (const spy of spies) onTestFinished(() => spy.mockRestore());
    const haveEnded = () => spies.flatMap(({ mock }) => mock.calls.map(([call]) => call.signal.aborted));
    const { port } = await serve(() => {}, { port: 0 });
    const events = await client.events('startCommand', { vm, cmd: 'sleep 999', stdin: true });
    const { pid } = (await events.next()).value;
    await events.return();

    const [input, leaving] = [[Buffer.alloc(64 * 2 ** 20)], new AbortController()];
    const sending = failure(client.call('sendInput', { vm, pid }, { input, signal: leaving.signal }));
    const tunnel = await client.connectPort({ vm, port });
    await sendUntilHeld(tunnel);
    await eventually(haveEnded).toEqual([false, false]);
    leaving.abort();
    tunnel.destroy();
    await sending;
    await eventually(haveEnded).toEqual([true, true]);
  });

  test('a claim or a release whose answer is lost leaves the sandbox paused and whole', async () => {
    const { relay, hosts, ownerOf } = fleet();
    relay.dropAnswerTo = 'jsonb_to_recordset';
    await expect(start()).rejects.toMatchObject({ unavailable: 'database' });
    const vm = await start();
    await write(hosts[0].client, vm, 12);
    for (const [step, statement] of Object.entries({
      suspend: 'needs = ARRAY[$4]',
      wake: 'epoch = epoch + 1',
    })) {
      relay.dropAnswerTo = statement;
      await expect(api(step, { vm })).rejects.toMatchObject({ unavailable: 'database' });
      await eventually(() => stateOf(vm)).toBe('suspended');
      expect(ownerOf(vm)).toBeUndefined();
    }
    await api('wake', { vm });
    expect(await read(hosts[1].client, vm)).toBe(12);
  });

  test('a sandbox that the bucket does not take runs on, and a drain says so', async () => {
    const vm = await start();
    const owner = fleet().ownerOf(vm);
    await write(owner.client, vm, 13);
    const { snapshots } = await owner.daemon.manager.hosts.for(undefined);
    const spy = vi.spyOn(snapshots, 'push').mockRejectedValue(new VmforkError('REMOTE_FAILED', 'No bucket.'));
    onTestFinished(() => spy.mockRestore());
    await expect(api('suspend', { vm })).rejects.toMatchObject({ code: 'REMOTE_FAILED' });
    expect(await admin('drain', { host: owner.name })).toMatchObject({
      failed: [{ id: vm, message: 'No bucket.' }],
    });
    expect([await stateOf(vm), await read(owner.client, vm)]).toEqual(['running', 13]);
  });

  test("the fleet follows a VM that dies, or that is suspended on its host's own socket", async () => {
    const [dying, resting] = [await start(), await start()];
    process.kill(fleet().ownerOf(dying).daemon.manager.runningWithId(dying).pid, 'SIGKILL');
    await fleet().ownerOf(resting).daemon.manager.suspend(resting, {});
    await eventually(() => api('getVm', { vm: dying })).toHaveProperty('endedAt');
    await eventually(() => stateOf(resting)).toBe('suspended');
  });

  test('a host that was declared dead kills its sandboxes and joins again, and their last pause is kept', async () => {
    const { hosts, ownerOf, db } = fleet();
    const vm = await start();
    await write(hosts[0].client, vm, 14);
    await api('suspend', { vm });
    const { host } = await api('wake', { vm });
    await setState(db, host, 'dead');
    await eventually(() => ownerOf(vm)?.name).toBeUndefined();
    await eventually(async () => (await admin('hosts')).length).toBe(3);
    const { state, error } = await api('getVm', { vm });
    expect(state).toBe('lost');
    await expect(api('wake', { vm })).rejects.toMatchObject({ code: 'NOT_FOUND' });
    expect(await read(hosts[1].client, await start({ from: /snap-\w+/.exec(error)[0] }))).toBe(14);
  });

  test('a template is built through any hosts, by one of them, for all', async () => {
    const { hosts } = fleet();
    const [archives, gate] = [[], { promise: Promise.resolve(), isWaiting: false }];
    // The simulator boots no Linux, so a snapshot stands in for the image.
    const spy = vi
      .spyOn(operations, 'build')
      .mockImplementation(async (call, { from, name, metadata }, events) => {
        gate.isWaiting = true;
        await abortable(gate.promise, call.signal).finally(() => (gate.isWaiting = false));
        archives.push(gunzipSync(readFileSync(join(dirname(from), 'files-0.tar'))));
        await events.send({ output: 'a line\n', stream: 'stdout' });
        const [{ id: vm }] = (
          await operations.restore(call, { from: (await api('getSnapshot', { snapshot: 'image' })).id })
        ).vms;
        await events.send({ image: await operations.snapshot(call, { vm, name, metadata }) });
        await operations.kill(call, { vm });
      });
    onTestFinished(() => spy.mockRestore());
    // As behind a load balancer, each request goes to the next host.
    let turn = 0;
    const balancer = createServer((incoming, response) => {
      const { method, headers } = incoming;
      const pass = (reply) => reply.pipe(response.writeHead(reply.statusCode, reply.headers));
      incoming.pipe(request(hosts[turn++ % 3].url + incoming.url, { method, headers }, pass));
    });
    onTestFinished(() => balancer.close().closeAllConnections());
    await once(balancer.listen(0, '127.0.0.1'), 'listening');
    const sdk = { ...hosts[0].sdk, apiUrl: `http://127.0.0.1:${balancer.address().port}` };
    const [fileContextPath, bytes, logs] = [await makeDirectory(), randomBytes(3 << 20), []];
    writeFileSync(join(fileContextPath, 'data'), bytes);
    const steps = Template({ fileContextPath }).fromImage('debian').copy('data', '/data');
    const first = await Template.build(steps, 'app', {
      ...sdk,
      onBuildLogs: ({ message }) => logs.push(message),
    });
    await Template.build(Template().fromTemplate('app'), 'child:v1', sdk);
    expect(archives.map((archive) => archive.includes(bytes))).toEqual([true, true]);
    expect(logs).toContain('a line');
    await Promise.all(['x', 'y', 'z'].map((tag) => Template.assignTags('app', tag, sdk)));
    expect((await Template.getTags('app', sdk)).map(({ tag }) => tag).sort()).toEqual([
      'default',
      'x',
      'y',
      'z',
    ]);
    expect(await (await Sandbox.create('app:y', sdk)).getInfo()).toMatchObject({
      templateId: first.templateId,
    });

    gate.promise = deferred().promise;
    await Template.buildInBackground(steps, 'app', sdk);
    await eventually(() => gate.isWaiting).toBe(true);
    const deleted = await fetch(`${hosts[2].url}/templates/app`, {
      method: 'DELETE',
      headers: { 'x-api-key': sdk.apiKey },
    });
    expect(deleted.status).toBe(204);
    await eventually(() => gate.isWaiting).toBe(false);
    await expect(Sandbox.create('app', sdk)).rejects.toThrow('does not exist');
  });

  test('commands, files and kills go on while the database is down, and no sandbox is lost to it', async () => {
    const { postgres, strangersTo, ownerOf } = fleet();
    const [vm, doomed] = [await start({ from: 'image' }), await start()];
    const stranger = strangersTo(vm).at(-1);
    const path = join(await makeDirectory(), 'file');
    await postgres.crash();
    try {
      await sleep(leaseMs);
      // This host has never heard of the sandbox.
      await eventually(() => api('getVm', { vm }, stranger)).toMatchObject({ state: 'running' });
      await eventually(() =>
        stranger.client.call('writeFile', { vm, path }, { input: [Buffer.from('text')] }),
      ).toBeDefined();
      expect(await api('run', { vm, cmd: ['cat', path] }, stranger)).toMatchObject({ stdout: 'text' });
      await api('kill', { vm: doomed }, stranger);
      await expect(api('suspend', { vm })).rejects.toMatchObject({ unavailable: 'database' });
      await expect(start()).rejects.toMatchObject({ unavailable: 'database' });
    } finally {
      await postgres.start();
    }
    await eventually(() => stateOf(doomed)).toBe('killed');
    await eventually(async () => (await admin('hosts')).map(({ hasLease }) => hasLease)).toEqual([
      true,
      true,
      true,
    ]);
    expect([await stateOf(vm), ownerOf(vm) !== undefined]).toEqual(['running', true]);
  });
});
