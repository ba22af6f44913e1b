import { createHash } from 'node:crypto';
import { createReadStream } from 'node:fs';
import { chmod, mkdir, mkdtemp, open, readdir, rename, rm, stat } from 'node:fs/promises';
import { homedir } from 'node:os';
import { isAbsolute, join, posix } from 'node:path';
import type { Readable } from 'node:stream';
import { createGunzip } from 'node:zlib';
import { checkOptions, checkText, outOfRange, wrongType } from '../base/arguments.js';
import { reporting } from '../base/diagnostics.js';
import { hasCode, toVmforkError, unless, VmforkError } from '../base/errors.js';
import { isExecutable } from '../base/run-tool.js';
import { abortable, throwIfAborted, type WaitOptions } from '../base/waiting.js';

export interface DownloadProgress {
  receivedBytes: number;
  /** Undefined when the server does not say. */
  totalBytes: number | undefined;
}

export interface InstallOptions extends WaitOptions {
  version?: string;
  /** Holds `v<version>/<asset>`, as the official address does. Defaults to VMFORK_FIRECRACKER_MIRROR. */
  baseUrl?: string;
  onProgress?: (progress: DownloadProgress) => void;
}

export interface Installation {
  firecracker: string;
  jailer: string;
  version: string;
  /** False when the cache had it already. */
  downloaded: boolean;
}

export const defaultFirecrackerVersion = '1.16.1';

const officialUrl = 'https://github.com/firecracker-microvm/firecracker/releases/download';
const architectures: Readonly<Record<string, string>> = { x64: 'x86_64', arm64: 'aarch64' };
const programs = ['firecracker', 'jailer'] as const;
const versionPattern = /^\d{1,4}\.\d{1,4}\.\d{1,4}$/;
const stagingPrefix = '.partial-';
const abandonedAfterMs = 24 * 3600 * 1000;
const stallTimeoutMs = 60_000;
const maxChecksumBytes = 4096;
const maxArchiveBytes = 256 * 2 ** 20;
const maxProgramBytes = 128 * 2 ** 20;
const maxUnpackedBytes = 2 ** 30;

/** Holds a directory for each installed version. Machines of different kinds may share a home. */
export function firecrackerCacheDir(): string {
  const configured = process.env.XDG_CACHE_HOME ?? '';
  const cache = isAbsolute(configured) ? configured : join(homedir(), '.cache');
  return join(cache, 'vmfork', 'firecracker', architectures[process.arch] ?? process.arch);
}

/** The newest installed binary. Its `jailer` lies beside it. */
export async function cachedFirecracker(): Promise<string | undefined> {
  const cache = firecrackerCacheDir();
  const names = await readdir(cache).catch(unless('ENOENT', 'ENOTDIR', 'EACCES'));
  const versions = (names ?? []).filter((name) => versionPattern.test(name));
  const sortable = (version: string): string => version.replace(/\d+/g, (part) => part.padStart(4, '0'));
  for (const version of versions.sort((a, b) => (sortable(a) < sortable(b) ? 1 : -1))) {
    if (await isInstalled(join(cache, version))) return join(cache, version, 'firecracker');
  }
  return undefined;
}

/** Puts an official release into the cache, whole or not at all. */
export async function installFirecracker(options: InstallOptions = {}): Promise<Installation> {
  const { signal, onProgress } = checkOptions('options', options, [
    'version',
    'baseUrl',
    'signal',
    'onProgress',
  ]);
  if (onProgress !== undefined && typeof onProgress !== 'function') {
    throw wrongType('onProgress', 'a function', onProgress);
  }
  const version = checkVersion(options.version ?? defaultFirecrackerVersion);
  const suffix = `v${version}-${releaseArchitecture()}`;
  const url = `${checkBaseUrl(options.baseUrl)}/v${version}/firecracker-${suffix}.tgz`;
  const cache = firecrackerCacheDir();
  const dir = join(cache, version);
  const paths = { firecracker: join(dir, 'firecracker'), jailer: join(dir, 'jailer'), version };
  throwIfAborted(signal);
  if (await isInstalled(dir)) return { ...paths, downloaded: false };

  let staging: string | undefined;
  try {
    await mkdir(cache, { recursive: true });
    await removeAbandoned(cache);
    staging = await mkdtemp(join(cache, stagingPrefix));
    const archive = join(staging, 'archive.tgz');
    await downloadVerified(url, archive, options);
    await unpack(archive, suffix, staging, signal);
    await rm(archive);
    await chmod(staging, 0o755);
    throwIfAborted(signal);
    await publish(staging, dir);
    return { ...paths, downloaded: true };
  } catch (error) {
    throwIfAborted(signal);
    throw toVmforkError(error);
  } finally {
    if (staging) await rm(staging, { recursive: true, force: true });
  }
}

