import { attemptAll, reporting } from '../base/diagnostics.js';
import { hasCode, VmforkError } from '../base/errors.js';
import { newId } from '../base/ids.js';
import { native } from '../base/native.js';
import { abortable, deferred, ended } from '../base/waiting.js';
import type { Disks } from '../disks/index.js';
import type { CaptureRequest, PauseResult } from '../firecracker/api.js';
import { spareAsParent } from '../firecracker/oom-killer.js';
import { FirecrackerProcess } from '../firecracker/process.js';
import { memoryLimitError } from '../firecracker/process-env.js';
import type { Vmm } from '../firecracker/vmm.js';
import type { Drain } from '../memory/drain.js';
import type { MemoryGuest, MemoryMode } from '../memory/index.js';
import type { Namespace } from '../network/index.js';
import type { Origin, SavedState } from '../store/index.js';
import type { Tracker } from './capture/trackers.js';
import type { VmSpec } from './spec.js';

export interface VmExit {
  /**
   * `killed`: by kill() or close(). `exited`: the guest rebooted, or something else ended Firecracker.
   * `failed`: it could not go on, for `error`. `detached`: an attached VM was left running, or
   * another host took a suspended one.
   */
  reason: 'killed' | 'exited' | 'failed' | 'detached';
  /** `lifetime`: a sandbox was killed at the end of that. `panic`: the guest's kernel failed. */
  cause?: 'lifetime' | 'panic';
  code?: number;
  signal?: string;
  error?: Error;
}

/** Why we end a run. The last three leave its VM alive. */
export type Intent = 'killed' | 'detached' | 'rolled-back' | 'suspended' | 'replaced';

/**
 * A `parked` run is loaded, and its guest has not run yet. The only changes are parked → running,
 * running ⇄ paused, and from any state to `ended`.
 */
export type RunState = 'parked' | 'running' | 'paused' | 'ended';

export interface RunFields {
  readonly vmm: Vmm;
  readonly spec: VmSpec;
  readonly disks: Disks;
  readonly tracker: Tracker;
  /** `booted` memory is Firecracker's own. */
  readonly memory: MemoryMode | 'booted';
  readonly guest?: MemoryGuest | undefined;
  /** Its parent in the lineage. */
  readonly parent: string | null;
  readonly timings: Readonly<Record<string, number>>;
  /** Where it differs from the host's, as it can for an attached VM. */
  readonly origin?: Partial<Origin> | undefined;
}

export interface RunInit extends RunFields {
  readonly state: Exclude<RunState, 'ended'>;
  /** What it started from. */
  readonly source?: SavedState;
  /** Looks for the cause of an end that nobody asked for. */
  readonly diagnose?: () => Promise<Error | undefined>;
}

/** One Firecracker process of a VM, with all that it holds. Its callers take turns. */
export class Run implements RunFields {
  readonly id = newId('run');
  readonly vmm: Vmm;
  readonly spec: VmSpec;
  readonly disks: Disks;
  readonly tracker: Tracker;
  readonly memory: MemoryMode | 'booted';
  readonly guest: MemoryGuest | undefined;
  readonly parent: string | null;
  readonly timings: Readonly<Record<string, number>>;
  readonly origin: Partial<Origin> | undefined;
  /** Resolves when the process has gone and everything is freed. */
  readonly ended: Promise<VmExit>;
  readonly #unparked = deferred();
  readonly #drains = new Set<Drain>();
  #state: RunState = 'parked';
  #intent: Intent | undefined;
  /** Set after a request that failed, which Firecracker may have carried out all the same. */
  #isUnsure = false;
  #captures = 0;
  #diskFailure: Error | undefined;

  /** The process and the tracker end with the run. It clones the disks and the source. */
  constructor(init: RunInit) {
    this.vmm = init.vmm;
    this.spec = init.spec;
    this.disks = init.disks.clone();
    this.tracker = init.tracker;
    this.memory = init.memory;
    this.guest = init.guest;
    this.parent = init.parent;
    this.timings = init.timings;
    this.origin = init.origin;
    this.#enter(init.state);
    void this.disks.failed.then((error) => {
      this.#diskFailure = error;
      return this.vmm.kill();
    });
    this.ended = this.#watch(init.source?.clone(), init.diagnose);
  }

  get state(): RunState {
    return this.#state;
  }

  /** Whether its process has gone. `ended` follows. */
  get isOver(): boolean {
    return this.#state === 'ended';
  }

  /** Whether its process is somebody else's. */
  get isAttached(): boolean {
    return this.vmm.detach !== undefined;
  }

  get intent(): Intent | undefined {
    return this.#intent;
  }

  /** Resolves when it is no longer parked. */
  get unparked(): Promise<void> {
    return this.#unparked.promise;
  }

  get vsockPath(): string | undefined {
    return this.spec.vsock && this.vmm.resolve(this.spec.vsock);
  }

  get namespace(): Namespace | undefined {
    return this.vmm instanceof FirecrackerProcess ? this.vmm.env.namespace : undefined;
  }

  /** How often it has been captured. */
  get captures(): number {
    return this.#captures;
  }

