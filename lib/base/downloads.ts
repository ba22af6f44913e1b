// Where `vmfork setup` puts things: a directory for each kind, and in it one for each version.
import { readdir, stat } from 'node:fs/promises';
import { homedir } from 'node:os';
import { isAbsolute, join } from 'node:path';
import { unless } from './errors.js';

export const architectures: Readonly<Record<string, string>> = { x64: 'x86_64', arm64: 'aarch64' };
export const versionPattern: RegExp = /^\d{1,4}\.\d{1,4}\.\d{1,4}$/;
export const kernelFileName = 'vmlinux';

/** Machines of different kinds may share a home. */
export function downloadsDir(kind: 'firecracker' | 'kernel'): string {
  const configured = process.env.XDG_CACHE_HOME ?? '';
  const cache = isAbsolute(configured) ? configured : join(homedir(), '.cache');
  return join(cache, 'vmfork', kind, architectures[process.arch] ?? process.arch);
}

export function newestFirst(a: string, b: string): number {
  const sortable = (version: string): string => version.replace(/\d+/g, (part) => part.padStart(4, '0'));
  return sortable(a) < sortable(b) ? 1 : -1;
}

/** The newest comes first. */
export async function versionsIn(dir: string): Promise<string[]> {
  const names = await readdir(dir).catch(unless('ENOENT', 'ENOTDIR', 'EACCES'));
  return (names ?? []).filter((name) => versionPattern.test(name)).sort(newestFirst);
}

/** The newest comes first. */
export async function installedKernels(): Promise<{ version: string; path: string }[]> {
  const dir = downloadsDir('kernel');
  const kernels = [];
  for (const version of await versionsIn(dir)) {
    const path = join(dir, version, kernelFileName);
    if (await stat(path).catch(unless('ENOENT', 'ENOTDIR'))) kernels.push({ version, path });
  }
  return kernels;
}