function checkVersion(value: unknown): string {
  const version = checkText('version', value).replace(/^v/, '');
  if (!versionPattern.test(version)) throw outOfRange('version', "a release number such as '1.16.1'", value);
  return version;
}

function checkBaseUrl(given: unknown): string {
  const name = given === undefined ? 'VMFORK_FIRECRACKER_MIRROR' : 'baseUrl';
  const text = checkText(name, given === undefined ? process.env[name] || officialUrl : given);
  const url = URL.canParse(text) ? new URL(text) : undefined;
  if (url?.username || url?.password) throw new RangeError(`${name} must not hold a user name or password.`);
  if (!url || !/^https?:$/.test(url.protocol) || url.search || url.hash) {
    throw outOfRange(name, 'an http or https address without a query', text);
  }
  return `${url.origin}${url.pathname.replace(/\/+$/, '')}`;
}

function releaseArchitecture(): string {
  const architecture = architectures[process.arch];
  if (architecture && process.platform === 'linux') return architecture;
  const message = `Firecracker is released for Linux on x64 and arm64, not ${process.platform} on ${process.arch}.`;
  throw new VmforkError('UNSUPPORTED_PLATFORM', message);
}

async function isInstalled(dir: string): Promise<boolean> {
  return (await Promise.all(programs.map((name) => isExecutable(join(dir, name))))).every(Boolean);
}

/** What a killed installer left. Age tells it from the work of one that still runs, on any machine. */
async function removeAbandoned(cache: string): Promise<void> {
  for (const name of await readdir(cache)) {
    if (!name.startsWith(stagingPrefix)) continue;
    const found = await stat(join(cache, name)).catch(unless('ENOENT'));
    if (!found || Date.now() - found.mtimeMs < abandonedAfterMs) continue;
    await rm(join(cache, name), { recursive: true, force: true }).catch(
      reporting('removing an abandoned download'),
    );
  }
}

async function downloadVerified(
  url: string,
  path: string,
  { signal, onProgress }: InstallOptions,
): Promise<void> {
  const checksumUrl = `${url}.sha256.txt`;
  let published = '';
  for await (const { chunk } of download(checksumUrl, maxChecksumBytes, signal)) {
    published += Buffer.from(chunk).toString('latin1');
  }
  const expected = /^[0-9a-f]{64}(?!\S)/i.exec(published)?.[0].toLowerCase();
  if (!expected) throw downloadFailure(checksumUrl, 'it is not a SHA-256 file');

  const hash = createHash('sha256');
  const file = await open(path, 'wx');
  try {
    for await (const { chunk, ...progress } of download(url, maxArchiveBytes, signal)) {
      hash.update(chunk);
      await file.appendFile(chunk);
      onProgress?.(progress);
    }
  } finally {
    await file.close();
  }
  const actual = hash.digest('hex');
  if (actual === expected) return;
  const message = `${url} does not match its published SHA-256, so nothing was installed. Try again, or use another mirror.`;
  throw new VmforkError('INVALID_FILE', message, { url, expected, actual });
}

