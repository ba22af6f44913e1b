import { execFileSync } from 'node:child_process';
import { chmodSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import type { BootFiles, BootFilesOptions } from '#lib/images/index.js';
import { findHostKernel } from '#lib/images/kernel-source.js';
import { build, failure, needing, saved, scratch } from './harness.js';
import {
  builtIn,
  bzImage,
  compress,
  type Files,
  kernelModule,
  release,
  tarOfFiles,
  vmlinux,
  writeFiles,
} from './samples.js';

const root = await tarOfFiles({ file: '' });
const buildWith = (options: Partial<BootFilesOptions>) => build(root, options);

function moduleTree(prefix: string, changes: Files = {}): Files {
  const files = {
    'modules.builtin': 'kernel/fs/ext4/ext4.ko\n',
    'kernel/virtio_ring.ko': kernelModule(),
    'kernel/virtio_mmio.ko': kernelModule('virtio_ring'),
    'kernel/block/virtio_blk.ko.gz': compress('gzip', kernelModule('virtio_ring')),
    'kernel/net/virtio_net.ko': kernelModule('virtio_ring'),
    'kernel/net/vsock.ko': kernelModule(),
    'kernel/net/vmw_vsock_virtio_transport.ko': kernelModule('vsock,virtio_ring'),
    'kernel/virtio_balloon.ko': kernelModule(),
    'kernel/virtio-rng.ko': kernelModule(),
    'kernel/overlay.ko': kernelModule(),
    'kernel/unrelated.ko': kernelModule(),
    ...changes,
  };
  return Object.fromEntries(
    Object.entries(files).map(([name, data]) => [`${prefix}${release}/${name}`, data]),
  );
}

const loadOrder = [
  '00-virtio_ring',
  '01-virtio_mmio',
  '02-virtio_blk',
  '03-virtio_net',
  '04-vsock',
  '05-vmw_vsock_virtio_transport',
  '06-virtio_balloon',
  '07-virtio_rng',
  '08-overlay',
].map((name) => `modules/${name}.ko`);

function cpio({ initrd }: BootFiles, ...args: string[]): Buffer {
  return execFileSync('cpio', ['--quiet', ...args], { input: readFileSync(initrd) });
}

function modulesIn(files: BootFiles): string[] {
  return (
    cpio(files, '-t')
      .toString()
      .match(/^modules\/.+/gm) ?? []
  );
}

const kernels = await needing('a kernel', 'cpio');
describe.skipIf(kernels.skip)(kernels.title, async () => {
  const vmlinuz = bzImage(vmlinux(), 'gzip');

  test('with its drivers built in is used as it is, with the agent as init', async () => {
    const files = await buildWith({});
    expect(readFileSync(files.kernel)).toEqual(vmlinux(builtIn.boot));
    expect(cpio(files, '-i', '--to-stdout', 'init').toString()).toBe('the agent');
    expect(cpio(files, '-tv').toString()).toMatch(/^crw-.* 5, +1 .*dev\/console$/m);
    expect(modulesIn(files)).toEqual([]);
  });

  for (const command of ['gzip', 'bzip2', 'xz', 'zstd', 'lz4 -l']) {
    const { title, skip } = await needing(
      `is taken out of a vmlinuz made with ${command}`,
      command.split(' ')[0],
    );
    test.skipIf(skip)(title, async () => {
      const files = await buildWith({ kernel: saved(bzImage(vmlinux(builtIn.boot), command)) });
      expect(readFileSync(files.kernel)).toEqual(vmlinux(builtIn.boot));
    });
  }

  test('brings the modules beside it, uncompressed, each after its dependencies', async () => {
    const dir = writeFiles(scratch(), { 'boot/vmlinuz': vmlinuz, ...moduleTree('lib/modules/') });
    const files = await buildWith({ kernel: join(dir, 'boot/vmlinuz') });
    expect(modulesIn(files)).toEqual(loadOrder);
    expect(cpio(files, '-i', '--to-stdout', loadOrder[2])).toEqual(kernelModule('virtio_ring'));
  });

  test.for(['', release])('takes its modules from a named directory (%j)', async (name) => {
    const modules = join(writeFiles(scratch(), moduleTree('')), name);
    expect(modulesIn(await buildWith({ kernel: saved(vmlinuz), modules }))).toEqual(loadOrder);
  });

  const packages = await needing('comes from a Debian package, but not from a meta-package', 'dpkg-deb');
  test.skipIf(packages.skip)(packages.title, async () => {
    const debOf = (files: Files) => {
      const control = 'Package: sample\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: none\n';
      const cwd = scratch();
      chmodSync(
        join(writeFiles(join(cwd, 'tree'), { 'DEBIAN/control': control, ...files }), 'DEBIAN'),
        0o755,
      );
      execFileSync('dpkg-deb', ['-Zgzip', '--build', 'tree', 'sample.deb'], { cwd });
      return join(cwd, 'sample.deb');
    };
    const kernel = debOf({ [`boot/vmlinuz-${release}`]: vmlinuz, ...moduleTree('usr/lib/modules/') });
    const files = await buildWith({ kernel });
    expect(readFileSync(files.kernel)).toEqual(vmlinux());
    expect(modulesIn(files)).toEqual(loadOrder);
    await expect(buildWith({ kernel: debOf({}) })).rejects.toMatchObject(
      failure('INVALID_FILE', 'meta-package'),
    );
  });

  test('has a driver found whose name spans two of the slices that are searched', async () => {
    const padding = 'x'.repeat(2 ** 20 - vmlinux().length - 5);
    await expect(buildWith({ kernel: saved(vmlinux([padding, ...builtIn.boot])) })).resolves.toBeDefined();
  });

  test('gets a root on pmem only if it supports DAX', async () => {
    const kernel = saved(vmlinux([...builtIn.boot, ...builtIn.dax]));
    const onPmem = { rootKind: 'pmem', bootArgs: expect.stringMatching(/root=\/dev\/pmem0 .*rootflags=dax/) };
    const onBlock = { rootKind: 'block', bootArgs: expect.stringContaining('vmfork.root=/dev/vda') };
    expect(await buildWith({ kernel })).toMatchObject(onPmem);
    expect(await buildWith({ kernel, root: 'block' })).toMatchObject(onBlock);
    const withoutDax = saved(vmlinux([...builtIn.boot, ...builtIn.dax, 'dax option not supported']));
    expect(await buildWith({ kernel: withoutDax })).toMatchObject(onBlock);
    await expect(buildWith({ root: 'pmem' })).rejects.toMatchObject(failure('UNSUPPORTED', 'CONFIG_FS_DAX'));
  });

  test.for<[string, string, Buffer]>([
    ['UNSUPPORTED', 'lacks drivers.*virtio_blk.*No modules were found', vmlinuz],
    ['UNSUPPORTED_PLATFORM', 'another processor', vmlinux(builtIn.boot, 183)],
    ['INVALID_FILE', 'not a Linux kernel', Buffer.from('<html>Not found</html>')],
    ['INVALID_FILE', 'not a Linux kernel', Buffer.alloc(0)],
    ['INVALID_FILE', 'not a Linux kernel', kernelModule()],
    ['INVALID_FILE', 'cut short', vmlinuz.subarray(0, 1150)],
  ])('is refused with %s: %s', async ([code, message, bytes]) => {
    await expect(buildWith({ kernel: saved(bytes) })).rejects.toMatchObject(failure(code, message));
  });

  test.for<[string, string, Buffer]>([
    ['INVALID_FILE', 'is for Linux 5.10.0', kernelModule('', '5.10.0')],
    ['INVALID_FILE', 'overlay .* is damaged', kernelModule().subarray(0, 100)],
    ['UNSUPPORTED', 'lacks drivers.*: absent', kernelModule('absent')],
  ])('is refused for its modules with %s: %s', async ([code, message, bytes]) => {
    const modules = writeFiles(scratch(), moduleTree('', { 'kernel/overlay.ko': bytes }));
    await expect(buildWith({ kernel: saved(vmlinuz), modules })).rejects.toMatchObject(
      failure(code, message),
    );
  });

  test("defaults to the host's, and says what to do on a host that has none", async () => {
    const hostKernel = await findHostKernel().catch(() => undefined);
    const stop = new Error('The choice of kernel is all that this test needs.');
    const onProgress = ({ message }: { message: string }) => {
      throw Object.assign(stop, { progress: message });
    };
    await expect(buildWith({ kernel: undefined, onProgress })).rejects.toMatchObject(
      hostKernel
        ? { cause: { progress: `Reading the kernel ${hostKernel}` } }
        : failure('FILE_NOT_FOUND', 'no kernel at /boot/vmlinuz-.*apt-get download'),
    );
  });
});
