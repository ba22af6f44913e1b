import { EventEmitter } from 'node:events';
import { availableParallelism } from 'node:os';
import { join } from 'node:path';
import { defaultRequestTimeoutMs } from '../base/api-connection.js';
import { checkBoolean, checkInteger, checkOptions, checkText } from '../base/arguments.js';
import { closedError, rethrow } from '../base/errors.js';
import { native } from '../base/native.js';
import { isolated, throwIfAborted, type WaitOptions } from '../base/waiting.js';
import { checkDiskMode, type DiskMode } from '../disks/index.js';
import { type FirecrackerBinary, findFirecracker } from '../firecracker/binary.js';
import { Cgroups } from '../firecracker/cgroups.js';
import { checkShielding } from '../firecracker/cpu-shield.js';
import { checkJailerOptions, Jailer, type JailerOptions } from '../firecracker/jail.js';
import { OomKiller } from '../firecracker/oom-killer.js';
import { RunDirectory } from '../firecracker/run-dir.js';
import type { Abilities } from '../firecracker/trial.js';
import { maxBudgetMiB } from '../memory/budget.js';
import { Networks } from '../network/index.js';
import type { RemoteOptions } from '../remote/options.js';
import {
  currentOrigin,
  type GcOptions,
  type GcReport,
  type Lineage,
  type Origin,
  type Remote,
  type SavedState,
  type Snapshot,
  type SnapshotReference,
  type Snapshots,
  Store,
} from '../store/index.js';
import { Admission } from '../vm/admission.js';
import type { AttachOptions } from '../vm/attach.js';
import { type BootOptions, boot } from '../vm/boot.js';
import { VmConsole } from '../vm/console.js';
import {
  checkFanOut,
  checkIdentity,
  checkLaunchOptions,
  maxChildren,
  type RestoreOptions,
} from '../vm/options.js';
import { startEach } from '../vm/restore/fan-out.js';
import type { LaunchOptions } from '../vm/restore/memory-choice.js';
import { Supervisor } from '../vm/supervisor.js';
import { type ChildResult, type Fork, type HostEvents, Vm, type VmHome } from '../vm/vm.js';
import { HostMemory } from './available-memory.js';
import { Vms } from './registry.js';
import type { HostStats } from './stats.js';

export interface HostOptions extends WaitOptions {
  /** The store. Default: VMFORK_DIR, or else `vmfork` in the XDG data directory. */
  dir?: string;
  /** A bucket for snapshots, such as `s3://bucket/prefix`. Default: VMFORK_REMOTE, or else none. */
  remote?: string | RemoteOptions | false;
  /** Default: VMFORK_FIRECRACKER, or else `firecracker` on PATH or in the user's cache. */
  firecracker?: string;
  /** Idle Firecracker processes to keep ready once a VM runs. Default: 16. */
  pool?: number;
  /** How many VMs may be starting at once. Default: 4 for each CPU, and at least 16. */
  concurrency?: number;
  /**
   * Starts children away from the CPUs on which their parent is busy. Those still take their share of many
   * children, unless this is `strict`. Default: true.
   */
  shieldParents?: boolean | 'strict';
  /** Runs every VM under Firecracker's jailer. It needs root. */
  jailer?: boolean | JailerOptions;
  /** Gives each VM without `limits` of its own the memory, processors and threads that its size needs. */
  limits?: boolean;
  /** How writable drives are forked. Default: `auto`, which serves them where FUSE is to be had. */
  disks?: DiskMode | 'auto';
  /** The budget for cached flat memory files. Default: 8 GiB. */
  cacheBytes?: number;
  /**
   * No VM starts if the machine, or the cgroup of this process, would have less memory available than this.
   * Default: 128, or an eighth of all that it may use if that is less.
   */
  minFreeMiB?: number;
  /**
   * The most memory that live captures may set aside until they are drained. Default: 512, or an eighth of
   * all that this process may use if that is less.
   */
  setAsideMiB?: number;
  /** How long Firecracker may take to answer a request. Default: 30000. */
  requestTimeoutMs?: number;
}

export interface WarmOptions extends WaitOptions {
  /** Default: the size of the pool. */
  count?: number;
  /** A VM whose children they are for. That matters when it has a network, limits or a jail. */
  like?: Vm;
}

const optionNames = [
  'dir',
  'remote',
  'firecracker',
  'pool',
  'concurrency',
  'shieldParents',
  'jailer',
  'limits',
  'disks',
  'cacheBytes',
  'minFreeMiB',
  'setAsideMiB',
  'requestTimeoutMs',
  'signal',
] as const;