async function* download(
  url: string,
  maxBytes: number,
  signal: AbortSignal | undefined,
): AsyncGenerator<DownloadProgress & { chunk: Uint8Array }> {
  const request = new AbortController();
  const abort = (): void => request.abort();
  const stall = setTimeout(() => request.abort(new Error('the server stopped sending')), stallTimeoutMs);
  signal?.addEventListener('abort', abort);
  try {
    throwIfAborted(signal);
    // The checksum is of the compressed file, which fetch would otherwise be free to decode.
    const response = await fetch(url, { signal: request.signal, headers: { 'accept-encoding': 'identity' } });
    if (response.status === 404) {
      const message = `There is no ${url}. Check the version, and the mirror if you use one.`;
      throw new VmforkError('NOT_FOUND', message, { url });
    }
    if (!response.ok) throw new Error(`the server answered ${response.status}`);
    const totalBytes = Number(response.headers.get('content-length')) || undefined;
    let receivedBytes = 0;
    const reader = response.body?.getReader();
    while (reader) {
      // After an abort, fetch never settles a read of a body that had already arrived in full.
      const { value: chunk } = await abortable(reader.read(), request.signal);
      if (!chunk) return;
      stall.refresh();
      receivedBytes += chunk.length;
      if (Math.max(receivedBytes, totalBytes ?? 0) > maxBytes)
        throw new Error(`it is over ${maxBytes} bytes`);
      yield { chunk, receivedBytes, totalBytes };
    }
  } catch (error) {
    if (hasCode(error, 'NOT_FOUND')) throw error;
    const { message, cause } = error as Error;
    throw downloadFailure(url, (cause as Error | undefined)?.message || message, error);
  } finally {
    clearTimeout(stall);
    signal?.removeEventListener('abort', abort);
    abort();
  }
}

function downloadFailure(url: string, reason: string, cause?: unknown): VmforkError {
  const message = `Could not download ${url}: ${reason}. Try again, or name a mirror in VMFORK_FIRECRACKER_MIRROR.`;
  return new VmforkError('DOWNLOAD_FAILED', message, { url, cause });
}

/** Names in the archive are only compared, never used as paths. */
async function unpack(
  archive: string,
  suffix: string,
  dir: string,
  signal: AbortSignal | undefined,
): Promise<void> {
  const unusable = (reason: string, cause?: unknown): VmforkError => {
    const message = `firecracker-${suffix}.tgz is not a Firecracker release: ${reason}. Use another mirror or version.`;
    return new VmforkError('INVALID_FILE', message, { cause });
  };
  const wanted = new Map(programs.map((name) => [`release-${suffix}/${name}-${suffix}`, name]));
  const entries = (await import('tar-stream')).extract();
  const packed = createReadStream(archive, { signal });
  const plain = packed.pipe(createGunzip());
  for (const stream of [packed, plain] as Readable[]) stream.on('error', (error) => entries.destroy(error));
  let unpackedBytes = 0;
  plain.pipe(entries as unknown as NodeJS.WritableStream);
  plain.on('data', (chunk: Buffer) => {
    unpackedBytes += chunk.length;
    if (unpackedBytes > maxUnpackedBytes) plain.destroy(unusable('it unpacks to more than 1 GiB'));
  });
  try {
    for await (const entry of entries) {
      const { name, type, size } = entry.header;
      const program = wanted.get(posix.normalize(name));
      if (program) {
        if (type !== 'file' || !size || size > maxProgramBytes)
          throw unusable(`its ${program} is not a program`);
        await writeProgram(join(dir, program), entry as AsyncIterable<Uint8Array>);
        wanted.delete(posix.normalize(name));
      }
      entry.resume();
    }
  } catch (error) {
    if (error instanceof VmforkError || (error as NodeJS.ErrnoException).syscall) throw error;
    throw unusable('it is not a complete tar compressed with gzip', error);
  } finally {
    packed.destroy();
    plain.destroy();
  }
  if (wanted.size > 0) throw unusable(`it lacks ${[...wanted.keys()].join(' and ')}`);
}

async function writeProgram(path: string, chunks: AsyncIterable<Uint8Array>): Promise<void> {
  const file = await open(path, 'wx', 0o755);
  try {
    for await (const chunk of chunks) await file.appendFile(chunk);
    await file.sync();
  } finally {
    await file.close();
  }
}

async function publish(staging: string, dir: string): Promise<void> {
  try {
    await rename(staging, dir);
  } catch (error) {
    if (!hasCode(error, 'ENOTEMPTY', 'EEXIST')) throw error;
    // Another installer was quicker, or else this is an installation that has lost a file.
    if (await isInstalled(dir)) return;
    for (const name of programs) await rename(join(staging, name), join(dir, name));
  }
}
