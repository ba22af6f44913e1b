import { createHash, randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { mkdirSync, mkdtempSync, readdirSync, readFileSync, rmSync, statSync, utimesSync } from 'node:fs';
import { createServer, type Server, type ServerResponse } from 'node:http';
import type { AddressInfo } from 'node:net';
import { homedir, tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { buffer } from 'node:stream/consumers';
import { gzipSync } from 'node:zlib';
import { pack } from 'tar-stream';
import { afterEach, beforeEach, expect, test, vi } from 'vitest';
import { downloadsDir } from '#lib/base/downloads.js';
import { cachedFirecracker, installFirecracker } from '#lib/firecracker/install.js';

const arch = process.arch === 'x64' ? 'x86_64' : 'aarch64';
const assetOf = (version = '1.16.1') => `/mirror/v${version}/firecracker-v${version}-${arch}.tgz`;
const memberOf = (name: string, version = '1.16.1') =>
  `release-v${version}-${arch}/${name}-v${version}-${arch}`;
const firecrackerCacheDir = () => downloadsDir('firecracker');
const routes = new Map<string, Buffer | string | ((response: ServerResponse) => void)>();
let home: string;
let server: Server;
let origin: string;

beforeEach(async () => {
  routes.clear();
  server = createServer(({ url = '' }, response) => {
    const route = routes.get(url);
    if (typeof route === 'function') route(response);
    else if (route === undefined) response.writeHead(404).end();
    else response.end(route);
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  origin = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
  home = mkdtempSync(join(tmpdir(), 'vmfork-install-'));
  vi.stubEnv('XDG_CACHE_HOME', home);
  vi.stubEnv('VMFORK_FIRECRACKER_MIRROR', `${origin}/mirror/`);
  // Even a bug in the choice of address must not lead anywhere else.
  const realFetch = fetch;
  vi.stubGlobal('fetch', (url: string, init: RequestInit) => {
    expect(new URL(url).origin).toBe(origin);
    return realFetch(url, init);
  });
});

afterEach(() => {
  vi.unstubAllEnvs();
  vi.unstubAllGlobals();
  server.close().closeAllConnections();
  rmSync(home, { recursive: true });
});

/** A null member is a symbolic link. */
async function archiveOf(members: Record<string, string | Buffer | null>): Promise<Buffer> {
  const tar = pack();
  for (const [name, content] of Object.entries(members)) {
    if (content === null) tar.entry({ name, type: 'symlink', linkname: 'elsewhere' });
    else tar.entry({ name }, content);
  }
  tar.finalize();
  return gzipSync(await buffer(tar as AsyncIterable<Buffer>));
}

function offer(archive: Buffer, version?: string): Buffer {
  const sum = createHash('sha256').update(archive).digest('hex');
  routes.set(assetOf(version), archive).set(`${assetOf(version)}.sha256.txt`, `${sum}  firecracker.tgz\n`);
  return archive;
}

async function offerRelease(version = '1.16.1'): Promise<Buffer> {
  const archive = await archiveOf({
    [`${memberOf('firecracker', version)}.debug`]: randomBytes(300_000),
    [memberOf('firecracker', version)]: `firecracker ${version}`,
    '../outside': 'ignored',
    [memberOf('jailer', version)]: `jailer ${version}`,
  });
  return offer(archive, version);
}

test('a release is installed once, with only its two programs', async () => {
  const archive = await offerRelease();
  expect(await cachedFirecracker()).toBeUndefined();
  const onProgress = vi.fn();
  const installed = await installFirecracker({ onProgress });
  expect(installed).toMatchObject({
    version: '1.16.1',
    downloaded: true,
    firecracker: await cachedFirecracker(),
  });
  expect(readFileSync(installed.firecracker, 'utf8')).toBe('firecracker 1.16.1');
  expect(readFileSync(installed.jailer, 'utf8')).toBe('jailer 1.16.1');
  expect(statSync(installed.jailer).mode & 0o100).toBe(0o100);
  expect(readdirSync(firecrackerCacheDir(), { recursive: true }).sort()).toEqual([
    '1.16.1',
    '1.16.1/firecracker',
    '1.16.1/jailer',
  ]);
  expect(onProgress).toHaveBeenLastCalledWith({ receivedBytes: archive.length, totalBytes: archive.length });
  routes.clear();
  expect(await installFirecracker({ version: 'v1.16.1' })).toEqual({ ...installed, downloaded: false });
});

test('baseUrl beats the environment, and redirects are followed', async () => {
  await offerRelease();
  for (const [path, content] of [...routes]) {
    routes.delete(path);
    routes.set(`/store${path}`, content);
    routes.set(`/other${path}`, (response) => response.writeHead(302, { location: `/store${path}` }).end());
  }
  expect((await installFirecracker({ baseUrl: `${origin}/other/mirror` })).downloaded).toBe(true);
});

test('the newest whole version is found, and a damaged one is mended', async () => {
  await Promise.all([offerRelease('1.9.0'), offerRelease()]);
  const [old, newest] = await Promise.all([
    installFirecracker({ version: '1.9.0' }),
    installFirecracker(),
    installFirecracker(),
  ]);
  expect(await cachedFirecracker()).toBe(newest.firecracker);
  rmSync(newest.jailer);
  expect(await cachedFirecracker()).toBe(old.firecracker);
  await installFirecracker();
  expect(readdirSync(dirname(newest.jailer)).sort()).toEqual(['firecracker', 'jailer']);
  expect(readdirSync(firecrackerCacheDir()).sort()).toEqual(['1.16.1', '1.9.0']);
});

const checksum = `${assetOf()}.sha256.txt`;
test.each<[string, string, RegExp, (archive: Buffer) => unknown]>([
  ['an unknown version', 'NOT_FOUND', /Check the version/, () => routes.clear()],
  ['a wrong checksum', 'INVALID_FILE', /SHA-256/, () => routes.set(checksum, '0'.repeat(64))],
  ['a page for a checksum', 'DOWNLOAD_FAILED', /not a SHA-256 file/, () => routes.set(checksum, '<html>')],
  ['a long checksum file', 'DOWNLOAD_FAILED', /over 4096/, () => routes.set(checksum, '0'.repeat(5000))],
  [
    'a server error',
    'DOWNLOAD_FAILED',
    /503/,
    () => routes.set(assetOf(), (reply) => reply.writeHead(503).end()),
  ],
  [
    'a cut connection',
    'DOWNLOAD_FAILED',
    /Try again/,
    () => routes.set(assetOf(), (reply) => reply.write('x', () => reply.destroy())),
  ],
  [
    'a huge archive',
    'DOWNLOAD_FAILED',
    /it is over/,
    () => routes.set(assetOf(), (reply) => reply.writeHead(200, { 'content-length': 2 ** 40 }).write('x')),
  ],
  ['no gzip', 'INVALID_FILE', /not a complete tar/, () => offer(Buffer.from('plain text'))],
  ['no tar', 'INVALID_FILE', /not a complete tar/, () => offer(gzipSync('x'.repeat(2000)))],
  ['half an archive', 'INVALID_FILE', /not a complete tar/, (archive) => offer(archive.subarray(0, 150_000))],
  [
    'half a program',
    'INVALID_FILE',
    /not a complete tar/,
    async () => offer((await archiveOf({ [memberOf('jailer')]: randomBytes(300_000) })).subarray(0, 150_000)),
  ],
  [
    'no jailer',
    'INVALID_FILE',
    /lacks .*jailer/,
    async () => offer(await archiveOf({ [memberOf('firecracker')]: 'x' })),
  ],
  [
    'a link for a program',
    'INVALID_FILE',
    /not a program/,
    async () => offer(await archiveOf({ [memberOf('jailer')]: null })),
  ],
])('%s leaves nothing behind', async (_, code, message, spoil) => {
  await spoil(await offerRelease());
  await expect(installFirecracker()).rejects.toMatchObject({ code, message: expect.stringMatching(message) });
  expect(readdirSync(firecrackerCacheDir())).toEqual([]);
});

test.each(['during', 'after'])('an abort %s the download leaves nothing behind', async (moment) => {
  await offerRelease();
  if (moment === 'during') routes.set(assetOf(), (response) => response.write('x'));
  const controller = new AbortController();
  const installing = installFirecracker({
    signal: controller.signal,
    onProgress: ({ receivedBytes, totalBytes = 1 }) => receivedBytes === totalBytes && controller.abort(),
  });
  await expect(installing).rejects.toMatchObject({ code: 'ABORTED' });
  expect(readdirSync(firecrackerCacheDir())).toEqual([]);
});

test('what a killed installer left long ago is removed', async () => {
  await offerRelease();
  for (const name of ['.partial-old', '.partial-new'])
    mkdirSync(join(firecrackerCacheDir(), name), { recursive: true });
  utimesSync(join(firecrackerCacheDir(), '.partial-old'), 0, 0);
  await installFirecracker();
  expect(readdirSync(firecrackerCacheDir()).sort()).toEqual(['.partial-new', '1.16.1']);
});

test.each([
  { version: '../1.16.1' },
  { version: 'latest' },
  { baseUrl: 'mirror' },
  { baseUrl: 'file:///mirror' },
])('%j is refused', async (options) => {
  await expect(installFirecracker(options)).rejects.toThrow(RangeError);
  expect(readdirSync(home)).toEqual([]);
});

test('a relative XDG_CACHE_HOME is ignored, as its specification asks', () => {
  vi.stubEnv('XDG_CACHE_HOME', 'relative');
  expect(firecrackerCacheDir()).toBe(join(homedir(), '.cache', 'vmfork', 'firecracker', arch));
});
