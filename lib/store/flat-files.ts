import { createHash, randomUUID } from 'node:crypto';
import { link, readdir, readFile, stat, unlink, utimes } from 'node:fs/promises';
import { join } from 'node:path';
import { abortable, ignore } from '../base/waiting.js';
import type { StoreContext } from './context.js';
import type { Garbage } from './database/files.js';
import { allocatedBytes, unlessMissing } from './file-system.js';
import type { SavedState } from './saved-state.js';
import { SharedFile } from './shared-file.js';

/** A flat file that this process holds a reference to, or is still writing. */
interface Held {
  file: Promise<SharedFile>;
  /** Stops the writing once nobody waits for it. */
  controller: AbortController;
  waiters: number;
  bytes: number | undefined;
  usedAt: number;
  isReady: boolean;
  isDropped: boolean;
}

interface Cached extends Garbage {
  usedAt: number;
}

/**
 * The flat memory files that `mapped` children share. Those of kept snapshots are cached in flat/ for all
 * processes. They are never flushed, so their names hold the boot's id, and none is trusted after a reboot.
 */
export class FlatFiles {
  readonly #context: StoreContext;
  readonly #budget: number;
  readonly #bootId: string;
  readonly #held = new Map<string, Held>();
  readonly #watched = new WeakSet<object>();

  private constructor(context: StoreContext, budget: number, bootId: string) {
    this.#context = context;
    this.#budget = budget;
    this.#bootId = bootId;
  }

  static async open(context: StoreContext, budget: number): Promise<FlatFiles> {
    const bootId = await readFile('/proc/sys/kernel/random/boot_id', 'latin1').catch(() => randomUUID());
    return new FlatFiles(context, budget, bootId);
  }

  async get(state: SavedState, signal: AbortSignal): Promise<SharedFile> {
    const held = this.#held.get(state.id) ?? this.#start(state);
    held.waiters++;
    held.usedAt = Date.now();
    try {
      return (await abortable(held.file, signal)).clone();
    } finally {
      held.waiters--;
      if (held.isDropped || (held.waiters === 0 && held.bytes === undefined))
        await this.#drop(state.id, held);
    }
  }

  /** Hands the flat file of a state that has just been kept over to the cache. */
  async onKept(id: string): Promise<void> {
    const held = this.#held.get(id);
    if (!held?.isReady) return;
    await link((await held.file).path, this.#pathOf(id)).catch(ignore);
    await this.#drop(id, held);
  }

  async cachedBytes(): Promise<number> {
    return (await this.#listCached()).reduce((total, { bytes }) => total + bytes, 0);
  }

  async forget(ids: readonly string[]): Promise<void> {
    await Promise.all(ids.map((id) => unlink(this.#pathOf(id)).catch(ignore)));
  }

  /** Removes the cached files that belong to none of these states, or that exceed the budget. */
  async collect(stateIds: readonly string[], dryRun: boolean): Promise<Garbage[]> {
    const wanted = new Set(stateIds.map((id) => this.#pathOf(id)));
    const cached = await this.#listCached();
    const garbage = [
      ...cached.filter(({ path }) => !wanted.has(path)),
      ...this.#overBudget(cached.filter(({ path }) => wanted.has(path))),
    ];
    if (!dryRun) await Promise.all(garbage.map(({ path }) => unlink(path).catch(unlessMissing)));
    return garbage.map(({ path, bytes }) => ({ path, bytes }));
  }

  #start(state: SavedState): Held {
    const held = {
      controller: new AbortController(),
      waiters: 0,
      usedAt: 0,
      isReady: false,
      isDropped: false,
    } as Held;
    this.#held.set(state.id, held);
    if (!this.#watched.has(state.memory)) state.onFreed(() => this.#drop(state.id, this.#held.get(state.id)));
    this.#watched.add(state.memory);
    const own = state.clone();
    held.file = this.#make(own, held).finally(() => void own.close());
    return held;
  }

  async #make(state: SavedState, held: Held): Promise<SharedFile> {
    const file = new SharedFile(join(this.#context.scratchDir, `flat-${randomUUID()}`));
    try {
      const wasCached = await this.#takeCached(state, file.path);
      if (!wasCached) await state.memory.flatten(file.path, { signal: held.controller.signal });
      const isKept = wasCached || (await this.#context.database.callNow('hasState', state.id));
      if (isKept && !wasCached) await link(file.path, this.#pathOf(state.id)).catch(ignore);
      held.bytes = allocatedBytes(await stat(file.path));
      if (isKept) void this.#drop(state.id, held);
      if (!wasCached) await this.#evict();
      held.isReady = true;
      return file;
    } catch (error) {
      void this.#drop(state.id, held);
      await file.close();
      throw error;
    }
  }

  async #takeCached(state: SavedState, path: string): Promise<boolean> {
    const cached = this.#pathOf(state.id);
    if (!(await link(cached, path).then(() => true, unlessMissing))) return false;
    if ((await stat(path)).size === state.memory.size) {
      const now = new Date();
      await utimes(path, now, now);
      return true;
    }
    await Promise.all([unlink(path), unlink(cached).catch(unlessMissing)]);
    return false;
  }

  /** VMs hold links of their own, so eviction never disturbs one. */
  async #evict(): Promise<void> {
    const cached = (await this.#listCached()).map((file) => ({
      ...file,
      remove: () => unlink(file.path).catch(unlessMissing),
    }));
    const own = [...this.#held].flatMap(([id, held]) =>
      held.bytes === undefined
        ? []
        : [{ bytes: held.bytes, usedAt: held.usedAt, remove: () => this.#drop(id, held) }],
    );
    await Promise.all(this.#overBudget([...cached, ...own]).map(({ remove }) => remove()));
  }

  /** The least recently used go first. */
  #overBudget<File extends { bytes: number; usedAt: number }>(files: File[]): File[] {
    let total = 0;
    return files
      .toSorted((a, b) => b.usedAt - a.usedAt)
      .filter(({ bytes }) => {
        total += bytes;
        return total > this.#budget;
      });
  }

  /** Gives up this process's reference, as soon as every waiter has taken its own. */
  async #drop(id: string, held: Held | undefined): Promise<void> {
    if (!held) return;
    held.isDropped = true;
    if (this.#held.get(id) === held) this.#held.delete(id);
    if (held.waiters > 0 || held.controller.signal.aborted) return;
    held.controller.abort();
    const released = held.file.then((file) => file.close(), ignore);
    if (held.isReady) await released;
  }

  async #listCached(): Promise<Cached[]> {
    const dir = join(this.#context.dir, 'flat');
    const files = await Promise.all(
      (await readdir(dir)).map(async (name) => {
        const status = await stat(join(dir, name)).catch(unlessMissing);
        if (!status?.isFile()) return [];
        return [{ path: join(dir, name), bytes: allocatedBytes(status), usedAt: status.mtimeMs }];
      }),
    );
    return files.flat();
  }

  #pathOf(id: string): string {
    return join(
      this.#context.dir,
      'flat',
      createHash('sha256').update(`${this.#bootId}${id}`).digest('hex').slice(0, 32),
    );
  }
}
