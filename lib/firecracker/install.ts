import { createReadStream } from 'node:fs';
import { open, rm } from 'node:fs/promises';
import { join, posix } from 'node:path';
import type { Readable } from 'node:stream';
import { createGunzip } from 'node:zlib';
import { checkOptions, checkText, outOfRange } from '../base/arguments.js';
import { architectures, downloadsDir, versionPattern, versionsIn } from '../base/downloads.js';
import { VmforkError } from '../base/errors.js';
import { isExecutable } from '../base/run-tool.js';
import { throwIfAborted, type WaitOptions } from '../base/waiting.js';
import { type DownloadProgress, Server } from './download.js';
import { installWhole } from './staging.js';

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
const programs = ['firecracker', 'jailer'] as const;
const maxChecksumBytes = 4096;
const maxArchiveBytes = 256 * 2 ** 20;
const maxProgramBytes = 128 * 2 ** 20;
const maxUnpackedBytes = 2 ** 30;

/** The newest installed binary. Its `jailer` lies beside it. */
export async function cachedFirecracker(): Promise<string | undefined> {
  const cache = downloadsDir('firecracker');
  for (const version of await versionsIn(cache)) {
    if (await isInstalled(join(cache, version))) return join(cache, version, 'firecracker');
  }
  return undefined;
}

export async function installFirecracker(options: InstallOptions = {}): Promise<Installation> {
  const { signal } = checkOptions('options', options, ['version', 'baseUrl', 'signal', 'onProgress']);
  const version = checkVersion(options.version ?? defaultFirecrackerVersion);
  const suffix = `v${version}-${releaseArchitecture()}`;
  const server = new Server(officialUrl, 'VMFORK_FIRECRACKER_MIRROR', options);
  const dir = join(downloadsDir('firecracker'), version);
  const paths = { firecracker: join(dir, 'firecracker'), jailer: join(dir, 'jailer'), version };
  throwIfAborted(signal);
  if (await isInstalled(dir)) return { ...paths, downloaded: false };

  await installWhole(dir, {
    signal,
    fill: async (staging) => {
      const archive = join(staging, 'archive.tgz');
      await downloadVerified(server, `/v${version}/firecracker-${suffix}.tgz`, archive);
      await unpack(archive, suffix, staging, signal);
      await rm(archive);
    },
    isSound: () => isInstalled(dir),
  });
  return { ...paths, downloaded: true };
}

function checkVersion(value: unknown): string {
  const version = checkText('version', value).replace(/^v/, '');
  if (!versionPattern.test(version)) throw outOfRange('version', "a release number such as '1.16.1'", value);
  return version;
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

async function downloadVerified(server: Server, path: string, file: string): Promise<void> {
  const checksumPath = `${path}.sha256.txt`;
  const published = await server.readText(checksumPath, maxChecksumBytes);
  const expected = /^[0-9a-f]{64}(?!\S)/i.exec(published)?.[0].toLowerCase();
  if (!expected) throw server.failure(checksumPath, 'it is not a SHA-256 file');
  const actual = await server.save(path, file, maxArchiveBytes);
  if (actual !== expected) throw server.mismatch(path, 'its published SHA-256', { expected, actual });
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
