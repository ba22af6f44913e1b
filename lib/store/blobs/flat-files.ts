import { createHash, randomUUID } from 'node:crypto';
import { link, readdir, readFile, rename, stat, unlink, utimes } from 'node:fs/promises';
import { join } from 'node:path';
import { report, reporting } from '../../base/diagnostics.js';
import { unless, VmforkError } from '../../base/errors.js';
import { Reference } from '../../base/reference.js';
import { Scope } from '../../base/scope.js';
import { abortable, ended } from '../../base/waiting.js';
import { type ByteRange, MemoryImage } from '../../memory/index.js';
import { allocatedBytes, type Garbage, writingIn } from '../file-system.js';
import type { SavedState } from '../saved-state.js';
import type { Blobs } from './blobs.js';
import { SharedFile } from './shared-file.js';

export interface FlatDamage {
  path: string;
  message: string;
  /** Empty if the whole file is affected. */
  ranges: ByteRange[];
}

type IsKept = (id: string, signal: AbortSignal) => Promise<boolean>;

interface Cached extends Garbage {
  usedAt: number;
}

/** The modification time of a file that was found to be right. Any write replaces it, however soon it comes. */
const sealedAt = new Date(1000);
const maxTrusted = 1024;

/**
 * The flat memory files that `mapped` children share. Those of kept snapshots are cached in flat/ for all
 * processes, and the others in the scratch directory. They are never flushed, so their names hold the boot's id.
 *
 * The kernel hands their pages to a guest unchecked. So a process compares a file with the layers before it
 * first uses it, and again after any write to it.
 */
export class FlatFiles {
  readonly #blobs: Blobs;
  readonly #isKept: IsKept;
  readonly #budget: number;
  readonly #bootId: string;
  readonly #scope = new Scope('store');
  /** By state. Each caller holds a reference, and the work stops with the last. */
  readonly #preparing = new Map<string, Reference<Promise<SharedFile>>>();
  /** The states that are not kept, and have had a file. */
  readonly #unkept = new Set<string>();
  /** By state, the inode that this process has written or compared. */
  readonly #trusted = new Map<string, number>();

  private constructor(blobs: Blobs, isKept: IsKept, budget: number, bootId: string) {
    this.#blobs = blobs;
    this.#isKept = isKept;
    this.#budget = budget;
    this.#bootId = bootId;
  }

  static async open(blobs: Blobs, isKept: IsKept, budget: number): Promise<FlatFiles> {
    const reading = readFile('/proc/sys/kernel/random/boot_id', 'latin1');
    const bootId = await reading.catch(reporting("reading the boot's id"));
    return new FlatFiles(blobs, isKept, budget, bootId ?? randomUUID());
  }

  /** A new handle, which eviction does not disturb. */
  async get(state: SavedState, signal: AbortSignal): Promise<SharedFile> {
    await using preparing = this.#preparing.get(state.id)?.tryClone() ?? this.#start(state);
    return (await abortable(preparing.value, signal)).clone();
  }

