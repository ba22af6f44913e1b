import { checkBoolean, checkOptions, wrongType } from '../base/arguments.js';
import { closedError } from '../base/errors.js';
import type { Scope } from '../base/scope.js';
import type { WaitOptions } from '../base/waiting.js';
import type { KeepRequest, SnapshotInfo } from './catalog/records.js';
import type { SavedState } from './saved-state.js';
import { checkMetadata, checkName, type Metadata } from './values.js';

/** A snapshot's name, its id, or a handle. */
export type SnapshotReference = string | Snapshot;

/** @internal What a handle needs of the store that gave it out. */
export interface SnapshotOwner {
  readonly scope: Scope;
  /** The states of the open handles, which the store closes at its end. */
  readonly handles: Set<SavedState>;
  keep(state: SavedState, request: KeepRequest, signal: AbortSignal | undefined): Promise<string>;
  describe(state: SavedState, name: string | undefined, signal: AbortSignal): Promise<SnapshotInfo>;
}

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
const forgotten = new FinalizationRegistry<[SnapshotOwner, SavedState]>(([owner, state]) => {
  owner.handles.delete(state);
  owner.scope.background('closing a forgotten snapshot', state.close());
});

/** A VM's state at one instant. It can be restored at once, and lasts until it is closed, unless it is kept. */
export class Snapshot implements AsyncDisposable {
  readonly id: string;
  readonly memoryBytes: number;
  /** Resolves when it no longer depends on the VM that it was taken from. */
  readonly drained: Promise<void>;
  readonly #owner: SnapshotOwner;
  readonly #state: SavedState;
  #name: string | undefined;

  /** @internal Clones the state. */
  constructor(owner: SnapshotOwner, state: SavedState, name?: string) {
    this.id = state.id;
    this.memoryBytes = state.memory.size;
    this.drained = state.memory.drained;
    this.#owner = owner;
    this.#state = state.clone();
    this.#name = name;
    owner.handles.add(this.#state);
    forgotten.register(this, [owner, this.#state], this);
  }

  /** The name under which this handle was kept or opened. */
  get name(): string | undefined {
    return this.#name;
  }

  /** @internal Borrowed. */
  get state(): SavedState {
    if (!this.#owner.handles.has(this.#state) || this.#owner.scope.isClosed) throw closedError('snapshot');
    return this.#state;
  }

  /** Once this resolves, the snapshot survives a crash or a power cut. */
  async keep(options: KeepOptions = {}): Promise<this> {
    checkOptions('options', options, ['name', 'metadata', 'replace', 'signal']);
    const request = toKeepRequest(options);
    this.#name = await this.#owner.scope.finish(() => this.#owner.keep(this.state, request, options.signal));
    return this;
  }

  /** Waits for the drain, since the sizes are not known before. */
  async info(options: WaitOptions = {}): Promise<SnapshotInfo> {
    checkOptions('options', options, ['signal']);
    return this.#owner.scope.run(options.signal, (signal) =>
      this.#owner.describe(this.state, this.#name, signal),
    );
  }

  async close(): Promise<void> {
    this.#owner.handles.delete(this.#state);
    forgotten.unregister(this);
    await this.#state.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}

export function checkReference(snapshot: unknown): string {
  if (typeof snapshot === 'string') return checkName(snapshot, 'snapshot');
  if (snapshot instanceof Snapshot) return snapshot.id;
  throw wrongType('snapshot', 'a name, an id or a Snapshot', snapshot);
}
