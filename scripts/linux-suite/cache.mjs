// Slow things are made once, and shared by every checkout of this user.
import { createHash } from 'node:crypto';
import { once } from 'node:events';
import { existsSync } from 'node:fs';
import { mkdir, readdir, rename, stat, utimes } from 'node:fs/promises';
import { homedir } from 'node:os';
import { join } from 'node:path';
import { PassThrough } from 'node:stream';
import { unless } from '#lib/base/errors.js';
import { runTool, streamTool } from '#lib/base/run-tool.js';

const flock = { program: 'flock', debianPackage: 'util-linux' };
const rm = { program: 'rm', debianPackage: 'coreutils' };

export const cacheDir = join(process.env.XDG_CACHE_HOME || join(homedir(), '.cache'), 'vmfork/linux-suite');

/** Other checkouts may be using other versions of an entry, so only those that have lain idle are removed. */
const maxIdleMs = 24 * 60 * 60 * 1000;

/** @param {string} message */
export function say(message) {
  console.error(`vmfork: ${message}`);
}

/**
 * The cache's directory for one version of a thing. It appears whole or not at all, and one run makes it
 * while any others wait.
 * @param {{ name: string, inputs?: (string | Buffer)[], activity: string, signal?: AbortSignal }} entry
 * @param {(dir: string) => Promise<void>} fill
 * @returns {Promise<string>}
 */
export async function cached({ name, inputs = [], activity, signal }, fill) {
  const hash = createHash('sha256');
  for (const input of inputs) hash.update(input).update('\0');
  const parent = join(cacheDir, name);
  const dir = join(parent, hash.digest('hex').slice(0, 16));
  if (!existsSync(dir)) {
    say(activity);
    await mkdir(parent, { recursive: true });
    await withLock(`${parent}.lock`, signal, async () => {
      if (existsSync(dir)) return;
      await removeIdleVersions(parent);
      const partial = join(parent, 'partial');
      await remove(partial);
      await mkdir(partial);
      try {
        await fill(partial);
        await rename(partial, dir);
      } finally {
        await remove(partial);
      }
    });
  }
  // A cache that belongs to another user can still be read.
  await utimes(dir, new Date(), new Date()).catch(unless('EPERM', 'EACCES', 'EROFS'));
  return dir;
}

/**
 * The lock lasts as long as a `cat` that reads from this process, so a run that is killed releases it.
 * @param {string} path
 * @param {AbortSignal | undefined} signal
 * @param {() => Promise<void>} work
 */
async function withLock(path, signal, work) {
  const input = new PassThrough();
  input.write('locked\n');
  await streamTool(flock, ['--no-fork', path, 'cat'], { input, signal }, async (output) => {
    try {
      await once(output, 'readable');
      if (output.read() !== null) await work();
    } finally {
      input.end();
    }
  });
}

/** @param {string} parent */
async function removeIdleVersions(parent) {
  for (const version of await readdir(parent)) {
    const { mtimeMs } = await stat(join(parent, version));
    if (Date.now() - mtimeMs > maxIdleMs) await remove(join(parent, version));
  }
}

/**
 * A debootstrap that was killed may have left /proc mounted in its directory.
 * @param {string} path
 */
export async function remove(path) {
  await runTool(rm, ['-rf', '--one-file-system', '--', path]);
}
