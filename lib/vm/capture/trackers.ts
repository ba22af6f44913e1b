import { statSync } from 'node:fs';
import { VmforkError } from '../../base/errors.js';
import { newId } from '../../base/ids.js';
import { native } from '../../base/native.js';
import type { MemoryRequest, PauseResult } from '../../firecracker/api.js';
import type { SpawnContext } from '../../firecracker/process-env.js';
import { freeBytesIn } from '../../firecracker/run-dir.js';
import type { Vmm } from '../../firecracker/vmm.js';
import { type MemoryGuest, MemoryImage } from '../../memory/index.js';
import type { VmSpec } from '../spec.js';

/** `live` freezes memory and copies it afterwards. `copy` copies it inside the pause. */
export type Strategy = 'live' | 'copy';

export interface CapturedMemory extends PauseResult {
  image: MemoryImage;
  /** What Firecracker's dump takes until the image is drained. */
  dumpBytes: number;
}

type Pause = (memory: MemoryRequest) => Promise<PauseResult>;

/** How one run's memory is captured. */
export interface Tracker {
  /** Undefined if it can be captured live. */
  readonly whyNotLive: string | undefined;
  /** Why it must stay paused until its frozen memory is drained, if so. */
  readonly whyDrainsFirst?: string | undefined;
  /** Calls `pause` once. After a failure, the next capture still holds every write. */
  capture(strategy: Strategy, pause: Pause): Promise<CapturedMemory>;
  close(): Promise<void>;
}

/** Tracks writes through userfaultfd. */
export class FreezingTracker implements Tracker {
  readonly whyNotLive = undefined;
  readonly whyDrainsFirst: string | undefined;
  readonly #guest: MemoryGuest;
  readonly #dir: string;

  constructor(guest: MemoryGuest, dir: string, whyDrainsFirst: string | undefined) {
    this.whyDrainsFirst = whyDrainsFirst;
    this.#guest = guest;
    this.#dir = dir;
  }

  async capture(strategy: Strategy, pause: Pause): Promise<CapturedMemory> {
    const result = await pause({ freeze: this.#guest, dir: this.#dir, waitsForDrain: strategy === 'copy' });
    return { ...result, image: result.image as MemoryImage, dumpBytes: 0 };
  }

  async close(): Promise<void> {}
}

interface DumpOptions {
  whyNotLive: string;
  /** The image that the VM started from, or the size of memory that started as zeros. */
  base: MemoryImage | number;
  /** Whether Firecracker's dirty log is on, and ours alone. */
  hasDirtyLog: boolean;
}

/** Has Firecracker write a Diff or Full file, and turns that into a layer after the VM has resumed. */
export class DumpingTracker implements Tracker {
  readonly whyNotLive: string;
  readonly #vmm: Vmm;
  readonly #context: SpawnContext;
  readonly #discards: boolean;
  #mayDiff: boolean;
  #base: MemoryImage;
  /** Set while the dirty log may lack writes that `#base` lacks too. */
  #needsFull = false;
  #isClosed = false;

  constructor(vmm: Vmm, spec: VmSpec, context: SpawnContext, { whyNotLive, base, hasDirtyLog }: DumpOptions) {
    this.whyNotLive = whyNotLive;
    this.#vmm = vmm;
    this.#context = context;
    this.#base = typeof base === 'number' ? MemoryImage.zeros(base) : base.clone();
    // Discards are not logged, so a Diff over anything but zeros would bring their old bytes back.
    this.#discards = spec.discards;
    this.#mayDiff =
      hasDirtyLog && (!spec.discards || typeof base === 'number') && vmm.api.writesSoundDiffs(spec.memoryMiB);
  }

  async capture(_strategy: Strategy, pause: Pause): Promise<CapturedMemory> {
    const { scratchDir } = this.#context;
    const runDir = this.#context.runDir.renew();
    // Firecracker fsyncs the file inside the pause, which costs nothing on tmpfs.
    const onDisk = (await freeBytesIn(runDir)) < this.#base.size;
    const mayDiff = this.#mayDiff && (await native().hasExactExtents(onDisk ? scratchDir : runDir));
    const isFull = !mayDiff || this.#needsFull;
    const base = this.#base;
    using file = this.#vmm.newFile(newId('memory'), onDisk);
    this.#needsFull = true;
    const result = await pause({
      dump: file,
      type: isFull ? 'Full' : 'Diff',
      memoryMiB: Math.ceil(base.size / 2 ** 20),
    });
    await using dump = await MemoryImage.open([file.ours]);
    const dumpBytes = statSync(file.ours).blocks * 512;
    // A Diff means nothing without the image below it, which may have failed in the meantime.
    if (this.#isClosed || (!isFull && base !== this.#base)) {
      throw new VmforkError('CAPTURE_FAILED', 'The VM has ended, or its previous capture has failed.');
    }
    // Without its name, the dump is freed by whichever thread drains it, and not by this one.
    file[Symbol.dispose]();
    const image = this.#base.overlay(dump, { dir: scratchDir, everyPage: isFull });
    this.#advance(image);
    return { ...result, image, dumpBytes };
  }

  close(): Promise<void> {
    this.#isClosed = true;
    return this.#base.close();
  }

  #advance(image: MemoryImage): void {
    void this.#base.close();
    this.#base = image.clone();
    this.#needsFull = false;
    this.#mayDiff &&= !this.#discards;
    image.drained.catch(() => this.#startAfresh(image.size));
  }

  /** The writes of a failed layer are gone from the dirty log, and every layer above it fails too. */
  #startAfresh(size: number): void {
    if (this.#isClosed) return;
    void this.#base.close();
    this.#base = MemoryImage.zeros(size);
    this.#needsFull = true;
  }
}
