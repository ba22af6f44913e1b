import { link, mkdir, mkdtemp, open, rename, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { hasCode, unless } from '../base/errors.js';
import type { BuildCache } from '../images/index.js';
import { imageCacheDir, needsFile, removeEntry, syncPath } from '../store/index.js';

/** One build's view of a store's image cache. It takes files by hard link, which keeps `gc` off them. */
export class StoreBuildCache implements BuildCache {
  readonly #dir: string;
  readonly #scratchDir: string;

  /** `scratchDir` is on the store's file system, and its owner removes it after the build. */
  constructor(storeDir: string, scratchDir: string) {
    this.#dir = join(storeDir, imageCacheDir);
    this.#scratchDir = scratchDir;
  }

  async take(key: string, names: readonly string[]): Promise<string | undefined> {
    const entry = await open(join(this.#dir, key)).catch(unless('ENOENT'));
    if (!entry) return undefined;
    try {
      // By descriptor, so that all come from one entry even if it is replaced meanwhile.
      return await this.#linked(`/proc/self/fd/${entry.fd}`, names).catch(unless('ENOENT'));
    } finally {
      await entry.close();
    }
  }

  async share(
    key: string,
    dir: string,
    names: readonly string[],
    needs: readonly string[] = [],
  ): Promise<string> {
    for (let taken = await this.take(key, names); ; ) {
      if (taken) return taken;
      if (await this.#publish(key, dir, names, needs)) return dir;
      // Either another build was quicker, or the entry lacks a file.
      taken = await this.take(key, names);
      if (!taken) await this.discard(key);
    }
  }

  discard(key: string): Promise<void> {
    return removeEntry(join(this.#dir, key), this.#scratchDir);
  }

  async #publish(
    key: string,
    dir: string,
    names: readonly string[],
    needs: readonly string[],
  ): Promise<boolean> {
    const staging = await this.#linked(dir, names);
    await writeFile(join(staging, needsFile), needs.join('\n'));
    await Promise.all([...names, needsFile, '.'].map((name) => syncPath(join(staging, name))));
    await mkdir(this.#dir, { recursive: true, mode: 0o700 });
    try {
      await rename(staging, join(this.#dir, key));
      return true;
    } catch (error) {
      if (hasCode(error, 'ENOTEMPTY', 'EEXIST')) return false;
      throw error;
    }
  }

  async #linked(from: string, names: readonly string[]): Promise<string> {
    const dir = await mkdtemp(join(this.#scratchDir, 'entry-'));
    for (const name of names) await link(join(from, name), join(dir, name));
    return dir;
  }
}
