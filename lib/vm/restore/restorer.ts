import { statfs } from 'node:fs/promises';
import { dirname } from 'node:path';
import { reportTiming } from '../../base/diagnostics.js';
import { VmforkError } from '../../base/errors.js';
import { Disks, fileNameOf } from '../../disks/index.js';
import type { LoadConfig } from '../../firecracker/api.js';
import type { CpuShield } from '../../firecracker/cpu-shield.js';
import { loadLazily } from '../../firecracker/lazy-load.js';
import type { FirecrackerProcess } from '../../firecracker/process.js';
import type { MemoryGuest } from '../../memory/index.js';
import type { LearntAddresses } from '../../network/index.js';
import { checkCompatible, type SavedState, type SharedFile } from '../../store/index.js';
import type { Reservation } from '../admission.js';
import { DumpingTracker, FreezingTracker, type Tracker } from '../capture/trackers.js';
import { type VmEnvironment, withEnvironment } from '../environment.js';
import type { Run } from '../run.js';
import { fromJson, type VmSpec, vsockName } from '../spec.js';
import type { Supervisor } from '../supervisor.js';
import {
  alone,
  type Company,
  chooseMemory,
  type LaunchOptions,
  type MemoryChoice,
  mappedReason,
  unshared,
} from './memory-choice.js';

/** How one run starts. */
export interface Start {
  /** Loads the VM but holds its vCPUs, until `run.resume()`. */
  parked?: boolean;
  shield?: CpuShield;
  /** Without one, the start makes its own. */
  reservation?: Reservation;
  environment?: VmEnvironment;
  /** What the guest may have looked up, and so expects to reach. */
  learnt?: LearntAddresses;
  /** For a VM that has just booted, and goes on with the same disks. */
  boot?: { disks: Disks; startedAt: number };
}

const silentDiscards = "before Firecracker 1.11, a balloon takes pages out of userfaultfd's sight";
const hotplugReason = 'The VM has memory hotplug, which takes pages away before they can be set aside.';
const tmpfsMagic = 0x0102_1994;

/** Starts any number of runs from one saved state. */
export class Restorer implements AsyncDisposable {
  readonly #supervisor: Supervisor;
  readonly #state: SavedState;
  readonly #options: LaunchOptions & Pick<Company, 'siblings'>;
  readonly #flatFile: SharedFile | undefined;
  readonly #shares: boolean;
  #choice: MemoryChoice;

  private constructor(
    supervisor: Supervisor,
    state: SavedState,
    choice: MemoryChoice,
    options: LaunchOptions & Pick<Company, 'siblings'>,
    flatFile?: SharedFile,
  ) {
    this.#choice = choice;
    this.#shares = choice.memory === 'shared';
    this.#supervisor = supervisor;
    this.#state = state.clone();
    this.#options = options;
    this.#flatFile = flatFile?.clone();
  }

  static async open(
    supervisor: Supervisor,
    state: SavedState,
    options: LaunchOptions,
    { siblings, hasRelatives }: Company = alone,
  ): Promise<Restorer> {
    checkCompatible(state.origin, supervisor.origin);
    const { signal } = options;
    const choice = await chooseMemory(supervisor, options, {
      siblings,
      hasRelatives: hasRelatives || state.memory.isShared,
      whyNotShared: hasHotplug(state) ? 'The VM has memory hotplug.' : undefined,
    });
    await using flatFile =
      choice.memory === 'mapped' ? await supervisor.store.flatFile(state, { signal }) : undefined;
    return new Restorer(supervisor, state, choice, { ...options, siblings }, flatFile);
  }