/** Runs VMs on this machine, over one store. A running VM keeps the process alive, and dies with it. */
export class Host extends EventEmitter<HostEvents> implements AsyncDisposable {
  /** The store's directory. */
  readonly dir: string;
  readonly firecracker: FirecrackerBinary;
  /** What a snapshot must have been taken on to be restored here. */
  readonly origin: Readonly<Origin>;
  readonly vms: Vms;
  readonly snapshots: Snapshots;
  readonly lineage: Lineage;
  readonly remote: Remote | undefined;
  readonly #supervisor: Supervisor;
  readonly #home: VmHome;
  readonly #poolSize: number;
  #closed: Promise<void> | undefined;

  private constructor(supervisor: Supervisor, poolSize: number) {
    super();
    const { store, context } = supervisor;
    this.dir = store.dir;
    this.firecracker = context.binary;
    this.origin = { ...supervisor.origin };
    this.vms = new Vms(store);
    this.snapshots = store.snapshots;
    this.lineage = store.lineage;
    this.remote = store.remote;
    if (this.remote) {
      this.remote.runBriefly = async (...args) =>
        (await import('../vm/restore/brief-run.js')).runBriefly(supervisor, ...args);
    }
    this.#supervisor = supervisor;
    this.#home = { supervisor, emit: (name, ...args) => this.#announce(name, args) };
    this.#poolSize = poolSize;
  }

  /** Opens the store, and clears away what hosts that died have left behind. */
  static async open(options: HostOptions = {}): Promise<Host> {
    checkOptions('options', options, optionNames);
    const { dir, firecracker, cacheBytes, requestTimeoutMs = defaultRequestTimeoutMs, signal } = options;
    const jailerOptions = checkJailerOptions(options.jailer ?? false);
    if (firecracker !== undefined) checkText('firecracker', firecracker);
    checkInteger('requestTimeoutMs', requestTimeoutMs, 1, 2 ** 31 - 1);
    throwIfAborted(signal);
    native();

    const memory = await HostMemory.open();
    const eighthMiB = Math.ceil(memory.totalBytes() / 2 ** 23);
    const minFreeMiB = checkInteger('minFreeMiB', options.minFreeMiB ?? Math.min(128, eighthMiB), 0, 2 ** 31);
    const settings = {
      pool: checkInteger('pool', options.pool ?? 16, 0, maxChildren),
      concurrency: checkInteger('concurrency', options.concurrency ?? defaultConcurrency(), 1, maxChildren),
      shieldParents: checkShielding(options.shieldParents ?? true),
      limits: checkBoolean('limits', options.limits ?? false),
      disks: checkDiskMode(options.disks ?? 'auto'),
      setAsideMiB: checkInteger(
        'setAsideMiB',
        options.setAsideMiB ?? Math.min(512, eighthMiB),
        1,
        maxBudgetMiB,
      ),
    };
    const binary = await findFirecracker(firecracker).catch(rethrow);
    const origin = await currentOrigin(binary.description.replace('Firecracker v', ''));
    const store = await Store.open({ dir, origin, cacheBytes, remote: options.remote });
    let runDir: RunDirectory | undefined;
    try {
      const { scratchDir } = store;
      const jailer =
        jailerOptions && (await Jailer.open(jailerOptions, binary.path, join(scratchDir, 'jails')));
      const oomKiller = await OomKiller.open();
      throwIfAborted(signal);
      runDir = await RunDirectory.open();
      const [networks, cgroups] = [new Networks(), new Cgroups()];
      const context = { binary, runDir, scratchDir, jailer, networks, cgroups, oomKiller, requestTimeoutMs };
      const admission = new Admission(() => memory.availableBytes(), minFreeMiB);
      return new Host(new Supervisor({ context, store, origin, admission }, settings), settings.pool);
    } catch (error) {
      await Promise.all([store.close(), runDir?.close()]);
      return rethrow(error);
    }
  }

  /** The memory that is left for VMs, within the limits of this process's cgroup. */
  get availableBytes(): number {
    return this.#supervisor.admission.availableBytes();
  }

  async boot(options: BootOptions): Promise<Vm> {
    const identity = checkIdentity(options ?? {});
    const console = new VmConsole();
    return this.#call(options, async (signal) =>
      Vm.adopt(this.#home, await boot(this.#supervisor, options, console, signal), identity, console),
    );
  }

