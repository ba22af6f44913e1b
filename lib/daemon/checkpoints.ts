import { reporting } from '../base/diagnostics.js';
import { VmforkError } from '../base/errors.js';
import type { Host, Snapshot } from '../index.js';

export interface Checkpoint {
  snapshot: Snapshot;
  host: Host;
}

const maxCheckpoints = 4096;

/** The snapshots that clients have captured and not kept. A client may die, so each has an end. */
export class Checkpoints {
  readonly #open = new Map<string, Checkpoint & { timer: NodeJS.Timeout }>();

  get size(): number {
    return this.#open.size;
  }

  checkRoom(): void {
    if (this.size < maxCheckpoints) return;
    throw new VmforkError(
      'RESOURCE_LIMIT',
      `The daemon holds ${maxCheckpoints} checkpoints. Delete some, or let them expire.`,
    );
  }

  add(checkpoint: Checkpoint, lifetimeMs: number): void {
    const { id } = checkpoint.snapshot;
    const timer = setTimeout(
      () => this.remove(id).catch(reporting('freeing a checkpoint')),
      lifetimeMs,
    ).unref();
    this.#open.set(id, { ...checkpoint, timer });
  }

  get(id: string): Checkpoint | undefined {
    return this.#open.get(id);
  }

  /** Gives whether there was one. */
  async remove(id: string): Promise<boolean> {
    const found = this.#open.get(id);
    this.#open.delete(id);
    clearTimeout(found?.timer);
    await found?.snapshot.close();
    return found !== undefined;
  }
}