  /** The captures that depend on this process, oldest first. */
  get drains(): Drain[] {
    return [...this.#drains];
  }

  /** Asks Firecracker for its state if that is in doubt, as it always is where others can change it. */
  async refresh(): Promise<void> {
    if (!this.#isUnsure && !this.isAttached) return;
    this.#enter((await this.vmm.api.state()) === 'Paused' ? 'paused' : 'running');
    this.#isUnsure = false;
  }

  /** Pauses in a way that leaves vsock working afterwards. */
  pause(): Promise<void> {
    return this.#change(async () => {
      const { api } = this.vmm;
      if (this.spec.vsock && api.pauseNeedsSnapshot) {
        using vmstate = this.vmm.newFile(newId('vmstate'));
        await api.capture({ vmstate, staysPaused: true }, true);
      } else await api.pause();
      this.#enter('paused');
    });
  }

  /** Lets a parked or paused guest run. A parent that stayed paused would be harmed, so it tries twice. */
  resume(): Promise<void> {
    return this.#change(async () => {
      const { api } = this.vmm;
      await api
        .resume()
        .catch((error) => (hasCode(error, 'FIRECRACKER_API') ? api.resume() : Promise.reject(error)));
      this.#enter('running');
    });
  }

  /** The pause of one capture. */
  capture(request: CaptureRequest, signal: AbortSignal): Promise<PauseResult> {
    return this.#change(async () => {
      const result = await this.vmm.api.capture(request, this.#state === 'running', signal);
      if (request.staysPaused) this.#enter('paused');
      this.#captures++;
      if (result.image) this.#feed(result.image.drain);
      return result;
    });
  }

  /** Stops the guest while another takes its place. If that fails, it goes on. */
  async haltDuring(work: () => Promise<void>): Promise<void> {
    const process = this.vmm instanceof FirecrackerProcess ? this.vmm : undefined;
    process?.setHalted(true);
    try {
      await work();
    } catch (error) {
      process?.setHalted(false);
      throw error;
    }
  }

  /** Waits for the drains that anything still needs. */
  async finishDrains(signal?: AbortSignal): Promise<void> {
    await abortable(Promise.all(this.drains.map((drain) => ended(drain.hurry()))), signal);
  }

  /** Ends a run that its VM has left, once nothing depends on it. */
  async retire(intent: Intent): Promise<void> {
    this.#intent ??= intent;
    await this.finishDrains();
    await this.end(intent);
  }

  /** Stops its guest at once. Its process stays for the drains that need its memory. */
  async end(intent: Intent): Promise<VmExit> {
    this.#intent ??= intent;
    const { vmm } = this;
    await (this.#intent === 'detached' && vmm.detach ? vmm.detach() : vmm.kill());
    return this.ended;
  }

  #enter(state: RunState): void {
    if (this.#state === 'ended') return;
    this.#state = state;
    if (state !== 'parked') this.#unparked.resolve();
  }

  async #change<Value>(work: () => Promise<Value>): Promise<Value> {
    try {
      return await work();
    } catch (error) {
      // Only a refusal shows that Firecracker is there to be asked now.
      this.#isUnsure = true;
      const wasRefused = error instanceof VmforkError && error.request !== undefined;
      if (wasRefused && this.#state !== 'parked')
        await this.refresh().catch(reporting("asking for a VM's state"));
      throw error;
    }
  }

  #feed(drain: Drain): void {
    if (this.#captures === 1 && !this.isOver) spareAsParent(this.vmm.pid);
    this.#drains.add(drain);
    void ended(drain.ended).then(() => this.#drains.delete(drain));
  }

  /** A page that we fill is charged to the VM's cgroup, so it can be the one that passes the limit. */
  async #whyUnserved(): Promise<Error | undefined> {
    const error = (await this.guest?.closed.catch((failure: Error) => failure)) ?? undefined;
    const isLimited = this.spec.limits?.memoryMiB !== undefined;
    return isLimited && hasCode(error, 'RESOURCE_LIMIT') ? memoryLimitError(error) : error;
  }

  async #watch(source: SavedState | undefined, diagnose: RunInit['diagnose']): Promise<VmExit> {
    // As a child process does. An attached VM does not need us.
    if (!this.isAttached) native().holdProcess(1);
    const { error: killedFor, ...status } = await this.vmm.exited;
    this.#enter('ended');
    const intent = this.#intent;
    // Under a wrapper that does not exec it, Firecracker is another process than the one that has ended.
    await this.guest?.close();
    const error =
      this.#diskFailure ??
      killedFor ??
      (await this.#whyUnserved()) ??
      (intent
        ? undefined
        : (this.disks.whyUnreadable() ??
          (await diagnose?.().catch(reporting("looking for the cause of a VM's end")))));
    await attemptAll('freeing a VM', [
      this.vmm.kill(),
      this.tracker.close(),
      this.disks.close(),
      source?.close(),
    ]);
    if (!this.isAttached) native().holdProcess(-1);
    if (intent) return { reason: intent === 'detached' ? intent : 'killed', ...status };
    return error ? { reason: 'failed', ...status, error } : { reason: 'exited', ...status };
  }
}
