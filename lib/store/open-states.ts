import { randomUUID } from 'node:crypto';
import { stat } from 'node:fs/promises';
import { join } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import { hasCode, VmforkError } from '../base/errors.js';
import { abortable, ignore } from '../base/waiting.js';
import type { StoreContext } from './context.js';
import type { StoredState } from './database/states.js';
import { diskFile } from './layout.js';
import { SavedState } from './saved-state.js';
import { SharedFile } from './shared-file.js';
import { hasStack, openStack, withImage } from './stacks.js';
import { linkOrClone } from './staging.js';
import { quoted } from './values.js';

const maxWarmStates = 4;
/** Short, because a warm state holds on to its disk space after another process has deleted it. */
const warmMs = 10_000;

export function noSuchSnapshot(reference: string): VmforkError {
  const message = `There is no snapshot ${quoted(reference)}. It was deleted, or closed without being kept.`;
  return new VmforkError('NOT_FOUND', message, { snapshot: reference });
}

/** The states that this process has open, each once, and the way to open the others. */
export class OpenStates {
  readonly #context: StoreContext;
  readonly #open = new Map<string, SavedState>();
  readonly #opening = new Map<string, Promise<unknown>>();
  /** Kept states that were used lately, oldest first. Each holds a reference. */
  readonly #warm = new Map<string, { state: SavedState; timer: NodeJS.Timeout }>();

  constructor(context: StoreContext) {
    this.#context = context;
  }

  ids(): string[] {
    return [...this.#open.keys()];
  }

  /** Takes no reference. */
  peek(id: string): SavedState | undefined {
    return this.#open.get(id);
  }

  register(state: SavedState): void {
    if (this.#open.has(state.id)) return;
    this.#open.set(state.id, state);
    state.onFreed(() => this.#open.delete(state.id));
  }

  /** A new reference to a kept snapshot, or to one that is only open here. */
  async find(
    reference: string,
    signal?: AbortSignal,
  ): Promise<{ state: SavedState; name: string | undefined }> {
    for (let last: string | undefined; ; ) {
      const found = await abortable(this.#context.database.callNow('findSnapshot', reference), signal);
      if (!found) await this.cool([reference]);
      const state = found ? await this.acquire(found.id, signal) : this.#open.get(reference)?.tryClone();
      if (state && found) this.warm(state);
      if (state) return { state, name: found?.name };
      // Otherwise another process has replaced it in between, and the name is worth another look.
      if (!found || found.id === last) throw noSuchSnapshot(reference);
      last = found.id;
    }
  }

  /** A new reference, or nothing if the store no longer has the state. */
  async acquire(id: string, signal?: AbortSignal): Promise<SavedState | undefined> {
    while (this.#opening.has(id)) await abortable(this.#opening.get(id) as Promise<unknown>, signal);
    const open = this.#open.get(id);
    if (open) return open.tryClone();

    const reading = this.#read(id).finally(() => this.#opening.delete(id));
    this.#opening.set(id, reading.catch(ignore));
    try {
      return await abortable(reading, signal);
    } catch (error) {
      reading.then((late) => late?.close(), ignore);
      throw error;
    }
  }

  /** Holds a state open for a while, so that restoring it again costs the same at any depth. */
  warm(state: SavedState): void {
    if (this.#context.activity.isClosed) return;
    const held = state.clone();
    void this.cool([state.id]);
    const timer = setTimeout(() => this.cool([state.id]), warmMs).unref();
    this.#warm.set(state.id, { state: held, timer });
    void this.cool([...this.#warm.keys()].slice(0, -maxWarmStates));
  }

  async cool(ids: readonly string[] = [...this.#warm.keys()]): Promise<void> {
    await Promise.all(
      ids.map((id) => {
        const warm = this.#warm.get(id);
        this.#warm.delete(id);
        clearTimeout(warm?.timer);
        return warm?.state.close();
      }),
    );
  }

  /** Takes no lock: if a file goes in the meantime, the record has changed too, and is read again. */
  async #read(id: string): Promise<SavedState | undefined> {
    const { database } = this.#context;
    let record = await database.callNow('readState', id);
    while (record) {
      try {
        const state = await this.#openFiles(record);
        this.register(state);
        return state;
      } catch (error) {
        if (!hasCode(error, 'FILE_NOT_FOUND', 'ENOENT', 'INVALID_FILE')) throw error;
        const latest = await database.callNow('readState', id);
        if (isDeepStrictEqual(latest?.layers, record.layers))
          throw damaged(id, (error as Error).message, error);
        record = latest;
      }
    }
    return undefined;
  }

  async #openFiles(record: StoredState): Promise<SavedState> {
    const { dir, scratchDir } = this.#context;
    if (!record.isVmstateIntact) throw damaged(record.id, 'Its vmstate fails its checksum.');
    const ids = record.layers.map(({ id }) => id);
    return withImage(openStack(dir, ids, record.memoryBytes), async (memory) => {
      if (memory.size !== record.memoryBytes || !(await hasStack(memory, ids))) {
        throw damaged(record.id, 'One of its layers was replaced by another file.');
      }
      const files = new Map<string, SharedFile>();
      try {
        for (const { name, id } of record.disks) {
          const file = new SharedFile(join(scratchDir, `disk-${randomUUID()}`), id);
          files.set(name, file);
          await linkOrClone(join(dir, diskFile(id)), file.path);
          if ((await stat(file.path)).size !== record.lengths.get(diskFile(id))) {
            throw damaged(record.id, `Its disk ${name} has the wrong length.`);
          }
        }
        const linked = Object.fromEntries(record.linked.map(({ name, ...drive }) => [name, drive]));
        return new SavedState({ ...record, memory, files: Object.fromEntries(files), linked });
      } finally {
        await Promise.all([...files.values()].map((file) => file.close()));
      }
    });
  }
}

function damaged(id: string, why: string, cause?: unknown): VmforkError {
  const message = `The snapshot ${id} is damaged. ${why} snapshots.verify() lists all that is wrong.`;
  return new VmforkError('LAYER_DAMAGED', message, { snapshot: id, cause });
}