  /** Offers the file of a state that has just been kept to other processes. */
  async share(id: string): Promise<void> {
    if (!this.#unkept.delete(id)) return;
    await rename(this.#ownPath(id), this.#sharedPath(id))
      .catch(unless('ENOENT'))
      .catch(reporting('caching a flat file'));
  }

  /** Compares a kept state's cached file, if there is one, with its memory. A damaged one is removed. */
  async verify(id: string, memory: MemoryImage, signal: AbortSignal): Promise<FlatDamage | undefined> {
    const path = this.#sharedPath(id);
    const damage = await findDamage(path, path, memory, signal).catch(unless('ENOENT', 'FILE_NOT_FOUND'));
    if (damage) await remove(path);
    return damage;
  }

  async forget(ids: readonly string[]): Promise<void> {
    await Promise.all(ids.map((id) => remove(this.#sharedPath(id)).catch(reporting('removing a flat file'))));
  }

  async cachedBytes(): Promise<number> {
    return (await measure(await this.#listShared())).reduce((total, { bytes }) => total + bytes, 0);
  }

  /** Removes the cached files that belong to none of these states, or that exceed the budget. */
  async collect(stateIds: readonly string[], dryRun: boolean): Promise<Garbage[]> {
    const wanted = new Set(stateIds.map((id) => this.#sharedPath(id)));
    const cached = await measure(await this.#listShared());
    const garbage = [
      ...cached.filter(({ path }) => !wanted.has(path)),
      ...this.#overBudget(cached.filter(({ path }) => wanted.has(path))),
    ];
    if (!dryRun) await Promise.all(garbage.map(({ path }) => remove(path)));
    return garbage.map(({ path, bytes }) => ({ path, bytes }));
  }

  close(): Promise<void> {
    return this.#scope.close();
  }

  #start(state: SavedState): Reference<Promise<SharedFile>> {
    const { id } = state;
    const unwanted = new AbortController();
    const file = new SharedFile(this.#blobs.scratch.newPath('flat'));
    let isReady = false;
    const preparing = this.#scope.run(unwanted.signal, async (signal) => {
      await using held = state.clone();
      await this.#prepare(held, file.path, signal).catch(writingIn(this.#blobs.dir));
      isReady = true;
      return file;
    });
    const reference = Reference.to('flat file', preparing, async () => {
      this.#preparing.delete(id);
      unwanted.abort();
      const closing = ended(preparing).then(() => file.close());
      if (isReady) await closing;
      else this.#scope.background('giving up a flat file', closing);
    });
    this.#preparing.set(id, reference);
    return reference;
  }

  async #prepare(state: SavedState, path: string, signal: AbortSignal): Promise<void> {
    if (await this.#takeCached(state, path, signal)) return;
    const { id } = state;
    await state.memory.flatten(path, { signal });
    await this.#seal(id, path, (await stat(path)).ino);

    const isKept = await this.#isKept(id, signal);
    if (!isKept && !this.#unkept.has(id)) {
      this.#unkept.add(id);
      state.onFreed(() => this.#unkept.delete(id) && remove(this.#ownPath(id)));
    }
    await link(path, this.#pathOf(id)).catch(unless('EEXIST')).catch(reporting('caching a flat file'));
    const own = Array.from(this.#unkept, (each) => this.#ownPath(each));
    const cached = await measure([...own, ...(await this.#listShared())]);
    await Promise.all(this.#overBudget(cached).map((file) => remove(file.path)));
  }

  /** Gives the cached file one more name, unless it is missing or damaged. */
  async #takeCached({ id, memory }: SavedState, path: string, signal: AbortSignal): Promise<boolean> {
    const cached = this.#pathOf(id);
    if (!(await link(cached, path).then(() => true, unless('ENOENT')))) return false;
    const { ino, mtimeMs, size } = await stat(path);
    const isTrusted = this.#trusted.get(id) === ino && mtimeMs === sealedAt.getTime() && size === memory.size;
    const damage = isTrusted ? undefined : await findDamage(path, cached, memory, signal);
    if (damage) {
      report('reusing a flat file', new VmforkError('LAYER_DAMAGED', damage.message, { path: cached }));
      await Promise.all([remove(path), remove(cached)]);
    } else await this.#seal(id, path, ino);
    return !damage;
  }

  /** The access time orders the cache. */
  async #seal(id: string, path: string, inode: number): Promise<void> {
    await utimes(path, new Date(), sealedAt);
    this.#trusted.delete(id);
    this.#trusted.set(id, inode);
    const [oldest] = this.#trusted.keys();
    if (oldest && this.#trusted.size > maxTrusted) this.#trusted.delete(oldest);
  }

  /** The least recently used go first. */
  #overBudget(files: readonly Cached[]): Cached[] {
    let total = 0;
    return files
      .toSorted((a, b) => b.usedAt - a.usedAt)
      .filter(({ bytes }) => {
        total += bytes;
        return total > this.#budget;
      });
  }

  async #listShared(): Promise<string[]> {
    const dir = this.#blobs.pathOf('flat');
    return (await readdir(dir)).map((name) => join(dir, name));
  }

  #pathOf(id: string): string {
    return this.#unkept.has(id) ? this.#ownPath(id) : this.#sharedPath(id);
  }

  #ownPath(id: string): string {
    return join(this.#blobs.scratch.dir, `flat-${this.#nameOf(id)}`);
  }

  #sharedPath(id: string): string {
    return this.#blobs.pathOf(`flat/${this.#nameOf(id)}`);
  }

  #nameOf(id: string): string {
    return createHash('sha256').update(`${this.#bootId}${id}`).digest('hex').slice(0, 32);
  }
}

/** Reads the file at `path`, which the user knows as `name`. */
async function findDamage(
  path: string,
  name: string,
  memory: MemoryImage,
  signal: AbortSignal,
): Promise<FlatDamage | undefined> {
  const message = `The cached flat file ${name} differs from its snapshot. It was removed, and is made again when needed.`;
  if ((await stat(path)).size !== memory.size) return { path: name, message, ranges: [] };
  await using flat = await MemoryImage.open(path, { signal });
  const ranges = await flat.diff(memory, { signal });
  return ranges.length > 0 ? { path: name, message, ranges } : undefined;
}

async function measure(paths: readonly string[]): Promise<Cached[]> {
  const files = await Promise.all(
    paths.map(async (path) => {
      const status = await stat(path).catch(unless('ENOENT'));
      return status?.isFile() ? [{ path, bytes: allocatedBytes(status), usedAt: status.atimeMs }] : [];
    }),
  );
  return files.flat();
}

function remove(path: string): Promise<void> {
  return unlink(path).catch(unless('ENOENT'));
}
