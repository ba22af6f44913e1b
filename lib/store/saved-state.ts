import { attemptAll } from '../base/diagnostics.js';
import { Reference } from '../base/reference.js';
import type { MemoryImage } from '../memory/index.js';
import type { SharedFile } from './blobs/shared-file.js';
import type { LinkedDrive } from './linked-drives.js';
import type { Manifest } from './manifest.js';
import type { Origin } from './origin.js';
import type { Json } from './values.js';

export interface SavedStateFields extends Manifest {
  readonly memory: MemoryImage;
  /** Disks that the store owns, by the relative name under which the vmstate opens them. */
  readonly files: Readonly<Record<string, SharedFile>>;
}

interface Content extends SavedStateFields {
  readonly cleanups: Set<() => unknown>;
}

/** A handle of everything that a restore needs. Its memory and files are borrowed: clone one to keep it. */
export class SavedState implements SavedStateFields, AsyncDisposable {
  readonly id: string;
  readonly vmstate: Uint8Array;
  readonly machine: Json;
  readonly origin: Origin;
  readonly linked: Readonly<Record<string, LinkedDrive>>;
  readonly memory: MemoryImage;
  readonly files: Readonly<Record<string, SharedFile>>;
  readonly #reference: Reference<Content>;

  /** Clones the memory and the files. */
  constructor(source: SavedStateFields | Reference<Content>) {
    this.#reference =
      source instanceof Reference ? source : Reference.to('snapshot', contentOf(source), free);
    const content = this.#reference.value;
    this.id = content.id;
    this.vmstate = content.vmstate;
    this.machine = content.machine;
    this.origin = content.origin;
    this.linked = content.linked;
    this.memory = content.memory;
    this.files = content.files;
  }

  clone(): SavedState {
    return new SavedState(this.#reference.clone());
  }

  /** Works on a closed handle too, for as long as another is open. */
  tryClone(): SavedState | undefined {
    const reference = this.#reference.tryClone();
    return reference && new SavedState(reference);
  }

  /** `cleanup` is called in the same tick as the last handle's close, which waits for it. */
  onFreed(cleanup: () => unknown): void {
    this.#reference.value.cleanups.add(cleanup);
  }

  close(): Promise<void> {
    return this.#reference.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}

function contentOf({ id, vmstate, machine, origin, linked, memory, files }: SavedStateFields): Content {
  return {
    id,
    vmstate,
    machine,
    origin,
    linked,
    memory: memory.clone(),
    files: Object.fromEntries(Object.entries(files).map(([name, file]) => [name, file.clone()])),
    cleanups: new Set(),
  };
}

function free({ cleanups, memory, files }: Content): Promise<void> {
  return attemptAll('freeing a snapshot', [
    ...Array.from(cleanups, (cleanup) => cleanup()),
    memory.close(),
    ...Object.values(files).map((file) => file.close()),
  ]);
}
