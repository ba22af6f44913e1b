import { type Cloned, cloneFile, toCloned } from '../base/clone-file.js';
import { SharedFile } from '../store/index.js';
import { type Disk, newDiskPath } from './disk.js';
import { fileNameOf } from './drive.js';

/** What cloning one writable drive cost. */
export interface DiskClone extends Cloned {
  id: string;
  ms: number;
}

/** New files for a snapshot's copies of writable drives. Those that no snapshot has cloned go with this. */
export class DiskClones implements AsyncDisposable {
  readonly #copies: readonly { disk: Disk; file: SharedFile }[];

  constructor(disks: readonly Disk[], scratchDir: string) {
    this.#copies = disks.map((disk) => ({ disk, file: new SharedFile(newDiskPath(scratchDir)) }));
  }

  /** For the pause, which clones them so that disks and memory show the same instant. */
  get pairs(): { from: string; to: string }[] {
    return this.#copies.map(({ disk, file }) => ({ from: disk.path, to: file.path }));
  }

  get files(): Record<string, SharedFile> {
    return Object.fromEntries(this.#copies.map(({ disk, file }) => [fileNameOf(disk.drive), file]));
  }

  /** For disks that no guest is writing to. */
  async cloneNow(signal: AbortSignal | undefined): Promise<void> {
    for (const { from, to } of this.pairs) await cloneFile(from, to, signal);
  }

  /** Takes the pause's figures, in the order of `pairs`. */
  describe(costs: readonly { copiedBytes?: number; ms: number }[]): DiskClone[] {
    return this.#copies.map(({ disk }, index) => ({
      id: disk.drive.id,
      ...toCloned(costs[index]?.copiedBytes),
      ms: costs[index]?.ms ?? 0,
    }));
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await Promise.all(this.#copies.map(({ file }) => file.close()));
  }
}
