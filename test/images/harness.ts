// Builds boot files in a scratch directory, and reads the result back with the distribution's tools.
import { spawnSync } from 'node:child_process';
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { expect, onTestFinished } from 'vitest';
import { findTool, runTool } from '#lib/base/run-tool.js';
import { type BootFiles, type BootFilesOptions, prepareBootFiles } from '#lib/images/index.js';
import { builtIn, type Files, rootMark, vmlinux, writeFiles } from './samples.js';

const e2fsprogs = (program: string) => ({ program, debianPackage: 'e2fsprogs' });

/** A title and a condition for `skipIf`, for tests that need these programs as well as the builder's own. */
export async function needing(
  title: string,
  ...programs: string[]
): Promise<{ title: string; skip: boolean }> {
  for (const program of ['mke2fs', ...programs]) {
    const found = await findTool({ program, debianPackage: program }).catch(() => undefined);
    if (!found) return { title: `${title} (skipped: ${program} is not installed)`, skip: true };
  }
  return { title, skip: false };
}

/** Its name holds what a shell or an option parser would trip over. */
export function scratch(): string {
  const dir = mkdtempSync(join(tmpdir(), `vmfork a'b"$c:d,`));
  onTestFinished(() => rmSync(dir, { recursive: true, force: true }));
  return dir;
}

export function saved(content: string | Buffer, name = 'file'): string {
  const path = join(scratch(), name);
  writeFileSync(path, content);
  return path;
}

export function rootDirectory(files: Files): string {
  return writeFiles(scratch(), { ...files, [rootMark]: '' });
}

export function build(from: string | Buffer, options: Partial<BootFilesOptions> = {}): Promise<BootFiles> {
  return prepareBootFiles({
    from: typeof from === 'string' ? from : saved(from),
    dir: join(scratch(), 'out'),
    kernel: saved(vmlinux(builtIn.boot)),
    agent: saved('the agent'),
    ...options,
  });
}

export interface Inode {
  inode: number;
  /** In octal, with the bits for the type. */
  mode: string;
  uid: number;
  gid: number;
}

export async function debugfs(image: string, request: string): Promise<string> {
  const program = await findTool(e2fsprogs('debugfs'));
  return spawnSync(program, ['-R', request, image], { encoding: 'latin1' }).stdout;
}

/** Fails unless the file system is sound. */
export async function checkFileSystem(image: string): Promise<void> {
  await runTool(e2fsprogs('e2fsck'), ['-fn', image]);
}

/** Everything in a root except its mark and what the builder adds. Paths have one character per byte. */
export async function listRoot({ root }: BootFiles): Promise<Record<string, Inode>> {
  await checkFileSystem(root);
  const found: Record<string, Inode> = {};
  const directories: [string, number][] = [['', 2]];
  for (const [prefix, directory] of directories) {
    const listing = await debugfs(root, `ls -p <${directory}>`);
    for (const [, inode, mode, uid, gid, name] of listing.matchAll(
      /\/(\d+)\/(\d+)\/(\d+)\/(\d+)\/([^/]*)\/\d*\/\n/g,
    )) {
      const path = prefix + name;
      if (['', '.', '..'].includes(name) || ['lost+found', 'etc/vmfork', rootMark].includes(path)) continue;
      found[path] = {
        inode: Number(inode),
        mode: mode.replace(/^0+/, ''),
        uid: Number(uid),
        gid: Number(gid),
      };
      if (mode.startsWith('04')) directories.push([`${path}/`, Number(inode)]);
    }
  }
  return found;
}

export async function pathsIn(files: BootFiles): Promise<string[]> {
  return Object.keys(await listRoot(files)).sort();
}

export function readFromRoot({ root }: BootFiles, path: string): Promise<string> {
  return debugfs(root, `cat ${path}`);
}

export function failure(code: string, message: RegExp | string) {
  return { name: 'VmforkError', code, message: expect.stringMatching(message) };
}
