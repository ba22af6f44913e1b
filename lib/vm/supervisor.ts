import { attemptAll } from '../base/diagnostics.js';
import { toVmforkError } from '../base/errors.js';
import { Scope } from '../base/scope.js';
import { abortable, optional, Semaphore, throwIfAborted } from '../base/waiting.js';
import { type DiskMode, DiskProvider, type Disks } from '../disks/index.js';
import type { Limits } from '../firecracker/cgroups.js';
import type { Shielding } from '../firecracker/cpu-shield.js';
import { ProcessPool } from '../firecracker/pool.js';
import type { FirecrackerProcess } from '../firecracker/process.js';
import type { ProcessSpec, SpawnContext } from '../firecracker/process-env.js';
import { type Abilities, abilitiesOf } from '../firecracker/trial.js';
import type { Origin, Store } from '../store/index.js';
import type { Admission } from './admission.js';
import { Drains } from './capture/drains.js';
import { Run, type RunInit } from './run.js';
import type { VmSpec } from './spec.js';

export interface SupervisorSettings {
  pool: number;
  concurrency: number;
  shieldParents: Shielding;
  setAsideMiB: number;
  limits: boolean;
  disks: DiskMode | 'auto';
}

/** Beside its guest, Firecracker has a thread for devices, page tables, and the buffers of its disks. */
function limitsFor({ memoryMiB, vcpus }: VmSpec): Limits {
  return { cpus: vcpus + 1, memoryMiB: memoryMiB + Math.ceil(memoryMiB / 32) + 128, processes: vcpus + 64 };
}

/** Owns the Firecracker processes of one host: it starts them, bounds them, and ends them. */
export class Supervisor {
  readonly context: SpawnContext;
  readonly store: Store;
  readonly origin: Origin;
  readonly admission: Admission;
  readonly shieldParents: Shielding;
  readonly pool: ProcessPool;
  readonly drains: Drains;
  readonly disks: DiskProvider;
  /** Bounds the VMs that start at once. */
  readonly starts: Semaphore;
  /** Work that makes something durable. Closing lets it finish before it ends any run. */
  readonly saves = new Scope('host');
  /** All other work, which closing aborts. */
  readonly calls = new Scope('host');
  readonly #limitsAll: boolean;
  readonly #runs = new Set<Run>();
  #abilities: Promise<Abilities> | undefined;

  constructor(
    { context, store, origin, admission }: Pick<Supervisor, 'context' | 'store' | 'origin' | 'admission'>,
    settings: SupervisorSettings,
  ) {
    this.context = context;
    this.store = store;
    this.origin = origin;
    this.admission = admission;
    this.shieldParents = settings.shieldParents;
    this.#limitsAll = settings.limits;
    this.pool = new ProcessPool(context, settings.pool, () => admission.hasSpareRoom());
    this.drains = new Drains(settings.setAsideMiB);
    const { scratchDir, jailer, requestTimeoutMs } = context;
    this.disks = new DiskProvider(settings.disks, {
      scratchDir,
      hasJails: jailer !== undefined,
      requestTimeoutMs,
    });
    this.starts = new Semaphore(settings.concurrency);
  }

  /** Tries a live fork with a guest that only halts, once. */
  abilities(signal?: AbortSignal): Promise<Abilities> {
    this.#abilities ??= optional(
      this.calls
        .run(undefined, (closing) => abilitiesOf(this.pool, this.context, closing))
        .catch((error) => {
          this.#abilities = undefined;
          throw error;
        }),
    );
    return abortable(this.#abilities, signal);
  }

  processSpecOf(spec: VmSpec, disks: Disks): ProcessSpec {
    const { network, limits = this.#limitsAll ? limitsFor(spec) : undefined } = spec;
    return { network, limits, outside: disks.outside(this.context.jailer !== undefined) };
  }

  /**
   * Sets up a fresh process, which is killed if that fails or is aborted. `setUp` returns the function that
   * gives the process an owner. That runs in the same tick as the last check, so nothing can leak.
   */
  async withProcess<Result>(
    spec: ProcessSpec,
    signal: AbortSignal,
    setUp: (process: FirecrackerProcess) => Promise<() => Result>,
  ): Promise<Result> {
    throwIfAborted(signal);
    const process = await this.pool.take(spec, signal);
    const kill = (): void => void process.kill();
    signal.addEventListener('abort', kill);
    try {
      throwIfAborted(signal);
      const handOver = await setUp(process);
      throwIfAborted(signal);
      return handOver();
    } catch (error) {
      await process.kill();
      throwIfAborted(signal);
      throw toVmforkError(error);
    } finally {
      signal.removeEventListener('abort', kill);
    }
  }

  /** Makes a run that `close` will end. */
  newRun(init: RunInit): Run {
    const run = new Run(init);
    this.#runs.add(run);
    void run.ended.then(() => this.#runs.delete(run));
    return run;
  }

  /** Kills every process of ours, and leaves attached ones running. */
  async close(): Promise<void> {
    await this.saves.close();
    const calls = this.calls.close();
    // A keep may need its VM until the drain has ended.
    await this.store.finishCalls();
    const ours = [...this.#runs].filter((run) => !run.isAttached);
    for (const run of ours) run.guest?.abandonCaptures();
    await attemptAll('ending a VM', [this.pool.close(), ...ours.map((run) => run.end('killed'))]);
    // An attached VM in the middle of a capture must be resumed before it is left.
    await calls;
    await attemptAll(
      'ending a VM',
      [...this.#runs].map((run) => run.end(run.isAttached ? 'detached' : 'killed')),
    );
    const { networks, cgroups, runDir } = this.context;
    await attemptAll('closing the host', [
      this.disks.close(),
      networks.close(),
      cgroups.close(),
      runDir.close(),
    ]);
  }
}
