// What the simulator does beyond the contract: its knobs, and what needs no hardware.
import { spawnSync } from 'node:child_process';
import { existsSync, readFileSync } from 'node:fs';
import { connect } from 'node:net';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { describe, expect, test } from 'vitest';
import { simulator } from 'vmfork/testing';
import {
  balloon,
  boot,
  configure,
  drive,
  eventually,
  failedLoad,
  instanceStart,
  loadBody,
  mib,
  newDisk,
  newFiles,
  page,
  pagesOfDiff,
  paused,
  restore,
  resumed,
  serve,
  snapshot,
  start,
} from '../contract/steps.js';

const faults = (list) => ({ env: { VMFORK_SIMULATOR_FAULTS: list } });
const release = (version) => ({ env: { VMFORK_SIMULATOR_VERSION: version } });
const run = (args, { env } = { env: {} }) => spawnSync(simulator, args, { env, encoding: 'utf8' });

describe('the simulator', () => {
  test('says that it is simulated', async () => {
    expect(run(['--version']).stdout).toBe('Firecracker v1.16.1\nsimulated by vmfork\n');
    const lines = readFileSync(join((await boot(simulator)).dir, 'log'), 'utf8')
      .trimEnd()
      .split('\n');
    expect(lines.length).toBeGreaterThan(1);
    expect(lines.filter((line) => !line.includes('simulated'))).toEqual([]);
  });

  test('boots any ELF file in 2 MiB, and restores it', async () => {
    const devices = { '/boot-source': { kernel_image_path: process.execPath } };
    const files = await snapshot(await boot(simulator, { memoryMiB: 2, devices }), 'Full');
    const copy = await restore(simulator, files, { mem_backend: (await serve(files)).backend });
    expect(await copy.probe.info()).toEqual({ arenaBytes: 0, vcpus: 1 });
  });

  test('lets a process that is not its ancestor read its memory', async () => {
    const files = await snapshot(await boot(simulator), 'Full');
    const handler = await serve(files);
    await restore(simulator, files, { mem_backend: handler.backend });
    expect(await handler.first('handshake')).toMatchObject({ readable: true });
  });

  test('counts neither reads nor discards as dirty', async () => {
    const vm = await boot(simulator, { track: true, devices: balloon });
    await vm.probe.checksum();
    await vm.probe.discard({ mib: 1 });
    await vm.probe.touch({ offset: 7 * page, length: page, write: true });
    expect(await pagesOfDiff(vm)).toEqual([7]);
  });

  test('records a network interface without a tap, and its override', async () => {
    const devices = { '/network-interfaces/eth0': { iface_id: 'eth0', host_dev_name: 'tap0' } };
    const network_overrides = [{ iface_id: 'eth0', host_dev_name: 'tap7' }];
    const files = await snapshot(await boot(simulator, { devices }), 'Full');
    const copy = await restore(simulator, files, { network_overrides });
    expect(await copy.must('GET', '/vm/config')).toMatchObject({ 'network-interfaces': network_overrides });
  });

  test('refuses every vsock connection', async () => {
    const vm = await boot(simulator, { devices: { '/vsock': { guest_cid: 3, uds_path: 'v.sock' } } });
    const socket = connect(join(vm.dir, 'v.sock'));
    socket.write('CONNECT 52\n');
    expect(await text(socket)).toBe('');
  });

  test('loses nothing of a flood that is far larger than a pipe', async () => {
    const vm = await boot(simulator);
    let bytes = 0;
    vm.console.on('data', (chunk) => (bytes += chunk.length));
    await vm.probe.flood(2 * mib);
    expect(bytes).toBe(2 * mib + '=tag\n'.length);
  });

  test('names what it does not simulate', async () => {
    const vm = await start(simulator);
    const machine = { vcpu_count: 1, mem_size_mib: 8, huge_pages: '2M' };
    expect(await vm.refusal('PUT', '/machine-config', machine)).toContain('not simulated');
    expect(await vm.refusal('PUT', '/mmds', {})).toContain('without being simulated');
    expect(run(['--no-api'])).toMatchObject({
      status: 153,
      stderr: expect.stringContaining('not simulated'),
    });
  });

  test.for([
    faults('fail-lunch'),
    faults('fail-pause@0'),
    faults('fail-pause@x'),
    release('1.16'),
    release('new'),
  ])('refuses to start with $env', (options) => {
    const [name] = Object.keys(options.env);
    expect(run(['--version'], options)).toMatchObject({ status: 152, stderr: expect.stringContaining(name) });
  });
});

