import { describe, expect, test } from 'vitest';
import { probeGuest } from 'vmfork/testing';
import { benches, titleOf } from './by-hand.js';
import {
  balloon,
  boot,
  configure,
  drive,
  instanceStart,
  mib,
  newDisk,
  newFiles,
  paused,
  resumed,
  start,
} from './steps.js';

const machine = { vcpu_count: 1, mem_size_mib: 8 };
const disk = { drive_id: 'a', path_on_host: probeGuest.kernel, is_root_device: false, is_read_only: true };

for (const bench of benches) {
  const { binary } = bench;

  describe.skipIf(bench.skip)(`configuring ${titleOf(bench)}`, () => {
    test('refuses bad bodies, and says why', async () => {
      const vm = await start(binary);
      const cases = [
        ['/machine-config', { ...machine, colour: 1 }, /unknown field `colour`/],
        ['/machine-config', { vcpu_count: 1 }, /missing field `mem_size_mib`/],
        ['/machine-config', { ...machine, smt: 'yes' }, /invalid type/],
        ['/machine-config', { ...machine, vcpu_count: 0 }, /vCPU/],
        ['/machine-config', { ...machine, vcpu_count: 33 }, /vCPU/],
        ['/machine-config', { ...machine, mem_size_mib: 0 }, /memory size/],
        ['/boot-source', { kernel_image_path: 'absent' }, /kernel file cannot be opened.*os error 2/],
        ['/boot-source', { kernel_image_path: probeGuest.kernel, initrd_path: 'absent' }, /initrd file/],
        [
          '/boot-source',
          { kernel_image_path: probeGuest.kernel, boot_args: 'x'.repeat(2048) },
          /command line/,
        ],
        ['/drives/a', { ...disk, path_on_host: 'absent' }, /backing file: .*\(os error 2\) absent/],
        ['/drives/a', { ...disk, cache_type: 'Fast' }, /unknown variant `Fast`/],
        ['/drives/a', { ...disk, rate_limiter: { ops: { size: 1 } } }, /missing field `refill_time`/],
        ['/drives/b', disk, /does not match/],
        ['/drives/a-b', { ...disk, drive_id: 'a-b' }, /alphanumeric characters and underscores/],
        ['/vsock', { guest_cid: 3, uds_path: 'log' }, /os error 98/],
        ['/actions', instanceStart, /without kernel configuration/],
      ] as const;
      for (const [path, body, reason] of cases) expect(await vm.refusal('PUT', path, body)).toMatch(reason);
    });

    test('refuses a second root drive', async () => {
      const vm = await start(binary);
      await vm.must('PUT', '/drives/a', { ...disk, is_root_device: true });
      const second = { ...disk, drive_id: 'b', is_root_device: true };
      expect(await vm.refusal('PUT', '/drives/b', second)).toContain('root block device already exists');
    });

    test('refuses to start a kernel that is not an ELF file, or that does not fit', async () => {
      const vm = await start(binary);
      await configure(vm, { devices: { '/boot-source': { kernel_image_path: newDisk() } } });
      expect(await vm.refusal('PUT', '/actions', instanceStart)).toMatch(/^Start microvm error: .*kernel/);
      await configure(vm, { memoryMiB: 1 });
      expect(await vm.refusal('PUT', '/actions', instanceStart)).toMatch(/^Start microvm error/);
    });

    test('reports its configuration with the defaults filled in', async () => {
      const path = newDisk(2 * mib);
      const devices = {
        ...balloon,
        ...drive('a', path),
        '/entropy': {},
        '/pmem/p': { id: 'p', path_on_host: path, read_only: true },
        '/vsock': { guest_cid: 3, uds_path: 'v.sock' },
      };
      const vm = await boot(binary, { vcpus: 2, track: true, devices });
      const expected = {
        vcpu_count: 2,
        mem_size_mib: 8,
        smt: false,
        track_dirty_pages: true,
        huge_pages: 'None',
      };
      expect(await vm.must('GET', '/machine-config')).toEqual(expected);
      expect(await vm.must('GET', '/vm/config')).toMatchObject({
        balloon: { amount_mib: 0, deflate_on_oom: false, stats_polling_interval_s: 0 },
        'boot-source': { kernel_image_path: probeGuest.kernel, initrd_path: null },
        drives: [
          { drive_id: 'a', path_on_host: path, is_read_only: false, cache_type: 'Unsafe', socket: null },
        ],
        entropy: { rate_limiter: null },
        'machine-config': expected,
        'memory-hotplug': null,
        'network-interfaces': [],
        pmem: [{ id: 'p', path_on_host: path, read_only: true, root_device: false }],
        vsock: { guest_cid: 3, uds_path: 'v.sock' },
      });
    });

    test('allows each call only on its side of the start', async () => {
      const idle = await start(binary);
      expect(await idle.refusal('PATCH', '/vm', paused)).toContain('not supported before starting');
      expect(await idle.refusal('PUT', '/snapshot/create', newFiles())).toContain(
        'not supported before starting',
      );
      const running = await boot(binary);
      expect(await running.refusal('PUT', '/machine-config', machine)).toContain(
        'not supported after starting',
      );
      expect(await running.refusal('PUT', '/actions', instanceStart)).toContain(
        'not supported after starting',
      );
    });

    test('pauses and resumes, also twice over, and answers no command in between', async () => {
      const vm = await boot(binary);
      await vm.must('PATCH', '/vm', paused);
      let isAnswered = false;
      const ping = vm.probe.ping().then(() => (isAnswered = true));
      await vm.must('PATCH', '/vm', paused);
      expect(await vm.must('GET', '/')).toMatchObject({ state: 'Paused' });
      expect(isAnswered).toBe(false);
      await vm.must('PATCH', '/vm', resumed);
      await vm.must('PATCH', '/vm', resumed);
      expect(await vm.must('GET', '/')).toMatchObject({ state: 'Running' });
      expect(await ping).toBe(true);
    });

    test("changes the balloon's target", async () => {
      const vm = await boot(binary, { devices: balloon });
      await vm.probe.discard({ mib: 1 });
      await vm.must('PATCH', '/balloon', { amount_mib: 2 });
      expect(await vm.must('GET', '/balloon')).toMatchObject({ amount_mib: 2 });
    });
  });
}
