import { freemem } from 'node:os';
import { join } from 'node:path';
import { closedError, toVmforkError, VmforkError } from '../base/errors.js';
import { abortable, throwIfAborted, type WaitOptions } from '../base/waiting.js';
import type { LoadConfig } from '../firecracker/api.js';
import type { CpuShield } from '../firecracker/cpu-shield.js';
import { loadLazily } from '../firecracker/lazy-load.js';
import type { FirecrackerProcess } from '../firecracker/process.js';
import type { ProcessSpec } from '../firecracker/quarters.js';
import type { FillOptions, MemoryGuest, MemoryMode } from '../memory/index.js';
import { checkCompatible, type SavedState, type SharedFile } from '../store/index.js';
import { Disks } from './disks.js';
import { fileNameOf, fromJson, type Machine, vsockName } from './machine.js';
import { Run } from './run.js';
import type { Services } from './services.js';
import { DumpingTracker, FreezingTracker, type Tracker } from './strategies.js';

export interface LaunchOptions extends FillOptions, WaitOptions {
  /** Default: `lazy` where it works. */
  memory?: MemoryMode | 'auto';
}

/** How one run starts. */
export interface Start {
  /** The run takes these over, and nothing is cloned. */
  disks?: Disks;
  shield?: CpuShield;
  /** Loads the VM but holds its vCPUs, for `Run.unpark`. */
  parked?: boolean;
}

/** What a VM costs the host before its guest touches anything. */
const overheadMiB = 2;
const mappedReason = "Its memory is 'mapped', and only 'lazy' memory can be frozen.";
const silentDiscards = "before Firecracker 1.11, a balloon takes pages out of userfaultfd's sight";

/** Starts any number of runs from one saved state. */
export class Launcher implements AsyncDisposable {
  readonly state: SavedState;
  readonly memory: MemoryMode;
  /** Why `auto` did not give `lazy`. */
  readonly fallback: string | undefined;
  readonly #services: Services;
  readonly #fill: FillOptions;
  readonly #whyNotLive: string | undefined;
  readonly #flatFile: SharedFile | undefined;

  private constructor(
    services: Services,
    state: SavedState,
    choice: MemoryChoice,
    fill: FillOptions,
    flatFile?: SharedFile,
  ) {
    this.#services = services;
    this.state = state;
    this.memory = choice.memory;
    this.fallback = choice.fallback;
    this.#whyNotLive = choice.whyNotLive;
    this.#fill = fill;
    this.#flatFile = flatFile;
  }

  static async open(services: Services, state: SavedState, options: LaunchOptions): Promise<Launcher> {
    checkCompatible(state.origin, services.origin);
    const { fillBytes, replay, signal } = options;
    const choice = await chooseMemory(services, options);
    const flatFile =
      choice.memory === 'mapped' ? await services.store.flatFile(state, { signal }) : undefined;
    return new Launcher(services, state.clone(), choice, { fillBytes, replay }, flatFile);
  }

