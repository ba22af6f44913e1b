import { mkdir, readdir, readFile, readlink, rmdir, writeFile } from 'node:fs/promises';
import { basename, dirname, join, relative } from 'node:path';
import { VmforkError } from '../base/errors.js';

/** All that is asked of /proc and the cgroup file systems, so that tests can play another kernel. */
export interface KernelFiles {
  read(path: string): Promise<string>;
  /** Never creates the file. */
  write(path: string, text: string): Promise<void>;
  list(dir: string): Promise<string[]>;
  readlink(path: string): Promise<string>;
  mkdir(dir: string): Promise<unknown>;
  rmdir(dir: string): Promise<void>;
}

export type Controller = 'cpu' | 'memory' | 'pids';

/** The cgroup that holds this process and its VMs, in one controller's hierarchy. */
export interface OwnCgroup {
  dir: string;
  /** The highest of its ancestors that can be seen. */
  mountPoint: string;
  /** Whether it is of cgroup v2. */
  unified: boolean;
}

/** Where this process moves when its v2 cgroup is divided. Its own cgroup is still the one above. */
export const hostLeaf = 'vmfork-host';

export const realFiles: KernelFiles = {
  read: (path) => readFile(path, 'utf8'),
  write: (path, text) => writeFile(path, text, { flag: 'r+' }),
  list: (dir) => readdir(dir),
  readlink: (path) => readlink(path),
  mkdir,
  rmdir,
};

export async function findOwnCgroup(
  controller: Controller,
  files: KernelFiles = realFiles,
): Promise<OwnCgroup> {
  const memberships = Array.from((await files.read('/proc/self/cgroup')).matchAll(/^\d+:([^:]*):(.*)$/gm));
  const legacy = memberships.find(([, names = '']) => names.split(',').includes(controller));
  const path = (legacy ?? memberships.find(([, names]) => names === ''))?.[2];
  const mounts = (await files.read('/proc/self/mountinfo')).matchAll(
    /^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$/gm,
  );
  // A later mount may hide an earlier one.
  for (const [, root = '', target = '', type, options = ''] of Array.from(mounts).reverse()) {
    const fits = legacy ? type === 'cgroup' && options.split(',').includes(controller) : type === 'cgroup2';
    if (!fits || path === undefined) continue;
    const inside = relative(unescapeMount(root), path);
    if (inside.split('/')[0] === '..') continue;
    const mountPoint = unescapeMount(target);
    const dir = join(mountPoint, inside);
    return { dir: !legacy && basename(dir) === hostLeaf ? dirname(dir) : dir, mountPoint, unified: !legacy };
  }
  const message = `No mounted cgroup file system has the ${controller} controller. Mount one, or leave that limit out.`;
  throw new VmforkError('UNSUPPORTED', message, { controller });
}

function unescapeMount(field: string): string {
  return field.replace(/\\([0-7]{3})/g, (_, octal: string) => String.fromCharCode(Number.parseInt(octal, 8)));
}
