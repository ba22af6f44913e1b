import { EventEmitter, setMaxListeners } from 'node:events';
import { availableParallelism } from 'node:os';
import { join } from 'node:path';
import { checkInteger, checkOptions, checkText } from '../base/arguments.js';
import { closedError, hasCode, rethrow, toVmforkError, VmforkError } from '../base/errors.js';
import { newId } from '../base/ids.js';
import type { Lease } from '../base/lease.js';
import { native } from '../base/native.js';
import {
  abortable,
  isolated,
  optional,
  Semaphore,
  throwIfAborted,
  tracked,
  type WaitOptions,
} from '../base/waiting.js';
import { type FirecrackerBinary, findFirecracker } from '../firecracker/binary.js';
import { Cgroups } from '../firecracker/cgroups.js';
import { checkShielding, type Shielding } from '../firecracker/cpu-shield.js';
import { checkJailerOptions, Jailer, type JailerOptions } from '../firecracker/jail.js';
import { ProcessPool } from '../firecracker/pool.js';
import { type Abilities, abilitiesOf } from '../firecracker/proof.js';
import type { Grounds } from '../firecracker/quarters.js';
import { openRunDir } from '../firecracker/run-dir.js';
import { Networks } from '../network/index.js';
import {
  currentOrigin,
  type GcOptions,
  type GcReport,
  type Lineage,
  type Origin,
  type Snapshot,
  type SnapshotReference,
  type Snapshots,
  Store,
} from '../store/index.js';
import { type AttachOptions, attach } from '../vm/attach.js';
import { type BootOptions, boot } from '../vm/boot.js';
import { VmConsole } from '../vm/console.js';
import { type ChildResult, startAll, startEach } from '../vm/fan-out.js';
import type { Fork } from '../vm/fork.js';
import { checkFreeMemory, type LaunchOptions, specOf } from '../vm/launch.js';
import {
  checkFanOut,
  checkIdentity,
  checkLaunchOptions,
  maxChildren,
  type RestoreOptions,
} from '../vm/options.js';
import type { Run } from '../vm/run.js';
import type { HostEvents, Services, VmIdentity } from '../vm/services.js';
import { Vm } from '../vm/vm.js';
import { wake } from '../vm/wake.js';
import { Vms } from './registry.js';

export interface HostOptions extends WaitOptions {
  /** The store. Default: VMFORK_DIR, or else `vmfork` in the XDG data directory. */
  dir?: string;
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
  /** The budget for cached flat memory files. Default: 8 GiB. */
  cacheBytes?: number;
  /** No VM starts if the host would have less memory available than this. Default: 128. */
  minFreeMiB?: number;
}

export interface WarmOptions extends WaitOptions {
  /** Default: the size of the pool. */
  count?: number;
  /** A VM whose children they are for. That matters when it has a network, limits or a jail. */
  like?: Vm;
}

interface Settings {
  pool: number;
  concurrency: number;
  shieldParents: Shielding;
  minFreeMiB: number;
}

const optionNames = [
  'dir',
  'firecracker',
  'pool',
  'concurrency',
  'shieldParents',
  'jailer',
  'cacheBytes',
  'minFreeMiB',
  'signal',
] as const;

/** Runs VMs on this machine, over one store. A running VM keeps the process alive, and dies with it. */
export class Host extends EventEmitter<HostEvents> implements AsyncDisposable {
  /** The store's directory. */
  readonly dir: string;
  readonly firecracker: FirecrackerBinary;
  readonly vms: Vms;
  readonly snapshots: Snapshots;
  readonly lineage: Lineage;
  readonly #services: Services;
  readonly #runLease: Lease;
  readonly #poolSize: number;
  readonly #closing = new AbortController();
  readonly #calls = new Set<Promise<unknown>>();
  readonly #saving = new Set<Promise<unknown>>();
  #abilities: Promise<Abilities> | undefined;
  #closed: Promise<void> | undefined;

