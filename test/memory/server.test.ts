import { spawn } from 'node:child_process';
import { createHash } from 'node:crypto';
import { once } from 'node:events';
import { existsSync, mkdirSync, readFileSync, statSync, writeFileSync } from 'node:fs';
import { connect } from 'node:net';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { describe, expect, onTestFinished, test } from 'vitest';
import { saveVmstate } from 'vmfork/memory';
import { simulator } from 'vmfork/testing';
import { boot, paused } from '../contract/steps.js';
import { onEachBench, serve } from './family.js';
import {
  closing,
  descriptors,
  eventually,
  expectCode,
  memoryFile,
  modelOf,
  newPath,
  open,
  page,
  scratchDir,
} from './setup.js';

// The second region ends inside a block.
const pages = 37;
const sample = () => open(memoryFile(pages, [0, pages, 1]));
const digest = createHash('sha256')
  .update(modelOf(pages, [0, pages, 1]))
  .digest('hex');
const handshakeDescriptors = /userfaultfd|pidfd/;

function startClient(server, plan = {}) {
  const script = fileURLToPath(new URL('handshake-client.py', import.meta.url));
  const child = spawn('python3', ['-S', script, server.path, String(pages * page), JSON.stringify(plan)], {
    stdio: ['pipe', 'pipe', 'inherit'],
  });
  const exited = once(child, 'close');
  onTestFinished(async () => {
    child.kill('SIGKILL');
    await exited;
  });
  return { child, exited };
}

async function expectServed(server, plan?) {
  const { child } = startClient(server, plan);
  const printed = once(child.stdout, 'data');
  await using guest = await server.accept();
  expect(guest.pid).toBe(child.pid);
  expect(String(await printed).trim()).toBe(digest);
}

describe('a handshake', () => {
  test('may come in pieces, with a blocking descriptor and its regions in any order', async () => {
    await expectServed(await serve(await sample()), { pieces: 9 });
  });

  test.each([
    ['is not JSON', { text: 'hello' }, 'HANDSHAKE_FAILED', /not a JSON array/],
    ['is cut off', { text: '[{"size":', next: 'close' }, 'HANDSHAKE_FAILED', /closed early/],
    ['never ends', { text: `["${'x'.repeat(70_000)}` }, 'HANDSHAKE_FAILED', /too long/],
    ['lacks a field', { region: { size: null } }, 'HANDSHAKE_FAILED', /without its/],
    ['has a misaligned region', { region: { size: 5000 } }, 'HANDSHAKE_FAILED', /misaligned/],
    ['has overlapping regions', { region: { offset: 0 } }, 'HANDSHAKE_FAILED', /overlap/],
    ['has no regions', { text: '[]' }, 'INVALID_FILE', /describes 0 bytes/],
    ['asks for huge pages', { region: { page_size: 2 ** 21 } }, 'UNSUPPORTED', /huge pages/],
  ])('that %s is refused, and its process killed, since it would hang', async (_, plan, code, message) => {
    const server = await serve(await sample());
    const { exited } = startClient(server, plan);
    await expectCode(server.accept(), code, message);
    expect(await exited).toEqual([null, 'SIGKILL']);
    await eventually(() => expect(descriptors(handshakeDescriptors)).toEqual([]));
    await expectServed(server);
  });

  test.each([
    ['none', /without a descriptor/],
    ['pipe', /not a userfaultfd/],
  ])('whose descriptor is %s is refused, and its process left alone', async (descriptor, message) => {
    const server = await serve(await sample());
    const { child, exited } = startClient(server, { descriptor, next: 'wait' });
    await expectCode(server.accept(), 'HANDSHAKE_FAILED', message);
    await expectServed(server);
    child.stdin.end();
    expect(await exited).toEqual([0, null]);
  });

  test('that closes at once or stays silent is refused, and leaks no socket', async () => {
    const server = await serve(await sample(), { handshakeTimeoutMs: 30 });
    const before = descriptors(/socket:/).length;
    await once(connect(server.path).resume(), 'close');
    await expectCode(server.accept(), 'HANDSHAKE_FAILED', /in time/);
    const patient = await serve(await sample(), { handshakeTimeoutMs: 600_000 });
    connect(patient.path).resume().end();
    await expectCode(patient.accept(), 'HANDSHAKE_FAILED', /closed early/);
    await patient.close();
    await eventually(() => expect(descriptors(/socket:/).length).toBeLessThanOrEqual(before));
  });

  test('is not held up by silent connections', async () => {
    const server = await serve(await sample(), { handshakeTimeoutMs: 600_000 });
    const silent = Array.from({ length: 40 }, () => connect(server.path));
    await Promise.all(silent.map((socket) => once(socket, 'connect')));
    await expectServed(server);
    for (const socket of silent) socket.destroy();
  });
});

