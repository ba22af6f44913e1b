import { execFile } from 'node:child_process';
import { realpath, stat } from 'node:fs/promises';
import { resolve } from 'node:path';
import { hasCode, VmforkError } from '../base/errors.js';
import { findOnPath, isExecutable } from '../base/run-tool.js';

export interface FirecrackerBinary {
  /** Absolute, with links resolved. */
  readonly path: string;
  readonly version: string;
  /** What it says of itself, such as "Firecracker v1.16.1". */
  readonly description: string;
}

const oldestVersion = '1.8.0';
/** Earlier releases lack pmem, or lose vsock data, the console or the clock across a snapshot. */
export const oldestSandboxVersion = '1.16.0';
const remedy =
  'Run "npx vmfork setup", or put a release from https://github.com/firecracker-microvm/firecracker/releases on PATH, or name it in VMFORK_FIRECRACKER.';

const described = new Map<string, FirecrackerBinary>();

/** Takes the given binary, or else the one in VMFORK_FIRECRACKER, on PATH or in the user's cache. */
export async function findFirecracker(given?: string): Promise<FirecrackerBinary> {
  const path = await realpath(await locate(given ?? (process.env.VMFORK_FIRECRACKER || undefined)));
  const { ino, ctimeMs } = await stat(path);
  const key = `${ino} ${ctimeMs} ${path}`;
  const binary = described.get(key) ?? (await describe(path));
  described.set(key, binary);
  return binary;
}

export function isAtLeast(version: string, floor: string): boolean {
  const [ours, theirs] = [version, floor].map((text) =>
    text.split('.').map((part) => Number.parseInt(part, 10)),
  );
  const difference = [0, 1, 2].map((i) => (ours?.[i] ?? 0) - (theirs?.[i] ?? 0)).find((value) => value !== 0);
  return (difference ?? 0) >= 0;
}

async function locate(given: string | undefined): Promise<string> {
  if (given?.includes('/')) {
    if (await isExecutable(given)) return resolve(given);
    throw new VmforkError('FIRECRACKER_NOT_FOUND', `${given} is not an executable file. ${remedy}`, {
      path: given,
    });
  }
  const found =
    (await findOnPath(given ?? 'firecracker')) ??
    (given ? undefined : await (await import('./install.js')).cachedFirecracker());
  if (found) return found;
  throw new VmforkError('FIRECRACKER_NOT_FOUND', `${given ?? 'firecracker'} is not on PATH. ${remedy}`);
}

async function describe(path: string): Promise<FirecrackerBinary> {
  const output = await new Promise<string>((done, fail) => {
    const options = { timeout: 10_000, killSignal: 'SIGKILL' } as const;
    execFile(path, ['--version'], options, (error, stdout, stderr) => {
      if (hasCode(error, 'EMFILE', 'ENFILE', 'EAGAIN', 'ENOMEM')) fail(error);
      else done(stdout || stderr || String(error));
    });
  });
  const [paragraph = '', version] = /^Firecracker v(\d+\.\d+\.\d+\S*).*(?:\n.+)?/m.exec(output) ?? [];
  if (!version) {
    const message = `${path} is not Firecracker: asked for its version, it said ${JSON.stringify(output.trim().slice(0, 200))}. ${remedy}`;
    throw new VmforkError('FIRECRACKER_NOT_FOUND', message, { path });
  }
  if (!isAtLeast(version, oldestVersion) || isAtLeast(version, '2.0.0')) {
    const message = `${path} is Firecracker ${version}, and vmfork needs 1.x from ${oldestVersion}. ${remedy}`;
    throw new VmforkError('UNSUPPORTED_VERSION', message, { path, version });
  }
  return { path, version, description: paragraph.replace('\n', ' ') };
}
