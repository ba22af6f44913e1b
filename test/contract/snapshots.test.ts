import { existsSync, readFileSync, statSync, truncateSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { arenaFileOffset, checksumOf } from 'vmfork/testing';
import { benches, titleOf } from './by-hand.js';
import {
  boot,
  failedLoad,
  loadBody,
  mib,
  newFiles,
  page,
  pagesOfDiff,
  paused,
  restore,
  resumed,
  scratchDir,
  snapshot,
  start,
} from './steps.js';

const arenaOf = (files) => readFileSync(files.mem_file_path).subarray(arenaFileOffset);
const onePage = (index) => ({ offset: index * page, length: page });

for (const bench of benches) {
  const { binary } = bench;

  describe.skipIf(bench.skip)(`creating a snapshot on ${titleOf(bench)}`, () => {
    test('needs a paused VM', async () => {
      const vm = await boot(binary);
      const files = newFiles();
      expect(await vm.refusal('PUT', '/snapshot/create', files)).toContain('unavailable while running');
      expect(existsSync(files.snapshot_path)).toBe(false);
    });

    test('writes every page for a Full, over whatever the file held', async () => {
      const vm = await boot(binary);
      await vm.probe.fill({ mib: 1, seed: 1 });
      const files = newFiles();
      writeFileSync(files.mem_file_path, Buffer.alloc(8 * mib, 0xee));
      await snapshot(vm, 'Full', files);
      expect(checksumOf(arenaOf(files), 0)).toBe(await vm.probe.checksum());
    });

    test('writes for a Diff what changed since the last snapshot of either kind', async () => {
      const vm = await boot(binary, { track: true });
      await vm.probe.fill({ ...onePage(3), seed: 1 });
      expect(await pagesOfDiff(vm)).toEqual([3]);
      await vm.probe.fill({ ...onePage(600), seed: 1 });
      await vm.probe.fill({ ...onePage(700), seed: 0 });
      expect(await pagesOfDiff(vm)).toEqual([600, 700]);
      await vm.probe.fill({ ...onePage(5), seed: 1 });
      await snapshot(vm, 'Full');
      expect(await pagesOfDiff(vm)).toEqual([]);
    });

    test('makes a Diff sparse and of full length, and empties a file of another length first', async () => {
      const vm = await boot(binary, { track: true });
      await vm.probe.fill({ ...onePage(3), seed: 1 });
      const files = newFiles();
      writeFileSync(files.mem_file_path, Buffer.alloc(7 * mib, 0xee));
      await snapshot(vm, 'Diff', files);
      const { size, blocks } = statSync(files.mem_file_path);
      expect(size).toBe(8 * mib);
      expect(blocks * 512).toBeLessThan(size);
      const copy = await restore(binary, files);
      expect(await copy.probe.checksum()).toBe(await vm.probe.checksum());
    });

    test('writes every resident page for each Diff when it does not track', async () => {
      const vm = await boot(binary, { memoryMiB: 16 });
      await vm.probe.fill({ ...onePage(3), seed: 1 });
      expect(await pagesOfDiff(vm, 16)).toContain(3);
      const again = await pagesOfDiff(vm, 16);
      expect(again).toContain(3);
      expect(again).not.toContain(2000);
    });

    test('leaves a whole vmstate and all dirty pages when the memory path is not a directory', async () => {
      const vm = await boot(binary, { track: true });
      const full = await snapshot(vm, 'Full');
      await vm.probe.fill({ mib: 1, seed: 1 });
      const { snapshot_path } = newFiles();
      await vm.must('PATCH', '/vm', paused);
      expect(
        await vm.refusal('PUT', '/snapshot/create', { snapshot_path, mem_file_path: '/dev/null/x' }),
      ).toBe(
        'Create snapshot error: Cannot perform open on the memory backing file: Not a directory (os error 20)',
      );
      await snapshot(vm, 'Diff', full);
      const copy = await restore(binary, { ...full, snapshot_path });
      expect(await copy.probe.checksum()).toBe(await vm.probe.checksum());
    });

    test('says which file it could not write', async () => {
      const vm = await boot(binary);
      await vm.must('PATCH', '/vm', paused);
      const create = (changes) => vm.refusal('PUT', '/snapshot/create', { ...newFiles(), ...changes });
      expect(await create({ snapshot_path: 'absent/x' })).toMatch(
        /open on the snapshot backing file: .*error 2\)/,
      );
      expect(await create({ mem_file_path: '/dev/null' })).toMatch(
        /on the memory backing file: .*error 22\)/,
      );
    });
  });

  describe.skipIf(bench.skip)(`loading a snapshot on ${titleOf(bench)}`, () => {
    test('keeps the writes of each copy out of the file and out of the others', async () => {
      const parent = await boot(binary);
      await parent.probe.fill({ seed: 1 });
      const files = await snapshot(parent, 'Full');
      const [first, second] = [await restore(binary, files), await restore(binary, files)];
      await first.probe.fill({ mib: 1, seed: 2 });
      const original = await parent.probe.checksum();
      expect(await first.probe.checksum()).not.toBe(original);
      expect(await second.probe.checksum()).toBe(original);
      expect(checksumOf(arenaOf(files), 0)).toBe(original);
    });

    test('stays paused unless asked, and then answers a command that came before the load', async () => {
      const files = await snapshot(await boot(binary), 'Full');
      const vm = await start(binary);
      const info = vm.probe.info();
      await vm.must('PUT', '/snapshot/load', files);
      expect(await vm.must('GET', '/')).toMatchObject({ state: 'Paused' });
      await vm.must('PATCH', '/vm', resumed);
      expect(await info).toMatchObject({ vcpus: 1 });
    });

    test.for(['track_dirty_pages', 'enable_diff_snapshots'])(
      'tracks from the load on with %s',
      async (name) => {
        const parent = await boot(binary);
        await parent.probe.fill({ mib: 1, seed: 1 });
        const vm = await restore(binary, await snapshot(parent, 'Full'), { [name]: true });
        await vm.probe.fill({ ...onePage(900), seed: 2 });
        expect(await pagesOfDiff(vm)).toEqual([900]);
      },
    );

    test('does not inherit tracking', async () => {
      const vm = await restore(binary, await snapshot(await boot(binary, { track: true }), 'Full'));
      expect(await vm.must('GET', '/machine-config')).toMatchObject({ track_dirty_pages: false });
    });

    test('refuses, and lives on, without exactly one memory source or after boot configuration', async () => {
      const files = await snapshot(await boot(binary), 'Full');
      const vm = await start(binary);
      const load = (body) => vm.refusal('PUT', '/snapshot/load', body);
      expect(await load({ snapshot_path: files.snapshot_path })).toContain('missing field');
      expect(await load(loadBody(files, files))).toContain('too many fields');
      await vm.must('PUT', '/entropy', {});
      expect(await load(loadBody(files))).toContain('not allowed after configuring boot-specific resources');
      expect(await vm.must('GET', '/')).toMatchObject({ state: 'Not started' });
    });

    test('answers 400 and exits with 1 when the restoration fails', async () => {
      const files = await snapshot(await boot(binary), 'Full');
      const damaged = join(scratchDir(), 'damaged');
      const bytes = readFileSync(files.snapshot_path);
      bytes[bytes.length - 1] ^= 1;
      writeFileSync(damaged, bytes);
      const fail = async (changes) => failedLoad(await start(binary), loadBody(files, changes));
      expect(await fail({ snapshot_path: 'absent' })).toMatch(/Failed to open snapshot file: .*os error 2/);
      expect(await fail({ snapshot_path: damaged })).toContain('CRC');
      expect(await fail({ network_overrides: [{ iface_id: 'a', host_dev_name: 'b' }] })).toContain(
        'Unknown Network',
      );
      expect(await fail({ vsock_override: { uds_path: 'v.sock' } })).toContain('Unknown Vsock');
      expect(await fail({ mem_backend: { backend_type: 'Uffd', backend_path: 'absent' } })).toContain(
        'guest memory',
      );
      truncateSync(files.mem_file_path, 7 * mib);
      expect(await fail({})).toContain('Failed to load guest memory');
    });

    test('binds the vsock again, at its old path or at the override', async () => {
      const uds_path = join(scratchDir(), 'v.sock');
      const files = await snapshot(
        await boot(binary, { devices: { '/vsock': { guest_cid: 3, uds_path } } }),
        'Full',
      );
      expect(await failedLoad(await start(binary), loadBody(files))).toContain('Address already in use');
      const vm = await restore(binary, files, { vsock_override: { uds_path: 'own.sock' } });
      expect(statSync(join(vm.dir, 'own.sock')).isSocket()).toBe(true);
      expect(await vm.must('GET', '/vm/config')).toMatchObject({ vsock: { uds_path: 'own.sock' } });
    });
  });
}
