import { type Cloned, toCloned } from '../base/clone-file.js';
import { attemptAll } from '../base/diagnostics.js';
import type { NativePausePlan, NativePauseResult } from '../base/native-types.js';
import { allOrUndo } from '../base/waiting.js';
import type { DiskImage } from '../store/index.js';
import type { Disk, DiskCapture } from './disk.js';
import { type DriveSpec, fileNameOf } from './drive.js';
import type { DiskMode } from './provider.js';

/** What capturing one writable drive cost inside the pause. A served drive costs nothing there. */
export interface DiskClone extends Cloned {
  id: string;
  mode: DiskMode;
  ms: number;
}

interface Entry {
  drive: DriveSpec;
  capture: DiskCapture;
}

/** One capture of all writable drives of a VM. */
export class DiskCaptures implements AsyncDisposable {
  readonly #entries: readonly Entry[];
  #images: DiskImage[] = [];

  private constructor(entries: readonly Entry[]) {
    this.#entries = entries;
  }

  /** Does all that can be done before the pause. */
  static async prepare(disks: readonly Disk[], signal: AbortSignal): Promise<DiskCaptures> {
    const preparing = disks.flatMap(({ drive, writable }) =>
      writable ? [writable.prepare(signal).then((capture) => ({ drive, capture }))] : [],
    );
    return new DiskCaptures(await allOrUndo(preparing, ({ capture }) => capture.close()));
  }

  /** For the pause, so that disks and memory show the same instant. */
  get steps(): Pick<NativePausePlan, 'disks' | 'seals'> {
    return {
      disks: this.#entries.flatMap(({ capture }) => capture.clone ?? []),
      seals: this.#entries.flatMap(({ capture }) => capture.seal ?? []),
    };
  }

  /** For after the pause. They are borrowed. */
  async images(): Promise<Record<string, DiskImage>> {
    this.#images = await allOrUndo(
      this.#entries.map(({ capture }) => capture.image()),
      (image) => image.close(),
    );
    return Object.fromEntries(
      this.#entries.map(({ drive }, i) => [fileNameOf(drive), this.#images[i] as DiskImage]),
    );
  }

  describe(clones: NativePauseResult['disks']): DiskClone[] {
    const costs = [...clones];
    return this.#entries.map(({ drive: { id }, capture }): DiskClone => {
      const cost = capture.clone && costs.shift();
      if (!cost) return { id, mode: 'served', reflinked: false, copiedBytes: 0, ms: 0 };
      return { id, mode: 'cloned', ...toCloned(cost.copiedBytes), ms: cost.ms };
    });
  }

  [Symbol.asyncDispose](): Promise<void> {
    return attemptAll('closing the capture of a disk', [
      ...this.#entries.map(({ capture }) => capture.close()),
      ...this.#images.map((image) => image.close()),
    ]);
  }
}