  launch(signal: AbortSignal | undefined, start: Start = {}): Promise<Run> {
    const { track, starts } = this.#services;
    return track(starts.run(() => this.#launch(signal, start), signal));
  }

  async load(
    process: FirecrackerProcess,
    config: Pick<LoadConfig, 'state' | 'vsockPath'>,
  ): Promise<MemoryGuest | undefined> {
    const canFreeze = this.#whyNotLive === undefined;
    const vmstate = process.quarters.newFile('vmstate', false, this.state.vmstate).theirs;
    const load = { ...config, vmstate, trackDirtyPages: !canFreeze };
    if (!this.#flatFile)
      return loadLazily(process, this.state.memory, load, { ...this.#fill, track: canFreeze });
    process.quarters.share('memory', this.#flatFile.path, 'read');
    await process.api.load({ ...load, backend: { type: 'File', path: 'memory' } });
    return undefined;
  }

  async close(): Promise<void> {
    await Promise.all([this.#flatFile?.close(), this.state.close()]);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  async #launch(signal: AbortSignal | undefined, { disks: inherited, shield, parked }: Start): Promise<Run> {
    const start = performance.now();
    const services = this.#services;
    const machine = fromJson(this.state.machine);
    if (services.closing.aborted) throw closedError('host');
    checkFreeMemory(services, 1);
    const disks =
      inherited ?? (await Disks.fromSnapshot(machine.drives, this.state, services.store.scratchDir));
    const diskMs = performance.now() - start;
    try {
      return await withProcess(services, specOf(machine, disks, services), signal, async (process) => {
        shield?.keepOut(process);
        disks.shareWith(process.quarters);
        const guest = await this.#restore(process, machine, parked ? 'parked' : 'running');
        const timings = { startMs: performance.now() - start, ...(disks.list.length > 0 && { diskMs }) };
        const vsockPath = machine.vsock && join(process.quarters.dir, machine.vsock);
        const memory = this.memory;
        return () => {
          const tracker = this.#trackerFor(process, machine, guest);
          const state = this.state.clone();
          return new Run(
            { vmm: process, machine, disks, tracker, memory, guest, state, vsockPath, timings },
            services,
          );
        };
      });
    } catch (error) {
      if (!inherited) await disks.close();
      throw error;
    }
  }

  /** A vmstate that somebody else made names their files. They are swapped for ours before the guest runs. */
  async #restore(
    process: FirecrackerProcess,
    machine: Machine,
    state: 'running' | 'parked',
  ): Promise<MemoryGuest | undefined> {
    const { api } = process;
    const foreign = machine.drives.filter(({ kind, recordedAs }) => kind === 'block' && recordedAs);
    const movesVsock = machine.vsock?.includes('/') ?? false;
    if (movesVsock && !api.canMoveVsock) {
      const message = `Each clone would listen on ${machine.vsock}. Use Firecracker 1.16, or give the VM a vsock path without a directory.`;
      throw new VmforkError('UNSUPPORTED_VERSION', message, { version: api.version });
    }
    if (movesVsock) machine.vsock = vsockName;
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

  #trackerFor(process: FirecrackerProcess, machine: Machine, guest: MemoryGuest | undefined): Tracker {
    const cannotFreeze =
      machine.discards && !process.api.reportsDiscards ? silentDiscards : guest?.cannotFreeze;
    const whyNotLive = this.#whyNotLive ?? (cannotFreeze && `It cannot be frozen: ${cannotFreeze}.`);
    if (guest && !whyNotLive) return new FreezingTracker(guest, this.#services.store.scratchDir);
    return new DumpingTracker(process, machine, this.#services, {
      whyNotLive: whyNotLive || mappedReason,
      base: this.state.memory.clone(),
      hasDirtyLog: this.#whyNotLive !== undefined,
    });
  }
}

export interface MemoryChoice {
  memory: MemoryMode;
  fallback: string | undefined;
  whyNotLive: string | undefined;
}

export async function chooseMemory(
  services: Services,
  { memory: wanted = 'auto', signal }: LaunchOptions,
): Promise<MemoryChoice> {
  if (wanted === 'mapped') return { memory: wanted, fallback: undefined, whyNotLive: mappedReason };
  const { whyNotLazy, whyNotLive } = await abortable(services.abilities(), signal);
  if (!whyNotLazy) return { memory: 'lazy', fallback: undefined, whyNotLive };
  if (wanted === 'lazy') throw whyNotLazy;
  return { memory: 'mapped', fallback: whyNotLazy.message, whyNotLive: whyNotLazy.message };
}

export function specOf({ network, limits }: Machine, disks: Disks, { grounds }: Services): ProcessSpec {
  return { network, limits, outside: disks.outside(grounds.jailer !== undefined) };
}

/** Refuses before the kernel would have to choose a running VM to kill. */
export function checkFreeMemory({ minFreeMiB }: Services, count: number): void {
  const freeMiB = Math.floor(freemem() / 2 ** 20);
  if (freeMiB - count * overheadMiB >= minFreeMiB) return;
  const message = `The host has ${freeMiB} MiB of memory available, too little to start ${count} more and keep ${minFreeMiB} MiB free. Close some VMs, or lower minFreeMiB.`;
  throw new VmforkError('RESOURCE_LIMIT', message, { freeMiB });
}

/**
 * Sets up a fresh process, which is killed if that fails, is aborted, or the host closes. `setUp` returns the
 * function that takes the process over. That runs in the same tick as the last check, so nothing can leak.
 */
export async function withProcess<Result>(
  { pool, closing }: Services,
  spec: ProcessSpec,
  signal: AbortSignal | undefined,
  setUp: (process: FirecrackerProcess) => Promise<() => Result>,
): Promise<Result> {
  const check = (): void => {
    throwIfAborted(signal);
    if (closing.aborted) throw closedError('host');
  };
  check();
  const process = await pool.take(spec);
  const kill = (): void => void process.kill();
  for (const each of [signal, closing]) each?.addEventListener('abort', kill);
  try {
    check();
    const takeOver = await setUp(process);
    check();
    return takeOver();
  } catch (error) {
    await process.kill();
    check();
    throw toVmforkError(error);
  } finally {
    for (const each of [signal, closing]) each?.removeEventListener('abort', kill);
  }
}
