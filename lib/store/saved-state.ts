import { closedError } from '../base/errors.js';
import type { MemoryImage } from '../memory/index.js';
import type { LinkedDrive } from './linked-drives.js';
import type { Origin } from './origin.js';
import type { SharedFile } from './shared-file.js';
import type { Json } from './values.js';

export interface SavedStateFields {
  id: string;
  memory: MemoryImage;
  vmstate: Uint8Array;
  /** The VM's description, which the store does not read. Null for imported files of Firecracker's. */
  machine: Json;
  origin: Origin;
  /** Disks that the store owns, by the relative name under which the vmstate opens them. */
  files: Readonly<Record<string, SharedFile>>;
  /** The absolute paths of the user's read-only drives, by the same kind of name. */
  linked: Readonly<Record<string, string>>;
}

/** Everything that a restore needs. It is immutable, and freed with its last reference. */
export class SavedState implements SavedStateFields {
  readonly id: string;
  readonly memory: MemoryImage;
  readonly vmstate: Uint8Array;
  readonly machine: Json;
  readonly origin: Origin;
  readonly files: Readonly<Record<string, SharedFile>>;
  readonly linked: Readonly<Record<string, string>>;
  /** @internal What the linked drives looked like when this state was first kept. */
  linkedAsKept: readonly LinkedDrive[] | undefined;
  #references = 1;
  readonly #cleanups: (() => unknown)[] = [];

  /** Takes over one reference to the memory and to each file. */
  constructor(fields: SavedStateFields) {
    this.id = fields.id;
    this.memory = fields.memory;
    this.vmstate = fields.vmstate;
    this.machine = fields.machine;
    this.origin = fields.origin;
    this.files = fields.files;
    this.linked = fields.linked;
  }

  retain(): SavedState {
    if (this.#references === 0) throw closedError('snapshot');
    this.#references++;
    return this;
  }

  async release(): Promise<void> {
    if (this.#references === 0 || --this.#references > 0) return;
    await Promise.allSettled([
      ...this.#cleanups.splice(0).map((cleanup) => cleanup()),
      this.memory.close(),
      ...Object.values(this.files).map((file) => file.release()),
    ]);
  }

  /** @internal `cleanup` is called in the same tick as the last release. */
  onReleased(cleanup: () => unknown): void {
    this.#cleanups.push(cleanup);
  }
}

/** Runs `use`, and then gives up one reference. */
export async function releaseAfter<Result>(
  state: SavedState,
  use: (state: SavedState) => Promise<Result>,
): Promise<Result> {
  try {
    return await use(state);
  } finally {
    await state.release();
  }
}