  private constructor(grounds: Grounds, store: Store, origin: Origin, runLease: Lease, settings: Settings) {
    super();
    this.dir = store.dir;
    this.firecracker = grounds.binary;
    this.vms = new Vms(store);
    this.snapshots = store.snapshots;
    this.lineage = store.lineage;
    this.#runLease = runLease;
    this.#poolSize = settings.pool;
    setMaxListeners(0, this.#closing.signal);
    this.#services = {
      grounds,
      store,
      origin,
      pool: new ProcessPool(grounds, settings.pool),
      starts: new Semaphore(settings.concurrency),
      shieldParents: settings.shieldParents,
      minFreeMiB: settings.minFreeMiB,
      closing: this.#closing.signal,
      runs: new Set(),
      track: (work) => this.#track(work),
      save: (work) => tracked(this.#saving, this.#call(work)),
      abilities: () => this.abilities(),
      adopt: (run, identity) => this.#adopt(run, identity),
      emit: (name, ...args) => this.#announce(name, args),
    };
  }

  /** Opens the store, and clears away what hosts that died have left behind. */
  static async open(options: HostOptions = {}): Promise<Host> {
    checkOptions('options', options, optionNames);
    const { dir, firecracker, cacheBytes, signal } = options;
    const settings = {
      pool: checkInteger('pool', options.pool ?? 16, 0, maxChildren),
      concurrency: checkInteger('concurrency', options.concurrency ?? defaultConcurrency(), 1, maxChildren),
      shieldParents: checkShielding(options.shieldParents ?? true),
      minFreeMiB: checkInteger('minFreeMiB', options.minFreeMiB ?? 128, 0, 2 ** 31),
    };
    const jailerOptions = checkJailerOptions(options.jailer ?? false);
    if (firecracker !== undefined) checkText('firecracker', firecracker);
    throwIfAborted(signal);
    native();

    const binary = await findFirecracker(firecracker).catch(rethrow);
    const origin = await currentOrigin(binary.description.replace('Firecracker v', ''));
    const store = await Store.open({ dir, origin, cacheBytes });
    try {
      const { scratchDir } = store;
      const jailer =
        jailerOptions && (await Jailer.open(jailerOptions, binary.path, join(scratchDir, 'jails')));
      throwIfAborted(signal);
      const lease = await openRunDir();
      const grounds = {
        binary,
        runDir: lease.dir,
        scratchDir,
        jailer,
        networks: new Networks(),
        cgroups: new Cgroups(),
      };
      return new Host(grounds, store, origin, lease, settings);
    } catch (error) {
      await store.close();
      return rethrow(error);
    }
  }

  boot(options: BootOptions): Promise<Vm> {
    return this.#call(async () => {
      const console = new VmConsole();
      const identity = checkIdentity(options ?? {});
      return this.#adopt(await boot(this.#services, options, console), identity, console);
    });
  }

  /** Starts VMs from a snapshot, by name, id or handle: all of them, or none. */
  async restore(from: SnapshotReference, options: RestoreOptions = {}): Promise<Fork> {
    const calledAt = performance.now();
    const identities = checkFanOut(options);
    return this.#call(async () => {
      checkFreeMemory(this.#services, identities.length);
      const snapshot = await this.#load(from, options);
      return startAll(this.#services, { snapshot, calledAt }, identities, options);
    });
  }

  /** Gives each VM as it starts or fails, as `vm.forkSettled` does. */
  async *restoreSettled(
    from: SnapshotReference,
    options: RestoreOptions = {},
  ): AsyncGenerator<ChildResult, void> {
    const identities = checkFanOut(options);
    const snapshot = await this.#call(() => this.#load(from, options));
    yield* startEach(this.#services, { snapshot }, identities, options);
  }

  /** Goes on with a suspended VM, by id or name. If this host suspended it, the result is the same object. */
  wake(idOrName: string, options: LaunchOptions = {}): Promise<Vm> {
    return this.#call(() => wake(this.#services, this.vms, idOrName, checkLaunchOptions(options)));
  }

  /** Takes on a Firecracker that somebody else started, so that it can be forked by copy. */
  attach(options: AttachOptions): Promise<Vm> {
    return this.#call(async () => {
      const identity = checkIdentity(options ?? {});
      return this.#adopt(await attach(this.#services, options), identity);
    });
  }

  /** Resolves when that many Firecracker processes stand ready. The pool also fills by itself. */
  warm(options: WarmOptions = {}): Promise<void> {
    return this.#call(async () => {
      const {
        count = this.#poolSize,
        like,
        signal,
      } = checkOptions('options', options, ['count', 'like', 'signal']);
      if (like !== undefined && !(like instanceof Vm)) throw new TypeError('like must be a Vm.');
      const spec = like
        ? specOf(like.run.parts.machine, like.run.parts.disks, this.#services)
        : { outside: {} };
      await abortable(this.#services.pool.warm(spec, checkInteger('count', count, 0, maxChildren)), signal);
    });
  }

  /** Removes what dead processes left in the store, and compacts it. */
  gc(options: GcOptions = {}): Promise<GcReport> {
    return this.#services.store.gc(options);
  }

  /** @internal Tries a live fork with a guest that only halts, once. */
  abilities(): Promise<Abilities> {
    const { pool, grounds, closing } = this.#services;
    this.#abilities ??= optional(
      this.#track(abilitiesOf(pool, grounds, closing)).catch((error) => {
        this.#abilities = undefined;
        throw error;
      }),
    );
    return this.#abilities;
  }

  /** Finishes pending `keep` calls and kills the VMs. Suspended and attached ones are left alone. */
  close(): Promise<void> {
    this.#closed ??= this.#close();
    return this.#closed;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  async #close(): Promise<void> {
    const { store, pool, runs, grounds } = this.#services;
    await Promise.allSettled(this.#saving);
    this.#closing.abort();
    // A keep may need its VM until the drain has ended.
    await store.finishCalls();
    const attached = this.vms.list().filter((vm) => vm.run.parts.memory === 'attached');
    await Promise.all([
      pool.close(),
      // An attached VM in the middle of a capture must be resumed before it is left.
      ...attached.map((vm) => vm.close()),
      ...[...runs].filter((run) => run.parts.memory !== 'attached').map((run) => run.end('killed')),
    ]);
    while (this.#calls.size > 0) await Promise.allSettled(this.#calls);
    await Promise.all(
      [...runs].map((run) => run.end(run.parts.memory === 'attached' ? 'detached' : 'killed')),
    );
    await Promise.allSettled([grounds.networks.close(), grounds.cgroups.close()]);
    await Promise.all([store.close(), this.#runLease.close()]);
  }

  async #load(from: SnapshotReference, { signal }: WaitOptions): Promise<Snapshot> {
    const { store } = this.#services;
    await using state = await store.load(from, { signal });
    const name = typeof from === 'string' ? from : from.name;
    return store.snapshotOf(state, name === state.id ? undefined : name);
  }

  #adopt(run: Run, identity: VmIdentity, console?: VmConsole): Vm {
    // Closing ends every run, adopted or not.
    if (this.#closing.signal.aborted) throw closedError('host');
    const vm = new Vm(this.#services, newId('vm'), run, identity, console);
    this.vms.add(vm);
    this.#announce('start', [vm]);
    return vm;
  }

  #announce<Name extends keyof HostEvents>(name: Name, args: HostEvents[Name]): void {
    if (name === 'exit') this.vms.remove(args[0] as Vm);
    isolated(() => (this as EventEmitter).emit(name, ...args));
  }

  async #call<Value>(work: () => Promise<Value>): Promise<Value> {
    if (this.#closed) throw closedError('host');
    return this.#track(work());
  }

  /** Closing kills processes under the calls that use them, and those must report the close, not the kill. */
  #track<Value>(work: Promise<Value>): Promise<Value> {
    return tracked(this.#calls, work).catch((cause) => {
      const error = toVmforkError(cause);
      const isCasualty = this.#closing.signal.aborted && error instanceof VmforkError;
      throw isCasualty && !hasCode(error, 'CLOSED') ? Object.assign(closedError('host'), { cause }) : error;
    });
  }
}

/** A start mostly waits for KVM, so several share a CPU, and each further wave waits again. */
function defaultConcurrency(): number {
  return Math.min(Math.max(16, 4 * availableParallelism()), maxChildren);
}
