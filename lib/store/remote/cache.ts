import { createHash } from 'node:crypto';
import { readdir, readFile, rename, stat, statfs, utimes } from 'node:fs/promises';
import { join } from 'node:path';
import { unless } from '../../base/errors.js';
import { native } from '../../base/native.js';
import type { Handle } from '../../base/native-types.js';
import { Semaphore } from '../../base/waiting.js';
import type { Blobs } from '../blobs/blobs.js';
import { removeEntry } from '../blobs/image-cache.js';
import { allocatedBytes, type Garbage, temporaryDirectory } from '../file-system.js';
import { remoteCacheDir } from '../layout.js';
import { sum } from '../values.js';

export interface CacheEntry extends Disposable {
  dir: string;
}

export const dataFile = 'data';
export const presenceFile = 'presence';
const entryName = /^[0-9a-f]{8}-[0-9a-f]{32}$/;
/** Downloads that nobody waits for leave this much of the disk to the VMs. */
const spareShare = 0.1;

/**
 * What has been fetched, as a directory for each layer, which all processes of the store share.
 * Nothing in it is flushed, so an entry only counts until the machine boots again.
 */
export class Cache {
  readonly #dir: string;
  readonly #scratchDir: string;
  readonly #boot: string;
  readonly #budget: number;
  readonly #trims = new Semaphore(1);

  private constructor(blobs: Blobs, boot: string, budget: number) {
    this.#dir = blobs.pathOf(remoteCacheDir);
    this.#scratchDir = blobs.scratch.dir;
    this.#boot = boot;
    this.#budget = budget;
  }

  static async open(blobs: Blobs, budget?: number): Promise<Cache> {
    const boot = createHash('sha256')
      .update(await readFile('/proc/sys/kernel/random/boot_id'))
      .digest('hex');
    const { blocks, bsize } = await statfs(blobs.dir);
    return new Cache(blobs, boot.slice(0, 8), budget ?? (blocks * bsize) / 4);
  }

  /** It is not evicted until it is disposed of. `create` fills a directory, which then appears whole. */
  async hold(id: string, create: (dir: string) => Promise<void>): Promise<CacheEntry> {
    const dir = join(this.#dir, `${this.#boot}-${id}`);
    for (;;) {
      const lock = await native().tryLock(dir, true).catch(unless('FILE_NOT_FOUND'));
      const now = new Date();
      if (
        lock &&
        (await utimes(dir, now, now).then(
          () => true,
          () => false,
        ))
      ) {
        return { dir, [Symbol.dispose]: () => native().drop(lock) };
      }
      if (lock) native().drop(lock);
      await using fresh = await temporaryDirectory(this.#scratchDir);
      await create(fresh.path);
      // Locked first, since it may be over the budget from the start.
      const own = (await native().tryLock(fresh.path, true)) as Handle<'lock'>;
      try {
        await rename(fresh.path, dir);
        return { dir, [Symbol.dispose]: () => native().drop(own) };
      } catch (error) {
        native().drop(own);
        unless('ENOTEMPTY', 'EEXIST')(error);
      }
    }
  }

  /** Evicts what was used longest ago. Gives whether that many more bytes then fit, and evicts nothing for them if they cannot. */
  makeRoom(wanted = 0): Promise<boolean> {
    return this.#trims.run(async () => {
      const entries = await this.#measure();
      const { bavail, blocks, bsize } = await statfs(this.#dir);
      let used = sum(entries.map(({ bytes }) => bytes));
      const budget = Math.max(0, Math.min(this.#budget, used + (bavail - spareShare * blocks) * bsize));
      const room = wanted > budget ? 0 : wanted;
      for (const { name, bytes } of entries) {
        const isStale = !name.startsWith(this.#boot);
        if ((isStale || (bytes > 0 && used + room > budget)) && (await this.#evict(name))) used -= bytes;
      }
      return used + wanted <= budget;
    });
  }

  async bytes(): Promise<number> {
    return sum((await this.#measure()).map(({ bytes }) => bytes));
  }

  /** Evicts all that nobody holds. */
  async collect(dryRun: boolean): Promise<Garbage[]> {
    const removed: Garbage[] = [];
    for (const { name, bytes } of await this.#measure()) {
      if (await this.#evict(name, dryRun)) removed.push({ path: join(this.#dir, name), bytes });
    }
    return removed;
  }

  /** Oldest first. A file that has another name too takes no room of its own. */
  async #measure(): Promise<{ name: string; bytes: number }[]> {
    const entries: { name: string; bytes: number; usedAt: number }[] = [];
    for (const name of (await readdir(this.#dir)).filter((each) => entryName.test(each))) {
      const paths = [join(this.#dir, name), join(this.#dir, name, dataFile)];
      const [entry, data] = await Promise.all(paths.map((path) => stat(path).catch(unless('ENOENT'))));
      if (entry && data)
        entries.push({ name, bytes: data.nlink > 1 ? 0 : allocatedBytes(data), usedAt: entry.mtimeMs });
    }
    return entries.sort((a, b) => a.usedAt - b.usedAt);
  }

  async #evict(name: string, dryRun = false): Promise<boolean> {
    const dir = join(this.#dir, name);
    const lock = await native().tryLock(dir, false).catch(unless('FILE_NOT_FOUND'));
    if (!lock) return false;
    try {
      if (!dryRun) await removeEntry(dir, this.#scratchDir);
    } finally {
      native().drop(lock);
    }
    return true;
  }
}
