import { randomInt } from 'node:crypto';
import { mkdir, open, rm, stat, writeFile } from 'node:fs/promises';
import { basename, dirname, join, resolve } from 'node:path';
import { checkInteger, checkOptions, checkText } from '../base/arguments.js';
import { reporting } from '../base/diagnostics.js';
import { unless, VmforkError } from '../base/errors.js';
import { findOnPath, isExecutable } from '../base/run-tool.js';

export interface JailerOptions {
  /** Default: the `jailer` beside Firecracker, or else on PATH. */
  path?: string;
  /** Runs every VM as this user. By default each gets an unused id of its own. */
  uid?: number;
  /** Default: the same number as the user's. */
  gid?: number;
}

export interface Jail {
  root: string;
  owner: { uid: number; gid: number };
  /** Ends where Firecracker's own arguments begin. */
  launchArguments: string[];
  close(): Promise<void>;
}

/** Where a jailed Firecracker finds its directory on tmpfs. */
export const fastDirInJail = 'fast';

/** Above the ranges that distributions give to users and containers. */
const freeIds = { from: 0x7000_0000, to: 0x7ffe_0000 } as const;
const libraryDirs: readonly string[] = ['/lib', '/lib64', '/usr/lib'];

export function checkJailerOptions(value: boolean | JailerOptions): JailerOptions | undefined {
  if (typeof value === 'boolean') return value ? {} : undefined;
  const { path, uid, gid } = checkOptions('jailer', value, ['path', 'uid', 'gid']);
  if (path !== undefined) checkText('jailer.path', path);
  if (uid !== undefined) checkInteger('jailer.uid', uid, 1, 2 ** 32 - 2);
  if (gid !== undefined) checkInteger('jailer.gid', gid, 1, 2 ** 32 - 2);
  return value;
}

/** Lays out jails for Firecracker's jailer. */
export class Jailer {
  readonly #path: string;
  readonly #firecracker: string;
  readonly #baseDir: string;
  readonly #options: JailerOptions;
  readonly #libraries: readonly string[];
  #lastId = randomInt(freeIds.from, freeIds.to);

  private constructor(
    path: string,
    firecracker: string,
    baseDir: string,
    options: JailerOptions,
    libraries: string[],
  ) {
    this.#path = path;
    this.#firecracker = firecracker;
    this.#baseDir = baseDir;
    this.#options = options;
    this.#libraries = libraries;
  }

  /** `baseDir` must be on the store's file system, so that disks can be linked into a jail. */
  static async open(options: JailerOptions, firecracker: string, baseDir: string): Promise<Jailer> {
    if (process.geteuid?.() !== 0) {
      throw new VmforkError(
        'PERMISSION_DENIED',
        'The jailer needs root. Run as root, or leave the jailer option out.',
      );
    }
    const beside = options.path ?? join(dirname(firecracker), 'jailer');
    const path = (await isExecutable(beside))
      ? resolve(beside)
      : !options.path && (await findOnPath('jailer'));
    if (!path) {
      const message = `There is no jailer at ${beside}. It comes with each Firecracker release: run "npx vmfork setup", or give jailer.path.`;
      throw new VmforkError('TOOL_MISSING', message, { tool: 'jailer' });
    }
    return new Jailer(path, firecracker, baseDir, options, await librariesFor(firecracker));
  }

  async build(id: string, fastDir: string, outside: Readonly<Record<string, string>>): Promise<Jail> {
    const home = join(this.#baseDir, basename(this.#firecracker), id);
    const root = join(home, 'root');
    const close = (): Promise<void> => rm(home, { recursive: true, force: true });
    const { uid = this.#nextId(), gid = uid } = this.#options;
    try {
      await mkdir(join(root, fastDirInJail), { recursive: true });
      const mounts = ['--bind', fastDir, '--at', join(root, fastDirInJail)];
      for (const dir of this.#libraries) {
        await mkdir(join(root, dir), { recursive: true });
        mounts.push('--bind', dir, '--read-only-at', join(root, dir));
      }
      for (const [name, path] of Object.entries(outside)) {
        await mkdir(dirname(join(root, name)), { recursive: true });
        await writeFile(join(root, name), '');
        mounts.push('--bind', path, '--read-only-at', join(root, name));
      }
      const identity = ['--id', id, '--uid', `${uid}`, '--gid', `${gid}`];
      const places = ['--exec-file', this.#firecracker, '--chroot-base-dir', this.#baseDir];
      const launchArguments = [...mounts, '--', this.#path, ...identity, ...places, '--'];
      return { root, owner: { uid, gid }, launchArguments, close };
    } catch (error) {
      await close().catch(reporting('removing a jail'));
      throw error;
    }
  }

  #nextId(): number {
    this.#lastId = this.#lastId === freeIds.to ? freeIds.from : this.#lastId + 1;
    return this.#lastId;
  }
}

/** Releases are static. A build that is not gets the host's libraries, read-only. */
async function librariesFor(firecracker: string): Promise<string[]> {
  const file = await open(firecracker);
  const { buffer } = await file.read(Buffer.alloc(4096), 0, 4096, 0).finally(() => file.close());
  if (!buffer.includes('/ld-')) return [];
  const found = await Promise.all(libraryDirs.map((dir) => stat(dir).catch(unless('ENOENT'))));
  return libraryDirs.filter((_, index) => found[index]);
}
