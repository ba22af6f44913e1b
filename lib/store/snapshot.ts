import { stat } from 'node:fs/promises';
import { checkBoolean, checkOptions } from '../base/arguments.js';
import { closedError } from '../base/errors.js';
import { ignore, type WaitOptions } from '../base/waiting.js';
import type { KeepRequest, SnapshotInfo } from './database/names.js';
import { allocatedBytes } from './file-system.js';
import { diskFile, layerFile } from './layout.js';
import type { Lineage } from './lineage.js';
import type { StoreParts } from './parts.js';
import { releaseAfter, type SavedState } from './saved-state.js';
import { withLayers } from './stacks.js';
import { checkMetadata, checkName, type Metadata, sum } from './values.js';

export interface KeepOptions extends WaitOptions {
  /** Without one, it is kept under its id. Keeping it again under another name adds that name. */
  name?: string;
  /** Merged into the metadata of its lineage record. */
  metadata?: Metadata;
  /** Takes the name over from another snapshot, in one step. */
  replace?: boolean;
}

export function toKeepRequest({ name, metadata, replace = false }: KeepOptions): KeepRequest {
  return {
    name: name === undefined ? undefined : checkName(name),
    metadata: metadata === undefined ? undefined : checkMetadata(metadata),
    replace: checkBoolean('replace', replace),
  };
}

/** A handle that was dropped without close() must not hold on to disk space for ever. */
const forgotten = new FinalizationRegistry<() => Promise<void>>((release) => void release());

/** A VM's state at one instant. It can be restored at once, and lasts until it is closed, unless it is kept. */
export class Snapshot implements AsyncDisposable {
  readonly id: string;
  readonly memoryBytes: number;
  /** Resolves when it no longer depends on the VM that it was taken from. */
  readonly drained: Promise<void>;
  readonly #store: { parts: StoreParts; lineage: Lineage };
  readonly #release: () => Promise<void>;
  #state: SavedState | undefined;
  #name: string | undefined;

  /** @internal Clones the state. */
  constructor(store: { parts: StoreParts; lineage: Lineage }, state: SavedState, name?: string) {
    this.id = state.id;
    this.memoryBytes = state.memory.size;
    this.drained = state.memory.drained;
    this.#store = store;
    this.#state = state.clone();
    this.#name = name;
    this.#release = store.parts.hold(this.#state);
    forgotten.register(this, this.#release, this);
  }

  /** The name under which this handle was kept or opened. */
  get name(): string | undefined {
    return this.#name;
  }

  /** @internal Borrowed. */
  get state(): SavedState {
    if (!this.#state || this.#store.parts.activity.isClosed) throw closedError('snapshot');
    return this.#state;
  }

  /** Once this resolves, the snapshot survives a crash or a power cut. */
  async keep(options: KeepOptions = {}): Promise<this> {
    checkOptions('options', options, ['name', 'metadata', 'replace', 'signal']);
    const request = toKeepRequest(options);
    const { activity, keeper } = this.#store.parts;
    this.#name = await activity.finish(() => keeper.keep(this.state, request, options.signal));
    return this;
  }

  /** Waits for the drain, since the sizes are not known before. */
  async info(options: WaitOptions = {}): Promise<SnapshotInfo> {
    checkOptions('options', options, ['signal']);
    const { activity, database } = this.#store.parts;
    return activity.run(options.signal, (signal) =>
      releaseAfter(this.state.clone(), async (state) => {
        const kept = await database.call('describeSnapshot', this.id, this.#name ?? null);
        return kept ?? this.#describeUnkept(state, signal);
      }),
    );
  }

  async close(): Promise<void> {
    this.#state = undefined;
    forgotten.unregister(this);
    await this.#release();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  async #describeUnkept(state: SavedState, signal: AbortSignal): Promise<SnapshotInfo> {
    await state.memory.waitUntilDrained({ signal });
    const layers = await withLayers(state.memory, (stack) =>
      stack.map(({ id, fileBytes }) => ({ name: layerFile(id), bytes: fileBytes })),
    );
    const disks = await Promise.all(
      Object.values(state.files).map(async ({ id, path }) => ({
        name: diskFile(id),
        bytes: allocatedBytes(await stat(path)),
      })),
    );
    const files = [...layers, ...disks];
    const names = files.map(({ name }) => name);
    const stored = new Set(await this.#store.parts.database.call('storedFiles', names));
    const sharedBytes = sum(files.filter(({ name }) => stored.has(name)).map(({ bytes }) => bytes));
    const record = await this.#store.lineage.get(this.id).catch(ignore);
    return {
      id: this.id,
      name: null,
      parent: record?.parent ?? null,
      createdAt: record?.createdAt ?? null,
      keptAt: null,
      metadata: record?.metadata ?? {},
      origin: { ...state.origin },
      memoryBytes: this.memoryBytes,
      ownBytes: sum(files.map(({ bytes }) => bytes)) - sharedBytes + state.vmstate.length,
      sharedBytes,
      layers: layers.length,
    };
  }
}
