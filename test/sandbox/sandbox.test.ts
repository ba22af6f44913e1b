// What needs no Linux guest. The VMs here are simulated, and no agent answers in them.
import { mkdtempSync, readdirSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { beforeAll, describe, expect, onTestFinished, test } from 'vitest';
import { Host } from 'vmfork';
import { buildImage, Sandbox } from 'vmfork/sandbox';
import { probeGuest, simulator } from 'vmfork/testing';
import { toLabels } from '#lib/sandbox/label.js';
import { scratch } from '../images/harness.js';
import { faultySimulator } from '../vm/setup.js';

async function openHost(firecracker = simulator) {
  const host = await Host.open({ dir: join(scratch(), 'store'), firecracker, pool: 0 });
  onTestFinished(() => host.close());
  return host;
}

async function withSnapshot(labels = {}, firecracker = simulator) {
  const host = await openHost(firecracker);
  const vm = await host.boot({ ...probeGuest, memoryMiB: 32, vsock: true, labels });
  await (await vm.snapshot({ name: 'saved' })).close();
  return { host, vm };
}

const silent = toLabels({ envs: {}, settings: { requestTimeoutMs: 50, hookTimeoutMs: 50 }, positions: [] });

describe('wrong arguments', () => {
  let host: Host;
  beforeAll(async () => {
    const dir = mkdtempSync(join(tmpdir(), 'vmfork-sandbox-'));
    host = await Host.open({ dir, firecracker: simulator, pool: 0 });
    return () => host.close().finally(() => rmSync(dir, { recursive: true }));
  });

  test.each([
    [{ from: undefined }, TypeError, /from must be/],
    [{ from: { kernel: 'k' } }, TypeError, /from\.initrd/],
    [{ name: '' }, RangeError, /name must be/],
    [{ setup: 5 }, TypeError, /setup must be/],
    [{ setup: [['echo', 5]] }, TypeError, /cmd\[1\]/],
    [{ memoryMiB: 1 }, RangeError, /memoryMiB/],
    [{ diskMiB: 15 }, RangeError, /diskMiB/],
    [{ drives: [{ path: 'd', mountAt: '-o' }] }, RangeError, /absolute/],
    [{ network: { allow: ['10.1.2.3/8'] } }, RangeError, /network\.allow/],
    [{ start: 5 }, TypeError, /start must be/],
    [{ ready: 'true' }, TypeError, /without start/],
    [{ start: true, ready: { port: 0 } }, RangeError, /ready\.port/],
    [{ limits: { cpus: 0 } }, RangeError, /limits\.cpus/],
    [{ envs: { 'A=B': '' } }, RangeError, /name in envs/],
    [{ onOutput: true }, TypeError, /onOutput/],
    [{ memory: 'lazy' }, TypeError, /no option 'memory'/],
  ])('buildImage refuses %j before it reads anything', async (options, type, message) => {
    const building = buildImage(host, { from: 'missing', name: 'image', ...options });
    await expect(building).rejects.toThrow(type);
    await expect(building).rejects.toThrow(message);
  });

  test.each([
    [{ count: 0 }, /count must be/],
    [{ each: 1 }, /each must be a function/],
    [{ each: () => ({ env: {} }) }, /no option 'env'/],
    [{ each: () => ({ envs: { A: 1 } }) }, /envs\.A/],
    [{ lifetimeMs: -1 }, /lifetimeMs/],
    [{ requestTimeoutMs: 0 }, /requestTimeoutMs/],
    [{ memory: 'eager' }, /memory must be/],
    [{ strategy: 'live' }, /no option 'strategy'/],
  ])('restore refuses %o before it looks for the snapshot', async (options, message) => {
    await expect(Sandbox.restore(host, 'missing', options)).rejects.toThrow(message);
  });

  test('a host or a VM of the wrong type, and options that belong elsewhere', async () => {
    await expect(Sandbox.create('image')).rejects.toThrow(/host must be a Host/);
    await expect(Sandbox.create(host, 'image', { count: 2 })).rejects.toThrow(/no option 'count'/);
    await expect(Sandbox.wake(host, 'vm', { envs: {} })).rejects.toThrow(/no option 'envs'/);
    await expect(Sandbox.from({})).rejects.toThrow(/vm must be a Vm/);
    await expect(Sandbox.create(host, 'image')).rejects.toMatchObject({ code: 'NOT_FOUND' });
  });
});

test('a build that cannot start says why, and leaves nothing', async () => {
  const { host } = await withSnapshot();
  const before = readdirSync(join(host.dir, 'scratch'));
  const from = join(scratch(), 'missing');
  await expect(buildImage(host, { from, name: 'saved' })).rejects.toMatchObject({ code: 'ALREADY_EXISTS' });
  await expect(buildImage(host, { from, name: 'new' })).rejects.toMatchObject({ code: 'FILE_NOT_FOUND' });
  expect(readdirSync(join(host.dir, 'scratch'))).toEqual(before);
});

describe('on Firecracker 1.15', () => {
  const refusal = {
    code: 'UNSUPPORTED_VERSION',
    version: '1.15.1',
    message: expect.stringContaining('1.16'),
  };

  test('no image is built and no sandbox is created', async () => {
    const { host, vm } = await withSnapshot(silent, faultySimulator('', '1.15.1').binary);
    await expect(buildImage(host, { from: 'missing', name: 'new' })).rejects.toMatchObject(refusal);
    await expect(Sandbox.create(host, 'saved')).rejects.toMatchObject(refusal);
    expect(host.vms.list()).toEqual([vm]);
  });

  test('a sandbox that exists can still be reached', async () => {
    const { host, vm } = await withSnapshot(silent, faultySimulator('', '1.15.1').binary);
    await vm.suspend();
    await expect(Sandbox.wake(host, vm.id)).rejects.toMatchObject({ code: 'TIMEOUT' });
  });
});

describe('what is not a sandbox', () => {
  const refusal = { code: 'INCOMPATIBLE', message: expect.stringContaining('is not a sandbox') };

  test('is refused before any VM starts', async () => {
    const { host, vm } = await withSnapshot();
    const started = [];
    host.on('start', (child) => started.push(child));
    await expect(Sandbox.create(host, 'saved')).rejects.toMatchObject(refusal);
    expect(Sandbox.isSandbox(vm)).toBe(false);
    await expect(Sandbox.from(vm)).rejects.toMatchObject(refusal);
    expect([started, vm.state]).toEqual([[], 'running']);
  });

  test('stays suspended', async () => {
    const { host, vm } = await withSnapshot();
    await vm.suspend();
    await expect(Sandbox.wake(host, vm.id)).rejects.toMatchObject(refusal);
    expect((await host.wake(vm.id)).state).toBe('running');
  });

  test.each([{ format: 2 }, { format: 1, envs: 'text' }, null])('has a label such as %j', async (sandbox) => {
    const { host } = await withSnapshot({ sandbox });
    await expect(Sandbox.create(host, 'saved')).rejects.toMatchObject({ code: 'INCOMPATIBLE' });
  });
});

describe('a guest that never answers', () => {
  test('fails a restore within the time limit of its snapshot, and no child is left', async () => {
    const { host, vm } = await withSnapshot(silent);
    await expect(Sandbox.restore(host, 'saved', { count: 3 })).rejects.toMatchObject({ code: 'TIMEOUT' });
    expect(host.vms.list()).toEqual([vm]);
  });

  test('is not waited for after an abort', async () => {
    const { host, vm } = await withSnapshot(silent);
    const controller = new AbortController();
    host.on('fork', () => controller.abort());
    const options = { count: 12, requestTimeoutMs: 2 ** 30, signal: controller.signal };
    await expect(Sandbox.restore(host, 'saved', options)).rejects.toMatchObject({ code: 'ABORTED' });
    expect(host.vms.list()).toEqual([vm]);
  });

  test('is left running by Sandbox.from, which tries again when it is called again', async () => {
    const { vm } = await withSnapshot(silent);
    const first = await Sandbox.from(vm).catch((error) => error);
    const second = await Sandbox.from(vm).catch((error) => error);
    expect([first.code, second.code, vm.state]).toEqual(['TIMEOUT', 'TIMEOUT', 'running']);
    expect(second).not.toBe(first);
  });

  test('gives forkSettled a failure for each child, and leaves none', async () => {
    const { host, vm } = await withSnapshot(silent);
    await vm.pause();
    const box = await Sandbox.from(vm);
    const codes = [];
    for await (const { index, reason } of box.forkSettled({ count: 3 })) codes[index] = reason.code;
    expect(codes).toEqual(['TIMEOUT', 'TIMEOUT', 'TIMEOUT']);
    for await (const _ of box.forkSettled({ count: 3 })) break;
    expect(host.vms.list()).toEqual([vm]);
  });

  test('is still killed at the end of its lifetime', async () => {
    const { vm } = await withSnapshot(silent);
    await vm.pause();
    const box = await Sandbox.from(vm, { lifetimeMs: 20 });
    expect(await box.exited).toMatchObject({ reason: 'killed' });
    await expect(box.commands.run('true')).rejects.toMatchObject({
      code: 'INVALID_STATE',
      reason: 'expired',
    });
  });
});