describe('VMFORK_SIMULATOR_FAULTS', () => {
  test('fails a call every time, or only the n-th, and changes nothing', async () => {
    const devices = drive('a', newDisk());
    const vm = await boot(simulator, {
      devices,
      ...faults('fail-pause@1,fail-resume@1,fail-create,fail-drive'),
    });
    expect(await vm.refusal('PATCH', '/vm', paused)).toContain('fail-pause');
    await vm.probe.ping();
    await vm.must('PATCH', '/vm', paused);
    for (const files of [newFiles(), newFiles()]) {
      expect(await vm.refusal('PUT', '/snapshot/create', files)).toContain('fail-create');
    }
    expect(await vm.refusal('PATCH', '/drives/a', { drive_id: 'a' })).toContain('fail-drive');
    expect(await vm.refusal('PATCH', '/vm', resumed)).toContain('fail-resume');
    expect(await vm.must('GET', '/')).toMatchObject({ state: 'Paused' });
    await vm.must('PATCH', '/vm', resumed);
    await vm.probe.ping();
  });

  test('fails a boot and a load', async () => {
    const vm = await start(simulator, faults('fail-boot@1'));
    await configure(vm);
    expect(await vm.refusal('PUT', '/actions', instanceStart)).toContain('fail-boot');
    await vm.must('PUT', '/actions', instanceStart);
    const body = loadBody(await snapshot(vm, 'Full'));
    expect(await failedLoad(await start(simulator, faults('fail-load')), body)).toContain('fail-load');
  });

  test('exits instead of answering', async () => {
    const vm = await boot(simulator, faults('exit-pause'));
    await expect(vm.request('PATCH', '/vm', paused)).rejects.toMatchObject({ code: 'ECONNRESET' });
    expect(await vm.exited).toEqual({ code: 1, signal: null });
  });

  test('never answers', async () => {
    const vm = await boot(simulator, faults('hang-pause'));
    const outcome = vm.request('PATCH', '/vm', paused).catch((error) => error.code);
    await eventually(() => expect(readFileSync(join(vm.dir, 'log'), 'utf8')).toContain('Paused'));
    await vm.close();
    expect(await outcome).toBe('ECONNRESET');
  });

  test('withholds the vmstate when the memory path is not a directory, and only then', async () => {
    const vm = await boot(simulator, faults('no-vmstate-on-enotdir'));
    const files = { ...newFiles(), mem_file_path: '/dev/null/x' };
    await vm.must('PATCH', '/vm', paused);
    expect(await vm.refusal('PUT', '/snapshot/create', files)).toContain(
      'memory backing file: Not a directory',
    );
    expect(existsSync(files.snapshot_path)).toBe(false);
    expect(existsSync((await snapshot(vm, 'Full')).snapshot_path)).toBe(true);
  });

  test.for([
    ['fail-memory-write', 'No space left', [3]],
    ['fail-memory-sync', 'Input/output error', []],
  ] as const)('%s leaves the dirty pages as Firecracker would', async ([fault, reason, dirty]) => {
    const vm = await boot(simulator, { track: true, ...faults(`${fault}@1`) });
    await vm.probe.fill({ offset: 3 * page, length: page, seed: 1 });
    await vm.must('PATCH', '/vm', paused);
    expect(await vm.refusal('PUT', '/snapshot/create', { snapshot_type: 'Diff', ...newFiles() })).toContain(
      reason,
    );
    expect(await pagesOfDiff(vm)).toEqual(dirty);
  });
});

describe('VMFORK_SIMULATOR_VERSION', () => {
  test.for([
    ['network_overrides', [], '1.11.0', '1.12.0'],
    ['track_dirty_pages', true, '1.12.1', '1.13.0'],
    ['clock_realtime', false, '1.15.0', '1.14.4'],
    ['vsock_override', null, '1.15.1', '1.16.0'],
    ['huge_pages', 'Snapshot', '1.16.1', '1.17.0-dev'],
  ] as const)('knows %s only in the releases that have it', async ([field, value, without, having]) => {
    const body = loadBody(await snapshot(await boot(simulator, release(having)), 'Full'), { [field]: value });
    const older = await start(simulator, release(without));
    expect(await older.refusal('PUT', '/snapshot/load', body)).toContain(`unknown field \`${field}\``);
    const newer = await start(simulator, release(having));
    await newer.must('PUT', '/snapshot/load', body);
    expect(await newer.must('GET', '/version')).toEqual({ firecracker_version: having });
  });

  test('refuses the vmstate of another format', async () => {
    const files = await snapshot(await boot(simulator, release('1.15.0')), 'Full');
    expect(await failedLoad(await start(simulator), loadBody(files))).toContain('9.0.0');
  });

  test('has no Diff without tracking and no /serial in 1.12', async () => {
    const idle = await start(simulator, release('1.12.1'));
    expect(await idle.refusal('PUT', '/serial', {})).toContain('Invalid request method and/or path');
    const vm = await boot(simulator, release('1.12.1'));
    await vm.must('PATCH', '/vm', paused);
    const body = { snapshot_type: 'Diff', ...newFiles() };
    expect(await vm.refusal('PUT', '/snapshot/create', body)).toContain('dirty page tracking disabled');
  });

  test('shakes hands as 1.11 did', async () => {
    const old = release('1.11.0');
    const files = await snapshot(await boot(simulator, { memoryMiB: 3400, track: true, ...old }), 'Diff');
    const handler = await serve(files);
    const vm = await restore(simulator, files, { mem_backend: handler.backend }, old);
    const region = { base_host_virt_addr: expect.any(Number), page_size_kib: page };
    const { features, regions } = await handler.first('handshake');
    expect(features).toBe(0);
    expect(regions).toEqual([
      { ...region, offset: 0, size: 3328 * mib },
      { ...region, offset: 3328 * mib, size: 72 * mib },
    ]);
    await handler.first('closed');
    await vm.probe.ping();
  });
});
