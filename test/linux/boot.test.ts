// The host that this suite runs on, and the boot files on Firecracker with none of vmfork's VM code between.
import { execFileSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import * as fs from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { programPath } from '#lib/base/programs.js';
import { findTool } from '#lib/base/run-tool.js';
import { bootArgsFor } from '#lib/images/build-steps.js';
import type { RootKind } from '#lib/images/index.js';
import { cpioArchive, initEntry } from '#lib/images/initrd.js';
import { type HandStarted, startByHand } from '../contract/by-hand.js';
import { debugfs, scratch } from '../images/harness.js';
import { firecrackerPath, fixtures, guestTimeoutMs, isEmulated } from './fixtures.js';

const hostTitle = `the emulated host${isEmulated ? '' : " (skipped: this machine's own KVM is in use)"}`;
describe.skipIf(!isEmulated)(hostTitle, () => {
  test('has the devices and file systems that VMs need', () => {
    for (const name of ['kvm', 'userfaultfd', 'net/tun', 'loop-control']) {
      fs.closeSync(fs.openSync(`/dev/${name}`, 'r+'));
    }
    const types = execFileSync('stat', ['-fc', '%T', tmpdir(), '/dev/shm', '/sys/fs/cgroup']).toString();
    expect(types.split('\n')).toEqual(['ext2/ext3', 'tmpfs', 'cgroup2fs', '']);
    expect(fs.readFileSync('/sys/fs/cgroup/cgroup.subtree_control', 'utf8')).toMatch(/cpu .*memory pids/);
    expect(fs.readFileSync('/proc/filesystems', 'utf8')).toContain('xfs');
  });

  test('makes taps, veths and NAT rules in a new namespace', () => {
    const script = `
      ip tuntap add tap0 mode tap
      ip link add near type veth peer name far
      nft 'add table inet t; add chain inet t c { type nat hook postrouting priority 100; }; add rule inet t c masquerade'
      ip -brief link && nft list ruleset`;
    expect(execFileSync('unshare', ['--net', 'sh', '-ec', script]).toString()).toMatch(
      /tap0.*far.*masquerade/s,
    );
  });
});

/** The real agent as init, and beside it a loop that runs each line from the console in the agent's root. */
async function initrdWithShell(dir: string): Promise<string> {
  const loop = 'while read -r line; do /busybox chroot /.. /bin/sh -c "$line"; echo "status=$?"; done';
  const script = `#!/busybox sh\n/busybox sh -c '${loop}' </dev/console &\nexec /agent\n`;
  const busybox = await findTool({ program: 'busybox', debianPackage: 'busybox-static' });
  const archive = cpioArchive([
    { ...initEntry(fs.readFileSync(busybox)), name: 'busybox' },
    { ...initEntry(fs.readFileSync(programPath('vmfork-agent'))), name: 'agent' },
    { name: 'dev/null', mode: fs.constants.S_IFCHR | 0o666, device: [1, 3] },
    initEntry(Buffer.from(script)),
  ]);
  const path = join(dir, 'initrd');
  fs.writeFileSync(path, Buffer.concat([fs.readFileSync(fixtures().debian.initrd), ...archive]));
  return path;
}

class Guest {
  #output = '';

  constructor(readonly vm: HandStarted) {
    onTestFinished(() => vm.close());
    vm.console.on('data', (text) => {
      this.#output += text;
    });
  }

  static async boot(rootKind: RootKind): Promise<Guest> {
    const { kernel, root } = fixtures().debian;
    const guest = new Guest(await startByHand(firecrackerPath()));
    const source = { kernel_image_path: kernel, initrd_path: await initrdWithShell(guest.vm.dir) };
    await guest.put('/machine-config', { vcpu_count: 1, mem_size_mib: 192 });
    await guest.put('/boot-source', { ...source, boot_args: bootArgsFor(rootKind) });
    if (rootKind === 'pmem')
      await guest.put('/pmem/root', { id: 'root', path_on_host: root, read_only: true });
    else {
      const drive = { drive_id: 'root', path_on_host: root, is_root_device: false, is_read_only: true };
      await guest.put('/drives/root', drive);
    }
    await guest.put('/vsock', { guest_cid: 3, uds_path: 'vsock' });
    await guest.put('/entropy', {});
    await guest.put('/balloon', { amount_mib: 0, deflate_on_oom: true });
    await guest.put('/actions', { action_type: 'InstanceStart' });
    await guest.#waitFor(/vmfork-agent ready/);
    return guest;
  }

  async put(path: string, body: object, method = 'PUT'): Promise<void> {
    expect(await this.vm.request(method, path, body)).toEqual({ status: 204, body: undefined });
  }

  /** What the command printed after the console echoed it. */
  async run(command: string): Promise<string> {
    this.#output = '';
    this.vm.console.write(`${command}\n`);
    await this.#waitFor(/status=\d+\r\n/);
    expect(this.#output).toContain('status=0');
    return this.#output.slice(this.#output.indexOf('\n') + 1);
  }

  /** How many KiB of the guest's memory it takes to read a file of the root. */
  async cacheGrowth(path: string): Promise<number> {
    const output = await this.run(
      `grep ^Cached /proc/meminfo; cat ${path} >/dev/null; grep ^Cached /proc/meminfo`,
    );
    const [before, after] = (output.match(/\d+(?= kB)/g) ?? []).map(Number);
    return after - before;
  }

  async #waitFor(pattern: RegExp): Promise<void> {
    await vi.waitFor(() => expect(this.#output).toMatch(pattern), { timeout: guestTimeoutMs, interval: 200 });
  }
}

describe('the Debian guest', () => {
  /** Over 3 MiB, and read by nothing during the boot. */
  const largeFile = '/usr/bin/perl';

  test('boots from a block device, with a driver for each device, and caches what it reads', async () => {
    const guest = await Guest.boot('block');
    const bound = await guest.run('cd /sys/module/virtio_net && echo /sys/bus/virtio/drivers/*/virtio[0-9]*');
    expect(bound).toMatch(/virtio_balloon.*virtio_blk.*virtio_rng.*vmw_vsock_virtio_transport/);
    expect(await guest.cacheGrowth(largeFile)).toBeGreaterThan(3000);
  });

  test('runs from pmem with no page cache, also after a snapshot is restored', async () => {
    const { root, rootKind } = fixtures().debian;
    expect(rootKind).toBe('pmem');
    const parent = await Guest.boot('pmem');
    expect(await parent.cacheGrowth(largeFile)).toBeLessThan(500);
    // This process has the root's pages mapped during the snapshot, and goes on to use others.
    const program = 'n = 6 * int(open("/in").read()); import decimal; print(decimal.Decimal(n))';
    await parent.run(`mkfifo /in /out; python3 -Sc '${program}' >/out & exec 3</out 4>/in; sleep 9999 &`);

    const dir = scratch();
    const [snapshot_path, memory] = [join(dir, 'vmstate'), join(dir, 'memory')];
    await parent.put('/vm', { state: 'Paused' }, 'PATCH');
    await parent.put('/snapshot/create', { snapshot_path, mem_file_path: memory });
    await parent.vm.close();
    const child = new Guest(await startByHand(firecrackerPath()));
    const mem_backend = { backend_type: 'File', backend_path: memory };
    await child.put('/snapshot/load', { snapshot_path, mem_backend, resume_vm: true });

    expect(await child.run('echo 7 >/in; exec 3</out; kill $(pidof sleep); cat <&3')).toMatch(/^42\r$/m);
    const expected = createHash('md5').update(await debugfs(root, 'cat /usr/bin/tar'), 'latin1');
    expect(await child.run('md5sum /usr/bin/tar')).toContain(expected.digest('hex'));
    expect(await child.cacheGrowth('/usr/bin/bash')).toBeLessThan(500);
  });
});