  /** Starts VMs from a snapshot, by name, id or handle: all of them, or none. */
  async restore(from: SnapshotReference, options: RestoreOptions = {}): Promise<Fork> {
    const calledAt = performance.now();
    const identities = checkFanOut(options);
    return this.#call(options, async (signal) => {
      await using state = await this.#supervisor.store.load(from, { signal });
      using reservation = this.#supervisor.admission.reserve(identities.length, state.memory.size);
      const plan = { from: { snapshot: this.#snapshotOf(state, from) }, identities, options };
      return await Vm.startAll(this.#home, plan, { reservation, calledAt });
    });
  }

  /** Gives each VM as it starts or fails, as `vm.forkSettled` does. */
  async *restoreSettled(
    from: SnapshotReference,
    options: RestoreOptions = {},
  ): AsyncGenerator<ChildResult, void> {
    const identities = checkFanOut(options);
    await using state = await this.#call(options, (signal) => this.#supervisor.store.load(from, { signal }));
    await using snapshot = this.#snapshotOf(state, from);
    const adopt = Vm.adopt.bind(Vm, this.#home);
    yield* startEach(this.#supervisor, { from: { snapshot }, identities, options, adopt });
  }

  /** Goes on with a suspended VM, by id or name. If this host suspended it, the result is the same object. */
  async wake(idOrName: string, options: LaunchOptions = {}): Promise<Vm> {
    return this.#call(checkLaunchOptions(options), async (signal) => {
      const { wake } = await import('./wake.js');
      const claim = await this.#supervisor.store.claimSuspended(idOrName, { signal });
      const run = await wake(this.#supervisor, claim, { ...options, signal }).finally(() => claim.close());
      const { name } = claim.info as { name: string | null };
      const known = this.vms.get(claim.vm);
      const vm =
        known && (await known.wakeInto(run))
          ? known
          : new Vm(this.#home, claim.vm, run, { name: name ?? undefined });
      this.#announce('wake', [vm]);
      return vm;
    });
  }

  /** Takes on a Firecracker that somebody else started, so that it can be forked by copy. */
  async attach(options: AttachOptions): Promise<Vm> {
    const identity = checkIdentity(options ?? {});
    return this.#call(options, async (signal) => {
      const { attach } = await import('../vm/attach.js');
      return Vm.adopt(this.#home, await attach(this.#supervisor, options, signal), identity);
    });
  }

  /** Resolves when that many Firecracker processes stand ready. The pool also fills by itself. */
  async warm(options: WarmOptions = {}): Promise<void> {
    const { count = this.#poolSize, like } = checkOptions('options', options, ['count', 'like', 'signal']);
    if (like !== undefined && !(like instanceof Vm)) throw new TypeError('like must be a Vm.');
    checkInteger('count', count, 0, maxChildren);
    const { pool, admission } = this.#supervisor;
    const spec = like ? this.#supervisor.processSpecOf(like.run.spec, like.run.disks) : { outside: {} };
    await this.#call(options, async (signal) => {
      using _reservation = admission.reserve(Math.max(0, count - pool.stats().idle), 0);
      await pool.warm(spec, count, signal);
    });
  }

  /** What the VMs, the pool, the drains and the store cost just now. */
  async stats(options: WaitOptions = {}): Promise<HostStats> {
    const { pool, drains, store, admission } = this.#supervisor;
    return this.#call(checkOptions('options', options, ['signal']), async (signal) => {
      const { sharedBytesOf, usageOf } = await import('./stats.js');
      return {
        store: await store.size({ signal }),
        vms: await usageOf(this.vms.list(), signal),
        sharedBytes: sharedBytesOf(this.vms.list()),
        pool: pool.stats(),
        drains: drains.stats(),
        availableBytes: admission.availableBytes(),
      };
    });
  }

  /** Removes what dead processes left in the store, and compacts it. */
  gc(options: GcOptions = {}): Promise<GcReport> {
    return this.#supervisor.store.gc(options);
  }

  /** @internal Tries a live fork with a guest that only halts, once. */
  abilities(): Promise<Abilities> {
    return this.#supervisor.abilities();
  }

  /** Finishes pending `keep` calls and kills the VMs. Suspended and attached ones are left alone. */
  close(): Promise<void> {
    this.#closed ??= this.#supervisor
      .close()
      .finally(() => this.#supervisor.store.close())
      .then(() => native().trimHeap());
    return this.#closed;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  #snapshotOf(state: SavedState, from: SnapshotReference): Snapshot {
    const name = typeof from === 'string' ? from : from.name;
    return this.#supervisor.store.snapshotOf(state, name === state.id ? undefined : name);
  }

  #announce<Name extends keyof HostEvents>(name: Name, args: HostEvents[Name]): void {
    if (name === 'start' || name === 'wake') this.vms.add(args[0] as Vm);
    if (name === 'exit') this.vms.remove(args[0] as Vm);
    isolated(() => (this as EventEmitter).emit(name, ...args));
  }

  async #call<Value>(
    options: WaitOptions | undefined,
    work: (signal: AbortSignal) => Promise<Value>,
  ): Promise<Value> {
    if (this.#closed) throw closedError('host');
    const { signal } = checkOptions('options', { signal: options?.signal }, ['signal']);
    return this.#supervisor.calls.run(signal, work);
  }
}

/** A start mostly waits for KVM, so several share a CPU, and each further wave waits again. */
function defaultConcurrency(): number {
  return Math.min(Math.max(16, 4 * availableParallelism()), maxChildren);
}