  get spec(): VmSpec {
    return fromJson(this.#state.machine);
  }

  /** It changes if a start finds that its memory cannot be shared after all. */
  get choice(): MemoryChoice {
    return this.#choice;
  }

  start(signal: AbortSignal | undefined, start: Start = {}): Promise<Run> {
    const { calls, starts, admission } = this.#supervisor;
    return calls.run(signal, (stop) =>
      starts.run(async () => {
        if (start.reservation) admission.recheck();
        using _own = start.reservation ? undefined : admission.reserve(1, this.#state.memory.size);
        const run = await this.#start(stop, start);
        start.reservation?.releaseOne();
        reportTiming({ name: 'start', id: run.id, timings: run.timings });
        return run;
      }, stop),
    );
  }

  async load(
    process: FirecrackerProcess,
    config: Pick<LoadConfig, 'state' | 'vsockPath'>,
  ): Promise<MemoryGuest | undefined> {
    const canFreeze = this.choice.whyNotLive === undefined;
    const vmstate = process.env.newFile('vmstate', false, this.#state.vmstate).theirs;
    const load = { ...config, vmstate, trackDirtyPages: !canFreeze };
    if (!this.#flatFile) {
      const { budget } = this.#supervisor.drains;
      const { memory, fillBytes, replay, siblings } = this.#options;
      const sharing = this.#shares ? { child: process.handle, siblings } : undefined;
      const serving = { fillBytes, replay, track: canFreeze, budget, sharing };
      const guest = await loadLazily(process, this.#state.memory, load, serving);
      if (guest.whyNotShared) this.#choice = unshared(this.#choice, memory, guest.whyNotShared);
      return guest;
    }
    process.env.share('memory', this.#flatFile.path, 'read');
    await process.api.load({ ...load, backend: { type: 'File', path: 'memory' } });
    return undefined;
  }

  async close(): Promise<void> {
    await Promise.all([this.#flatFile?.close(), this.#state.close()]);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  async #start(signal: AbortSignal, { parked, shield, boot, environment = {}, learnt }: Start): Promise<Run> {
    const startedAt = performance.now();
    const [supervisor, source] = [this.#supervisor, this.#state];
    const spec = withEnvironment(this.spec, environment);
    await using disks =
      boot?.disks.clone() ?? (await Disks.fromSnapshot(spec.drives, source, supervisor.disks, signal));
    const diskMs = performance.now() - startedAt;
    return await supervisor.withProcess(supervisor.processSpecOf(spec, disks), signal, async (process) => {
      shield?.keepOut(process);
      await disks.showTo(process);
      if (learnt) await process.env.namespace?.learn(learnt, { signal });
      const state = parked ? 'parked' : 'running';
      const guest = await this.#restore(process, spec, state);
      if (spec.vsock) process.env.holdSocket(spec.vsock);
      // A file may have been replaced before Firecracker opened it.
      await disks.checkNotReplaced();
      const timings: Run['timings'] = boot
        ? { bootMs: performance.now() - boot.startedAt }
        : { startMs: performance.now() - startedAt, ...(disks.list.length > 0 && { diskMs }) };
      const flatPath = this.#flatFile?.path;
      return () =>
        supervisor.newRun({
          vmm: process,
          spec,
          disks,
          tracker: this.#trackerFor(process, spec, guest),
          memory: guest ? (guest.isShared ? 'shared' : 'lazy') : 'mapped',
          guest,
          state,
          source,
          parent: boot ? null : source.id,
          timings,
          diagnose: flatPath === undefined ? undefined : () => whyUnmappable(dirname(flatPath)),
        });
    });
  }

  /** A vmstate that somebody else made names their files. They are swapped for ours before the guest runs. */
  async #restore(
    process: FirecrackerProcess,
    spec: VmSpec,
    state: 'running' | 'parked',
  ): Promise<MemoryGuest | undefined> {
    const { api } = process;
    const foreign = spec.drives.filter(({ kind, recordedAs }) => kind === 'block' && recordedAs);
    const movesVsock = spec.vsock?.includes('/') ?? false;
    if (movesVsock && !api.canMoveVsock) {
      const message = `Each clone would listen on ${spec.vsock}. Use Firecracker 1.16, or give the VM a vsock path without a directory.`;
      throw new VmforkError('UNSUPPORTED_VERSION', message, { version: api.version });
    }
    if (movesVsock) spec.vsock = vsockName;
    const guest = await this.load(process, {
      state: foreign.length > 0 ? 'paused' : state,
      vsockPath: movesVsock ? vsockName : undefined,
    });
    for (const drive of foreign) {
      await api.replaceDrive(drive.id, fileNameOf(drive));
      drive.recordedAs = undefined;
    }
    if (foreign.length > 0 && state === 'running') await api.resume();
    return guest;
  }

  #trackerFor(process: FirecrackerProcess, spec: VmSpec, guest: MemoryGuest | undefined): Tracker {
    const { context } = this.#supervisor;
    const cannotFreeze = spec.discards && !process.api.reportsDiscards ? silentDiscards : guest?.cannotFreeze;
    const whyNotLive = this.choice.whyNotLive ?? (cannotFreeze && `It cannot be frozen: ${cannotFreeze}.`);
    if (guest && !whyNotLive) {
      const unguarded =
        guest.whyUnguarded && `The VM has a balloon, whose discards cannot be delayed. ${guest.whyUnguarded}`;
      const whyDrainsFirst = hasHotplug(this.#state) ? hotplugReason : unguarded;
      return new FreezingTracker(guest, context.scratchDir, spec.discards ? whyDrainsFirst : undefined);
    }
    return new DumpingTracker(process, spec, context, {
      whyNotLive: whyNotLive || mappedReason,
      base: this.#state.memory,
      hasDirtyLog: this.choice.whyNotLive !== undefined,
    });
  }
}

/** Memory that can be plugged in lies behind the rest. An import has no description until its first load. */
function hasHotplug({ machine, memory }: SavedState): boolean {
  return machine !== null && memory.size > fromJson(machine).memoryMiB * 2 ** 20;
}

/** On tmpfs, a hole in a mapped file needs a page of the file system as soon as the guest touches it. */
async function whyUnmappable(dir: string): Promise<Error | undefined> {
  const { type, bavail } = await statfs(dir);
  if (type !== tmpfsMagic || bavail > 0) return undefined;
  const message = `The tmpfs that holds ${dir} had no room for a page of this VM's mapped memory. Enlarge it, or use lazy memory.`;
  return new VmforkError('DISK_FULL', message, { path: dir });
}
