import { readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { gzipSync } from 'node:zlib';
import { afterEach, beforeEach, expect, test, vi } from 'vitest';
import { installKernel } from 'vmfork';
import { downloadsDir, installedKernels } from '#lib/base/downloads.js';
import { failure, scratch } from '../images/harness.js';
import { builtIn, sha256 } from '../images/samples.js';
import { kernelOf, md5, serveBucket } from './kernel-bucket.js';

const kernel = kernelOf('6.18.10');
const key = '20260201-b-0/x86_64/vmlinux-6.18.10';

beforeEach(() => {
  vi.stubEnv('XDG_CACHE_HOME', scratch());
  vi.stubEnv('VMFORK_KERNEL_MIRROR', 'none');
  // Even a bug in the choice of address must not lead anywhere else.
  const realFetch = fetch;
  vi.stubGlobal('fetch', (url: string, init: RequestInit) => {
    expect(new URL(url).hostname).toBe('127.0.0.1');
    return realFetch(url, init);
  });
});

afterEach(() => {
  vi.unstubAllEnvs();
  vi.unstubAllGlobals();
});

async function mirror(...args: Parameters<typeof serveBucket>) {
  const bucket = await serveBucket(...args);
  vi.stubEnv('VMFORK_KERNEL_MIRROR', bucket.url);
  return bucket;
}

test('the kernel of the newest build that has one is installed, once', async () => {
  const other = Buffer.from('another file');
  const { requests } = await mirror({
    'v1.15/x86_64/vmlinux-6.18.99': other,
    '20260101-a-0/x86_64/vmlinux-6.18.1': other,
    '20260201-b-0/x86_64/vmlinux-6.18.9': other,
    [key]: kernel,
    [`${key}.config`]: other,
    '20260201-b-0/x86_64/vmlinux-6.18.11-no-acpi': other,
    '20260201-b-0/x86_64/vmlinux-6.24.0': other,
    '20260301-c-0/aarch64/vmlinux-6.18.12': other,
  });
  const onProgress = vi.fn();
  const installed = await installKernel({ onProgress });
  expect(installed).toMatchObject({ version: '6.18.10', sha256: sha256(kernel), downloaded: true });
  expect(readFileSync(installed.path)).toEqual(kernel);
  expect(await installedKernels()).toEqual([{ version: '6.18.10', path: installed.path }]);
  expect(onProgress).toHaveBeenLastCalledWith(expect.objectContaining({ receivedBytes: kernel.length }));
  requests.length = 0;
  expect(await installKernel()).toEqual({ ...installed, downloaded: false });
  expect(requests).toEqual([]);
});

test('a series or a version is chosen, and an unknown one lists the others', async () => {
  await mirror({ [key]: kernel, '20260101-a-0/x86_64/vmlinux-6.1.7': kernelOf('6.1.7') });
  expect((await installKernel({ version: '6.18.10' })).version).toBe('6.18.10');
  expect((await installKernel({ version: '6.1' })).version).toBe('6.1.7');
  await expect(installKernel({ version: '6.18.1' })).rejects.toMatchObject(
    failure('NOT_FOUND', 'one of 6.18.10, 6.1.7'),
  );
});

test('installers may run at once, and a damaged kernel is replaced', async () => {
  await mirror({ [key]: kernel });
  const [{ path }] = await Promise.all([installKernel(), installKernel()]);
  writeFileSync(path, 'damaged');
  expect((await installKernel()).downloaded).toBe(true);
  expect(readFileSync(path)).toEqual(kernel);
  expect(readdirSync(downloadsDir('kernel'))).toEqual(['6.18.10']);
});

test('the checksum of an upload in parts is checked', async () => {
  const large = Buffer.concat([kernel, Buffer.alloc(9 * 2 ** 20)]);
  const etagAt = (cut: number) => () =>
    `${md5(Buffer.concat([md5(large.subarray(0, cut)), md5(large.subarray(cut))])).toString('hex')}-2`;
  await mirror({ [key]: large }, etagAt(100));
  await expect(installKernel()).rejects.toMatchObject(failure('INVALID_FILE', 'checksum in its listing'));
  await mirror({ [key]: large }, etagAt(8 * 2 ** 20));
  expect((await installKernel()).sha256).toBe(sha256(large));
});

test('a given SHA-256 stands in for the listing, and binds the cache too', async () => {
  await mirror({ [key]: kernel }, () => 'opaque');
  await expect(installKernel()).rejects.toMatchObject(failure('DOWNLOAD_FAILED', 'no checksum'));
  expect((await installKernel({ sha256: sha256(kernel).toUpperCase() })).downloaded).toBe(true);
  await expect(installKernel({ sha256: '0'.repeat(64) })).rejects.toMatchObject(
    failure('INVALID_FILE', 'given SHA-256'),
  );
});

const cut = Buffer.from(kernel);
cut.writeBigUInt64LE(1_000_000n, 0x28);
test.for<[string, Buffer, string, string?]>([
  ['a damaged download', kernel, 'checksum in its listing', '0'.repeat(32)],
  ['a page', Buffer.from('<html>'), 'not a whole, uncompressed Linux kernel'],
  ['a compressed kernel', gzipSync(kernel), 'not a whole'],
  ['a kernel that was uploaded in part', cut, 'not a whole'],
  ['a kernel for arm64', kernelOf('6.18.10', builtIn.boot, 183), 'for x86-64'],
  ['a kernel without virtio-mmio', kernelOf('6.18.10', builtIn.boot.slice(1)), 'lacks drivers.*virtio_mmio'],
  ['another version', kernelOf('6.18.100'), 'is Linux 6.18.100'],
])('%s leaves nothing behind', async ([, bytes, message, etag]) => {
  await mirror({ [key]: bytes }, etag ? () => etag : undefined);
  await expect(installKernel()).rejects.toMatchObject(
    failure('INVALID_FILE', `${message}.*nothing was installed`),
  );
  expect(readdirSync(downloadsDir('kernel'))).toEqual([]);
});

test('a server that is no bucket is named, and baseUrl beats the environment', async () => {
  const { url } = await mirror({ [key]: kernel });
  await expect(installKernel({ baseUrl: url.replace('bucket', 'page') })).rejects.toMatchObject(
    failure('DOWNLOAD_FAILED', 'not the listing.*VMFORK_KERNEL_MIRROR'),
  );
});

test('an abort leaves nothing behind', async () => {
  await mirror({ [key]: kernel });
  const controller = new AbortController();
  const installing = installKernel({ signal: controller.signal, onProgress: () => controller.abort() });
  await expect(installing).rejects.toMatchObject({ code: 'ABORTED' });
  expect(readdirSync(downloadsDir('kernel'))).toEqual([]);
});

test.for([{ version: '6' }, { version: '../6.18' }, { sha256: 'abc' }, { baseUrl: 'mirror' }])(
  '%j is refused',
  async (options) => {
    await expect(installKernel(options)).rejects.toThrow(new RegExp(`^${Object.keys(options)} must be`));
  },
);