describe('a server', () => {
  test('has a private socket, which closing removes', async () => {
    const server = await serve(await sample());
    expect(statSync(server.path).mode & 0o777).toBe(0o600);
    const waiting = expectCode(server.accept(), 'CLOSED');
    await Promise.all([server.close(), server.close(), waiting]);
    expect(existsSync(server.path)).toBe(false);
    await expectCode(server.accept(), 'CLOSED');
  });

  test('gives its socket to another user as root, and otherwise says that it may not', async () => {
    const path = newPath();
    const serving = (await sample()).serve(path, { uid: 12345, gid: 12346 });
    if (process.getuid() === 0) {
      closing(await serving);
      expect(statSync(path)).toMatchObject({ uid: 12345, gid: 12346 });
    } else {
      await expectCode(serving, 'PERMISSION_DENIED');
      expect(existsSync(path)).toBe(false);
    }
  });

  test('replaces no file, needs its directory, and takes a long path', async () => {
    const image = await sample();
    const path = newPath();
    writeFileSync(path, 'mine');
    await expectCode(image.serve(path), 'ALREADY_EXISTS');
    expect(readFileSync(path, 'utf8')).toBe('mine');
    await expectCode(image.serve(join(newPath(), 'uffd')), 'FILE_NOT_FOUND');
    const deep = join(scratchDir(), 'd'.repeat(200));
    mkdirSync(deep);
    expect(statSync(closing(await image.serve(join(deep, 'uffd'))).path).isSocket()).toBe(true);
  });

  test('loses no guest to an accept that was aborted', async () => {
    const server = await serve(await sample());
    await expectCode(server.accept({ signal: AbortSignal.timeout(5) }), 'ABORTED');
    await expectServed(server);
  });
});

onEachBench('saveVmstate', (binary) => {
  test('writes the vmstate alone, and reports every other failure', async () => {
    const vm = await boot(binary);
    const path = newPath();
    await expectCode(saveVmstate(vm.apiSocket, path), 'FIRECRACKER_API');
    await vm.must('PATCH', '/vm', paused);
    await expectCode(saveVmstate(vm.apiSocket, path, { signal: AbortSignal.abort() }), 'ABORTED');
    await saveVmstate(vm.apiSocket, path);
    expect(statSync(path).size).toBeGreaterThan(0);

    // This fails with ENOTDIR too, but before there is a vmstate.
    await expectCode(saveVmstate(vm.apiSocket, join(path, 'below')), 'FIRECRACKER_API');
    await vm.close();
    await expectCode(saveVmstate(vm.apiSocket, path), 'FIRECRACKER_NOT_FOUND');
  });
});

test.each([
  ['exit-create', 'FIRECRACKER_EXITED', 600_000],
  ['hang-create', 'ABORTED', 50],
])('saveVmstate meets the simulator fault %s with %s', async (fault, code, patienceMs) => {
  const vm = await boot(simulator, { env: { VMFORK_SIMULATOR_FAULTS: fault } });
  await vm.must('PATCH', '/vm', paused);
  await expectCode(saveVmstate(vm.apiSocket, newPath(), { signal: AbortSignal.timeout(patienceMs) }), code);
});
