import { unlink } from 'node:fs/promises';
import { VmforkError } from '../base/errors.js';
import { newId } from '../base/ids.js';
import { native } from '../base/native.js';
import { ignore } from '../base/waiting.js';
import type { SnapshotConfig } from '../firecracker/api.js';
import { freeBytesIn } from '../firecracker/run-dir.js';
import type { Vmm } from '../firecracker/vmm.js';
import { type MemoryGuest, MemoryImage } from '../memory/index.js';
import type { Machine } from './machine.js';
import type { Services } from './services.js';

/** `live` freezes memory and copies it afterwards. `copy` copies it inside the pause. */
export type Strategy = 'live' | 'copy';

/** The steps of one capture of a VM's memory, in order. */
export interface MemoryPlan {
  /** What to ask of Firecracker. */
  readonly snapshot: SnapshotConfig;
  /** Runs inside the pause, after that snapshot. */
  whilePaused(signal: AbortSignal | undefined): Promise<void>;
  /** Runs after the VM has resumed. */
  finish(): Promise<MemoryImage>;
  /** Runs instead, after a failure at any step. The next capture then holds every write. */
  abandon(): Promise<void>;
}

/** How one run's memory is captured. */
export interface Tracker {
  /** Undefined if it can be captured live. */
  readonly whyNotLive: string | undefined;
  /** Does what can be done while the VM still runs. */
  plan(strategy: Strategy, vmstate: string): Promise<MemoryPlan>;
  close(): Promise<void>;
}

/** Tracks writes through userfaultfd. */
export class FreezingTracker implements Tracker {
  readonly whyNotLive = undefined;
  readonly #guest: MemoryGuest;
  readonly #dir: string;

  constructor(guest: MemoryGuest, dir: string) {
    this.#guest = guest;
    this.#dir = dir;
  }

  async plan(strategy: Strategy, vmstate: string): Promise<MemoryPlan> {
    await this.#guest.protectAhead();
    let image: MemoryImage | undefined;
    return {
      snapshot: { vmstate },
      whilePaused: async (signal) => {
        ({ image } = await this.#guest.freeze({ dir: this.#dir }));
        if (strategy === 'copy') await image.waitUntilDrained({ signal });
      },
      finish: async () => image as MemoryImage,
      abandon: async () => image?.close(),
    };
  }

  async close(): Promise<void> {}
}

interface DumpOptions {
  whyNotLive: string;
  /** The image that the VM started from. The tracker takes this handle over. */
  base: MemoryImage;
  /** Whether Firecracker's dirty log is on, and ours alone. */
  hasDirtyLog: boolean;
}

/** Has Firecracker write a Diff or Full file, and turns that into a layer after the VM has resumed. */
export class DumpingTracker implements Tracker {
  readonly whyNotLive: string;
  readonly #vmm: Vmm;
  readonly #services: Services;
  readonly #mayDiff: boolean;
  #base: MemoryImage;
  /** Set while the dirty log may lack writes that `#base` lacks too. */
  #needsFull = false;
  #isClosed = false;

  constructor(
    vmm: Vmm,
    machine: Machine,
    services: Services,
    { whyNotLive, base, hasDirtyLog }: DumpOptions,
  ) {
    this.whyNotLive = whyNotLive;
    this.#vmm = vmm;
    this.#services = services;
    this.#base = base;
    // Discards are not logged, so a Diff would bring their old bytes back.
    this.#mayDiff = hasDirtyLog && !machine.discards && vmm.api.writesSoundDiffs(machine.memoryMiB);
  }

  async plan(_strategy: Strategy, vmstate: string): Promise<MemoryPlan> {
    const { runDir, scratchDir } = this.#services.grounds;
    // Firecracker fsyncs the file inside the pause, which costs nothing on tmpfs.
    const onDisk = (await freeBytesIn(runDir)) < this.#base.size;
    const mayDiff = this.#mayDiff && (await native().hasExactExtents(onDisk ? scratchDir : runDir));
    const isFull = !mayDiff || this.#needsFull;
    const file = this.#vmm.newFile(newId('memory'), onDisk);
    const remove = (): Promise<void> => unlink(file.ours).catch(ignore);
    const base = this.#base;
    this.#needsFull = true;
    return {
      snapshot: { vmstate, memory: file.theirs, type: isFull ? 'Full' : 'Diff' },
      whilePaused: async () => {},
      finish: async () => {
        await using dump = await MemoryImage.open([file.ours]);
        await remove();
        // A Diff means nothing without the image below it, which may have failed in the meantime.
        if (this.#isClosed || (!isFull && base !== this.#base)) {
          throw new VmforkError('CAPTURE_FAILED', 'The VM has ended, or its previous capture has failed.');
        }
        return this.#advance(this.#base.overlay(dump, { dir: scratchDir, everyPage: isFull }));
      },
      abandon: remove,
    };
  }

  close(): Promise<void> {
    this.#isClosed = true;
    return this.#base.close();
  }

  #advance(image: MemoryImage): MemoryImage {
    const former = this.#base;
    this.#base = image.clone();
    this.#needsFull = false;
    former.close();
    image.drained.catch(() => this.#startAfresh(image.size));
    return image;
  }

  /** The writes of a failed layer are gone from the dirty log, and every layer above it fails too. */
  #startAfresh(size: number): void {
    if (this.#isClosed) return;
    this.#base.close();
    this.#base = MemoryImage.zeros(size);
    this.#needsFull = true;
  }
}
