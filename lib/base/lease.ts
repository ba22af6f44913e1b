import { readdir, rm, stat } from 'node:fs/promises';
import { basename, join } from 'node:path';
import { report } from './diagnostics.js';
import { hasCode, rethrow, unless } from './errors.js';
import { isId, newId } from './ids.js';
import { makeDirectory } from './make-directory.js';
import { native } from './native.js';
import type { Handle } from './native-types.js';

/** A private directory that is locked while its owner lives, so that others can tell when to clear it away. */
export class Lease implements AsyncDisposable {
  readonly id: string;
  readonly dir: string;
  readonly #lock: Handle<'lock'>;
  #closed: Promise<void> | undefined;

  private constructor(dir: string, lock: Handle<'lock'>) {
    this.id = basename(dir);
    this.dir = dir;
    this.#lock = lock;
  }

  static async create(parentDir: string): Promise<Lease> {
    // A sweep can take the directory between its creation and its lock.
    for (;;) {
      const dir = join(parentDir, newId('own'));
      await makeDirectory(dir).catch(rethrow);
      const lock = await tryLock(dir, false);
      if (typeof lock === 'string') continue;
      let isOurs = false;
      try {
        isOurs = (await stat(dir).catch(unless('ENOENT'))) !== undefined;
        if (isOurs) return new Lease(dir, lock);
      } finally {
        if (!isOurs) native().drop(lock);
      }
    }
  }

  static async isAlive(dir: string): Promise<boolean> {
    const lock = await tryLock(dir, true);
    if (typeof lock !== 'string') native().drop(lock);
    return lock === 'taken';
  }

  /** Removes the directories of owners that have died, and gives their paths. */
  static async sweep(parentDir: string): Promise<string[]> {
    const names = (await readdir(parentDir).catch(unless('ENOENT'))) ?? [];
    const removed: string[] = [];
    for (const dir of names.filter((name) => isId('own', name)).map((name) => join(parentDir, name))) {
      // Shared, so that a dead owner never looks alive to others while it is swept.
      const lock = await tryLock(dir, true);
      if (typeof lock === 'string') continue;
      try {
        await removeAndUnlock(dir, lock);
        removed.push(dir);
      } catch (error) {
        report("removing a dead process's directory", error);
      }
    }
    return removed;
  }

  close(): Promise<void> {
    this.#closed ??= removeAndUnlock(this.dir, this.#lock);
    return this.#closed;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}

async function tryLock(dir: string, shared: boolean): Promise<Handle<'lock'> | 'taken' | 'gone'> {
  try {
    return (await native().tryLock(dir, shared)) ?? 'taken';
  } catch (error) {
    if (hasCode(error, 'FILE_NOT_FOUND')) return 'gone';
    throw error;
  }
}

async function removeAndUnlock(dir: string, lock: Handle<'lock'>): Promise<void> {
  try {
    await rm(dir, { recursive: true, force: true }).catch(rethrow);
  } finally {
    native().drop(lock);
  }
}
