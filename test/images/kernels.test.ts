import { execFileSync } from 'node:child_process';
import { chmodSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterEach, describe, expect, test, vi } from 'vitest';
import { findHostKernel } from '#lib/images/default-kernel.js';
import { type BootFiles, type BootFilesOptions, prepareLayeredFiles } from '#lib/images/index.js';
import { StoreBuildCache } from '#lib/sandbox/build-cache.js';
import { build, failure, needing, saved, scratch } from './harness.js';
import {
  builtIn,
  bzImage,
  compress,
  type Files,
  kernelModule,
  release,
  rootTarOfFiles,
  vmlinux,
  writeFiles,
} from './samples.js';

const root = await rootTarOfFiles({ file: '' });
const buildWith = (options: Partial<BootFilesOptions>) => build(root, options);

afterEach(() => vi.unstubAllEnvs());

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

function cpio({ initrd }: Pick<BootFiles, 'initrd'>, ...args: string[]): Buffer {
  return execFileSync('cpio', ['--quiet', ...args], { input: readFileSync(initrd) });
}

function modulesIn(files: Pick<BootFiles, 'initrd'>): string[] {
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

  const debOf = (files: Files) => {
    const control = 'Package: sample\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: none\n';
    const cwd = scratch();
    chmodSync(join(writeFiles(join(cwd, 'tree'), { 'DEBIAN/control': control, ...files }), 'DEBIAN'), 0o755);
    execFileSync('dpkg-deb', ['-Zgzip', '--build', 'tree', 'sample.deb'], { cwd });
    return join(cwd, 'sample.deb');
  };

  const packages = await needing('comes from a Debian package, but not from a meta-package', 'dpkg-deb');
  test.skipIf(packages.skip)(packages.title, async () => {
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

  const withModules = (more: Files, extraModules?: string[]) =>
    buildWith({ kernel: saved(vmlinuz), modules: writeFiles(scratch(), moduleTree('', more)), extraModules });

  test('loads vmgenid where it is a module', async () => {
    expect(modulesIn(await withModules({ 'vmgenid.ko': kernelModule() }))).toContain('modules/08-vmgenid.ko');
  });

  test('loads extra modules once, after their dependencies, however they are spelt', async () => {
    const more = {
      'nf_tables.ko': kernelModule('nfnetlink,vsock'),
      'nfnetlink.ko': kernelModule(),
      'dm-mod.ko': kernelModule(),
    };
    const files = await withModules(more, ['nf-tables', 'ext4', 'dm_mod', 'nf_tables', 'overlay']);
    const extras = ['09-nfnetlink', '10-nf_tables', '11-dm_mod'].map((name) => `modules/${name}.ko`);
    expect(modulesIn(files)).toEqual([...loadOrder, ...extras]);
    await expect(withModules({}, ['fsue'])).rejects.toMatchObject(failure('NOT_FOUND', 'has no module fsue'));
  });

  test('names over a hundred modules so that they still sort in the order of loading', async () => {
    const names = Array.from({ length: 95 }, (_, index) => `extra${index}`);
    const more = Object.fromEntries(names.map((name) => [`${name}.ko`, kernelModule()]));
    const listed = modulesIn(await withModules(more, names));
    expect([listed.length, listed]).toEqual([104, listed.toSorted()]);
  });

  test('that comes without a list of its built-in modules shows them by its symbols', async () => {
    const kernel = saved(
      vmlinux([...builtIn.boot, '__initcall__kmod_nf_tables__9_90_nf_tables_module_init6']),
    );
    expect(modulesIn(await buildWith({ kernel, extraModules: ['nf-tables'] }))).toEqual([]);
    await expect(buildWith({ kernel, extraModules: ['nf'] })).rejects.toMatchObject(
      failure('NOT_FOUND', 'has no module nf.'),
    );
  });

  const caching = await needing('from a package is cached apart for each list of extra modules', 'dpkg-deb');
  test.skipIf(caching.skip)(caching.title, async () => {
    const kernel = debOf({ 'boot/vmlinuz': vmlinuz, ...moduleTree('lib/modules/') });
    const [store, from, agent] = [scratch(), saved(root), saved('')];
    const last = async (extraModules: string[]) => {
      const dir = scratch();
      const place = {
        dir: join(dir, 'image'),
        cache: new StoreBuildCache(store, dir),
        memoryMiB: 512,
        maxDevices: 6,
      };
      return modulesIn(await prepareLayeredFiles({ ...place, from, kernel, agent, extraModules })).at(-1);
    };
    expect([await last([]), await last(['unrelated']), await last([])]).toEqual(
      ['08-overlay', '09-unrelated', '08-overlay'].map((name) => `modules/${name}.ko`),
    );
  });

  const install = (kernels: Files) => {
    const cache = scratch();
    vi.stubEnv('XDG_CACHE_HOME', cache);
    writeFiles(join(cache, 'vmfork/kernel/x86_64'), kernels);
  };

  test('defaults to the newest that setup installed', async () => {
    const newest = vmlinux([...builtIn.boot, 'newest']);
    install({ '6.9.1/vmlinux': vmlinux(builtIn.boot), '6.18.2/vmlinux': newest, '6.19.0/other': '' });
    expect(readFileSync((await buildWith({ kernel: undefined })).kernel)).toEqual(newest);
  });

  test('that setup installed says how to replace it once it is damaged', async () => {
    install({ '6.18.2/vmlinux': 'damaged' });
    await expect(buildWith({ kernel: undefined })).rejects.toMatchObject(
      failure('INVALID_FILE', 'Remove .*6.18.2, and run "npx vmfork setup"'),
    );
  });

  test.for<[string, Files, string | undefined]>([
    ['none is installed', {}, undefined],
    ['modules are named', { '6.18.2/vmlinux': vmlinux(builtIn.boot) }, 'modules'],
  ])(
    "defaults to the host's when %s, and says what to do on a host that has none",
    async ([, kernels, modules]) => {
      install(kernels);
      const hostKernel = await findHostKernel().catch(() => undefined);
      const stop = new Error('The choice of kernel is all that this test needs.');
      const onProgress = ({ message }: { message: string }) => {
        throw Object.assign(stop, { progress: message });
      };
      await expect(buildWith({ kernel: undefined, modules, onProgress })).rejects.toMatchObject(
        hostKernel
          ? { cause: { progress: `Reading the kernel ${hostKernel.path}` } }
          : { message: expect.stringMatching('/boot/vmlinuz-.*npx vmfork setup') },
      );
    },
  );
});
