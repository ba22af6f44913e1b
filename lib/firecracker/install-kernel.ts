import { createHash } from 'node:crypto';
import { createReadStream } from 'node:fs';
import { join } from 'node:path';
import { checkOptions, checkText, outOfRange } from '../base/arguments.js';
import { downloadsDir, installedKernels, kernelFileName } from '../base/downloads.js';
import { hasCode, rethrow, VmforkError } from '../base/errors.js';
import { throwIfAborted, type WaitOptions } from '../base/waiting.js';
import { type DownloadProgress, Server } from './download.js';
import { isChecksum, matchesEtag } from './etag.js';
import { findListedKernel, isOfVersion, type ListedKernel } from './kernel-listing.js';
import { installWhole } from './staging.js';

export interface InstallKernelOptions extends WaitOptions {
  /** A series such as '6.1', or a whole version. Default: '6.18'. */
  version?: string;
  /** What the kernel's SHA-256 must be. Firecracker publishes none. */
  sha256?: string;
  /** Answers as Firecracker's S3 bucket does. Defaults to VMFORK_KERNEL_MIRROR. */
  baseUrl?: string;
  onProgress?: (progress: DownloadProgress) => void;
}

export interface KernelInstallation {
  path: string;
  version: string;
  sha256: string;
  /** False when the cache had it already. */
  downloaded: boolean;
}

/** The newest series that Firecracker's kernel policy supports on the default Firecracker. */
const defaultSeries = '6.18';
const officialUrl = 'https://s3.amazonaws.com/spec.ccfc.min';
const maxKernelBytes = 256 * 2 ** 20;

export async function installKernel(options: InstallKernelOptions = {}): Promise<KernelInstallation> {
  checkOptions('options', options, ['version', 'sha256', 'baseUrl', 'signal', 'onProgress']);
  const { version = defaultSeries, sha256, signal } = options;
  if (!/^\d{1,4}(\.\d{1,4}){1,2}$/.test(checkText('version', version))) {
    throw outOfRange('version', "a kernel's series or version, such as '6.18'", version);
  }
  if (sha256 !== undefined && !/^[0-9a-f]{64}$/i.test(checkText('sha256', sha256))) {
    throw outOfRange('sha256', '64 hexadecimal digits', sha256);
  }
  if (process.platform !== 'linux' || process.arch !== 'x64') {
    const message = `Sandboxes need Linux on x64, so there is no guest kernel for ${process.platform} on ${process.arch}.`;
    throw new VmforkError('UNSUPPORTED_PLATFORM', message);
  }
  const server = new Server(officialUrl, 'VMFORK_KERNEL_MIRROR', options);
  throwIfAborted(signal);
  return install(server, version, { sha256: sha256?.toLowerCase(), signal }).catch(rethrow);
}

type Demands = Pick<InstallKernelOptions, 'sha256' | 'signal'>;

async function install(server: Server, wanted: string, demands: Demands): Promise<KernelInstallation> {
  const cached = (await installedKernels()).find(({ version }) => isOfVersion(version, wanted));
  const cachedDigest = cached && (await digestIfSound(cached.path, demands));
  if (cached && cachedDigest) return { ...cached, sha256: cachedDigest, downloaded: false };

  const listed = await findListedKernel(server, wanted);
  const dir = join(downloadsDir('kernel'), listed.version);
  const path = join(dir, kernelFileName);
  let sha256 = '';
  await installWhole(dir, {
    signal: demands.signal,
    fill: async (staging) => {
      sha256 = await downloadVerified(server, listed, join(staging, kernelFileName), demands);
    },
    isSound: async () => (await digestIfSound(path, { ...demands, sha256 })) !== undefined,
  });
  return { path, version: listed.version, sha256, downloaded: true };
}

async function downloadVerified(
  server: Server,
  { path, version, etag }: ListedKernel,
  file: string,
  { sha256: expected, signal }: Demands,
): Promise<string> {
  if (expected === undefined && !isChecksum(etag)) {
    throw server.failure(path, 'the listing has no checksum for it, and no SHA-256 was given');
  }
  const actual = await server.save(path, file, maxKernelBytes);
  if (expected === undefined) {
    if (!(await matchesEtag(file, etag, signal))) {
      throw server.mismatch(path, 'the checksum in its listing', { expected: etag });
    }
  } else if (actual !== expected) throw server.mismatch(path, 'the given SHA-256', { expected, actual });

  const url = server.url + path;
  const unusable = (problem: string, cause?: unknown): VmforkError => {
    const message = `${url} ${problem}, so nothing was installed. Use another mirror or version.`;
    return new VmforkError('INVALID_FILE', message, { url, cause });
  };
  const release = await releaseOf(file, signal).catch((error: VmforkError) => {
    if (!isUnusable(error)) throw error;
    const { missing } = error;
    const lack = Array.isArray(missing) && `lacks drivers that a sandbox needs (${missing.join(', ')})`;
    throw unusable(lack || 'is not a whole, uncompressed Linux kernel for x86-64', error);
  });
  if (/^[\d.]*\d/.exec(release)?.[0] !== version) throw unusable(`is Linux ${release}`);
  return actual;
}

async function digestIfSound(path: string, { sha256, signal }: Demands): Promise<string | undefined> {
  try {
    await releaseOf(path, signal);
  } catch (error) {
    if (isUnusable(error) || hasCode(error, 'ENOENT')) return undefined;
    throw error;
  }
  const hash = createHash('sha256');
  for await (const chunk of createReadStream(path)) hash.update(chunk);
  const actual = hash.digest('hex');
  return actual === (sha256 ?? actual) ? actual : undefined;
}

async function releaseOf(path: string, signal: AbortSignal | undefined): Promise<string> {
  // Loaded late, so that programs without images do not wait for it.
  const { checkBareKernel } = await import('../images/kernel-check.js');
  return checkBareKernel(path, signal);
}

function isUnusable(error: unknown): boolean {
  return hasCode(error, 'INVALID_FILE', 'UNSUPPORTED', 'UNSUPPORTED_PLATFORM');
}
