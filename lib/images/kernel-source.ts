import { readdir, realpath, stat } from 'node:fs/promises';
import { basename, dirname, join, resolve } from 'node:path';
import { hasCode, VmforkError } from '../base/errors.js';
import { streamTool, type Tool } from '../base/run-tool.js';
import { readHead, wholeFile } from './compression.js';
import { type KernelImage, readKernelImage } from './kernel-image.js';
import { unpackStream } from './read-archive.js';
import type { Content } from './tree.js';
import { Budget, type Workspace } from './workspace.js';

/** A path on the host, or the bytes of a file in a package. */
export type ModuleFile = string | Content;

export interface Kernel extends KernelImage {
  label: string;
  /** The files in its module directory, by base name. Empty if it has none. */
  moduleFiles: Map<string, ModuleFile>;
}

export const dpkgDeb: Tool = { program: 'dpkg-deb', debianPackage: 'dpkg' };
const debMagic = '!<arch>\ndebian-binary';
const maxPackageMiB = 4096;

export async function isKernelPackage(path: string): Promise<boolean> {
  if (!(await stat(path)).isFile()) {
    const message = `${path} is not a regular file. Name a vmlinux, a vmlinuz or a Debian kernel package.`;
    throw new VmforkError('INVALID_FILE', message, { path });
  }
  return (await readHead(path, debMagic.length)).toString('latin1') === debMagic;
}

export async function openKernel(
  path: string,
  modules: string | undefined,
  workspace: Workspace,
): Promise<Kernel> {
  if (!(await isKernelPackage(path))) return openKernelFile(path, modules, workspace.signal);
  const kernel = await openPackage(path, workspace);
  return modules ? { ...kernel, moduleFiles: await listModules(modules, kernel.release) } : kernel;
}

/** A vmlinux or a vmlinuz. */
export async function openKernelFile(
  path: string,
  modules: string | undefined,
  signal: AbortSignal | undefined,
): Promise<Kernel> {
  const image = await readKernelImage({ ...(await wholeFile(path)), label: path }, signal);
  modules ??= await findModules(dirname(await realpath(path)), image.release);
  return {
    ...image,
    label: path,
    moduleFiles: modules ? await listModules(modules, image.release) : new Map(),
  };
}

async function openPackage(path: string, workspace: Workspace): Promise<Kernel> {
  const { signal } = workspace;
  const tree = await unpackStream(
    (read) => streamTool(dpkgDeb, ['--fsys-tarfile', resolve(path)], { signal }, read),
    { workspace, budget: new Budget(maxPackageMiB), label: path },
  );

  const moduleFiles: Kernel['moduleFiles'] = new Map();
  let vmlinuz: Content | undefined;
  for (const [name, node] of tree.walk()) {
    if (node.type !== 'file') continue;
    if (/^vmlinu[xz](-|$)/.test(basename(name))) vmlinuz = node;
    else if (name.includes('lib/modules/')) moduleFiles.set(basename(name), node);
  }
  if (!vmlinuz) {
    const message = `${path} holds no kernel. If it is a meta-package, use the linux-image package that it depends on.`;
    throw new VmforkError('INVALID_FILE', message, { path });
  }
  return { ...(await readKernelImage({ ...vmlinuz, label: path }, signal)), label: path, moduleFiles };
}

/** Looks where distributions, unpacked packages and `make modules_install` put them. */
function findModules(kernelDir: string, release: string): Promise<string | undefined> {
  const parents = ['modules', 'lib/modules', '../lib/modules', '../usr/lib/modules', '/lib/modules'];
  const candidates = parents.map((parent) => resolve(kernelDir, parent, release));
  if (basename(kernelDir) === release) candidates.unshift(kernelDir);
  return firstExisting(candidates, 'modules.builtin');
}

/** Takes the release's own directory, or the one above it. */
async function listModules(dir: string, release: string): Promise<Kernel['moduleFiles']> {
  const files: Kernel['moduleFiles'] = new Map();
  const pending = [(await firstExisting([join(dir, release)])) ?? dir];
  for (const parent of pending) {
    for (const entry of await readdir(parent, { withFileTypes: true })) {
      if (entry.isDirectory()) pending.push(join(parent, entry.name));
      else if (!files.has(entry.name)) files.set(entry.name, join(parent, entry.name));
    }
  }
  return files;
}

export async function firstExisting(
  candidates: readonly string[],
  containing = '',
): Promise<string | undefined> {
  for (const candidate of candidates) {
    try {
      await stat(join(candidate, containing));
      return candidate;
    } catch (error) {
      if (!hasCode(error, 'ENOENT', 'ENOTDIR')) throw error;
    }
  }
  return undefined;
}
