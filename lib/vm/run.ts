import { hasCode } from '../base/errors.js';
import { newId } from '../base/ids.js';
import { native } from '../base/native.js';
import { abortable, ignore, optional } from '../base/waiting.js';
import { memoryLimitError } from '../firecracker/quarters.js';
import type { Vmm } from '../firecracker/vmm.js';
import type { MemoryGuest, MemoryImage, MemoryMode } from '../memory/index.js';
import type { Json, Origin, SavedState } from '../store/index.js';
import type { Disks } from './disks.js';
import type { Machine } from './machine.js';
import type { Services } from './services.js';
import type { Tracker } from './strategies.js';

export interface VmExit {
  /**
   * `killed`: by kill() or close(). `exited`: the guest rebooted, or something else ended Firecracker.
   * `failed`: we had to kill it, for `error`. `detached`: an attached VM was left running, or another host
   * took a suspended one.
   */
  reason: 'killed' | 'exited' | 'failed' | 'detached';
  code?: number;
  signal?: string;
  error?: Error;
}

/** Why we end a run. The last three leave its VM alive. */
export type Intent = 'killed' | 'detached' | 'rolled-back' | 'suspended' | 'replaced';

/** How a run's memory is backed: one of the two modes, or as Firecracker or its owner set it up. */
export type RunMemory = MemoryMode | 'booted' | 'attached';

export interface RunParts {
  vmm: Vmm;
  machine: Machine;
  disks: Disks;
  tracker: Tracker;
  memory: RunMemory;
  guest?: MemoryGuest;
  /** What it started from. The run takes this reference over. */
  state?: SavedState;
  vsockPath?: string;
  /** Where it differs from the host's, as it can for an attached VM. */
  origin?: Partial<Origin>;
  timings: Record<string, number>;
  details?: Record<string, Json>;
}

/** One Firecracker process of a VM, with all that it holds. */
export class Run {
  readonly id = newId('run');
  readonly parts: RunParts;
  /** Resolves when the process has gone and everything is freed. */
  readonly ended: Promise<VmExit>;
  /** Its parent in the lineage. */
  parent: string | null;
  intent: Intent | undefined;
  isPaused = false;
  /** Whether its process has gone. `ended` follows. */
  isOver = false;
  /** Cleared when another run takes the disks over. */
  ownsDisks = true;
  /** Set for a run that was loaded parked. It settles when the guest runs, or never will. */
  unparked: Promise<void> | undefined;
  readonly #draining = new Set<MemoryImage>();
  readonly #holdsProcess: boolean;

  constructor(parts: RunParts, services: Services) {
    this.parts = parts;
    this.parent = parts.state?.id ?? null;
    // As a child process does. An attached VM does not need us.
    this.#holdsProcess = parts.memory !== 'attached';
    if (this.#holdsProcess) native().holdProcess(1);
    services.runs.add(this);
    this.ended = this.#watch().finally(() => services.runs.delete(this));
  }

  /** Lets the guest of a parked run go, when its time has come. */
  unpark(time: Promise<void>, signal: AbortSignal): void {
    const resuming = time.then(() => this.parts.vmm.api.resume());
    this.unparked = optional(abortable(resuming, signal));
  }

  /** Notes an image that depends on this process until it is drained. This does not keep the image open. */
  feeds(image: MemoryImage): void {
    this.#draining.add(image);
    image.drained.catch(ignore).then(() => this.#draining.delete(image));
  }

  /** Waits for the drains that anything still needs. */
  async finishDrains(signal?: AbortSignal): Promise<void> {
    if (this.#draining.size === 0) return;
    await abortable(Promise.allSettled([...this.#draining].map((image) => image.waitUntilDrained())), signal);
  }

  async end(intent: Intent): Promise<VmExit> {
    this.intent ??= intent;
    const { vmm } = this.parts;
    await (this.intent === 'detached' && vmm.detach ? vmm.detach() : vmm.kill());
    return this.ended;
  }

  /** A page that we fill is charged to the VM's cgroup, so it can be the one that passes the limit. */
  #blame(error: Error | undefined): Error | undefined {
    const isLimited = this.parts.machine.limits?.memoryMiB !== undefined;
    return isLimited && hasCode(error, 'RESOURCE_LIMIT') ? memoryLimitError(error) : error;
  }

  async #watch(): Promise<VmExit> {
    const { vmm, guest, tracker, disks, state } = this.parts;
    const { error: killedFor, ...status } = await vmm.exited;
    this.isOver = true;
    const { intent } = this;
    const unserved = await guest?.closed.catch((failure: Error) => failure);
    const error = killedFor ?? this.#blame(unserved ?? undefined);
    await Promise.allSettled([vmm.kill(), tracker.close(), this.ownsDisks && disks.close(), state?.close()]);
    if (this.#holdsProcess) native().holdProcess(-1);
    if (intent) return { reason: intent === 'detached' ? intent : 'killed', ...status };
    return error ? { reason: 'failed', ...status, error } : { reason: 'exited', ...status };
  }
}
