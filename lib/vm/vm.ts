import { checkBoolean, checkOptions, wrongType } from '../base/arguments.js';
import { reporting } from '../base/diagnostics.js';
import { hasCode, unless, VmforkError } from '../base/errors.js';
import { newId } from '../base/ids.js';
import { linkSignals } from '../base/scope.js';
import { abortable, deferred, ended, Semaphore, type WaitOptions } from '../base/waiting.js';
import type { GuestStats, MemoryMode } from '../memory/index.js';
import { noFaults } from '../memory/stats.js';
import type { NetworkOptions } from '../network/index.js';
import {
  checkCompatible,
  type KeepOptions,
  type Metadata,
  type Snapshot,
  type SnapshotReference,
  toKeepRequest,
} from '../store/index.js';
import type { Reservation } from './admission.js';
import { type Capture, type CaptureOptions, type CapturePlan, capture } from './capture/capture.js';
import { VmConsole } from './console.js';
import { checkEnvironment, networkFor } from './environment.js';
import { type ForkFacts, Siblings } from './fork.js';
import {
  type ChildOptions,
  checkFanOut,
  checkLaunchOptions,
  checkStrategy,
  type ForkOptions,
  type VmIdentity,
} from './options.js';
import { explainPanic } from './panic.js';
import { type FanOut, startAll, startEach } from './restore/fan-out.js';
import { openRestorer } from './restore/imported.js';
import { chooseMemory, type LaunchOptions } from './restore/memory-choice.js';
import type { Run, VmExit } from './run.js';
import type { Supervisor } from './supervisor.js';

export type VmState = 'running' | 'paused' | 'suspended' | 'exited';

/** How a VM's memory is backed: one of the modes, or as Firecracker or its owner set it up. */
export type RunMemory = MemoryMode | 'booted' | 'attached';

/** The counters are those of the latest run, and stay 0 unless its memory is shared or lazy. */
export interface VmStats extends GuestStats {
  memory: RunMemory;
  /** Why a fork would have to copy inside the pause, if so. */
  whyNotLive: string | undefined;
}

export interface VmDrive {
  id: string;
  /** The file on the host, which changes with each run. */
  path: string;
  readOnly: boolean;
}

export interface SnapshotOptions extends KeepOptions, CaptureOptions {
  /** @internal */
  files?: CapturePlan['files'];
}

export interface KillOptions extends WaitOptions {
  /** Stops the guest at once, and ends any call on it that hangs. Its children and snapshots live on. */
  force?: boolean;
}

export type ChildResult<Child = Vm> =
  { index: number; status: 'fulfilled'; value: Child } | { index: number; status: 'rejected'; reason: Error };

/** The children of one fork or restore. Closing it kills those that were not taken. */
export class Fork<Child extends { close(): Promise<void> } = Vm> extends Siblings<Child> {}

/** The events of a `Host`, and their arguments. */
export interface HostEvents {
  /** A VM was booted, forked, restored or attached. */
  start: [vm: Vm];
  pause: [vm: Vm];
  resume: [vm: Vm];
  /** A VM's state was captured. The snapshot belongs to whoever asked for it. */
  checkpoint: [vm: Vm, snapshot: Snapshot];
  /** All children of a fork or restore have started. */
  fork: [fork: Fork];
  rollback: [vm: Vm];
  suspend: [vm: Vm];
  wake: [vm: Vm];
  exit: [vm: Vm, exit: VmExit];
}

/** @internal Where a VM runs, and who hears of what it does. */
export interface VmHome {
  readonly supervisor: Supervisor;
  emit<Name extends keyof HostEvents>(name: Name, ...args: HostEvents[Name]): void;
}

/** @internal For a layer that keeps connections into the guest. */
export interface VmObserver {
  /** Before a capture of a running guest that will be stored. It must not reject. */
  storing?(run: Run, signal: AbortSignal): Promise<void>;
  /** Right before a capture or a pause, which drop the guest's vsock connections. It must not reject. */
  interrupting?(signal: AbortSignal): Promise<void>;
  /** After each `interrupting`. */
  interrupted?(): void;
  resumed?(): void;
  /** With this, a fork's children inherit the VM's metadata and this deadline, in ms since 1970. */
  heritage?(): { deadline: number | undefined };
  /** The process that it talked to is being left: for a rollback, a suspension or the end. */
  leaving?(reason: 'rolled-back' | 'suspended' | 'exited'): void;
}

/** @internal */
export interface Birth extends VmIdentity {
  id?: string;
  heritage?: { parent: string; deadline: number | undefined };
}

/** A virtual machine. Its id and console stay the same through rollbacks and suspensions. */
export class Vm implements AsyncDisposable {
  readonly id: string;
  readonly name: string | undefined;
  readonly console: VmConsole;
  /** Resolves when the VM has ended for good. It never rejects. */
  readonly exited: Promise<VmExit>;
  /** @internal */
  observer: VmObserver = {};
  /** @internal */
  readonly inheritedDeadline: number | undefined;
  readonly #home: VmHome;
  readonly #supervisor: Supervisor;
  readonly #ending = deferred<VmExit>();
  /** Calls that change the VM take turns. */
  readonly #turns = new Semaphore(1);
  /** Aborted when the VM has ended for good. */
  readonly #life = new AbortController();
  #run: Run;
  #hasExpired = false;
  #phase: 'alive' | 'suspended' | 'exited' = 'alive';

  /** @internal */
  constructor(home: VmHome, id: string, run: Run, identity: Birth, console = new VmConsole()) {
    this.id = id;
    this.name = identity.name;
    this.inheritedDeadline = identity.heritage?.deadline;
    this.console = console;
    this.exited = this.#ending.promise;
    this.#home = home;
    this.#supervisor = home.supervisor;
    this.#run = run;
    this.#begin(run, identity);
    // A pause or a capture must not come before the guest's start.
    if (run.state === 'parked') void this.#turns.run(() => run.unparked);
  }

  /** @internal Makes a new VM of a run that has just started. */
  static adopt(home: VmHome, run: Run, identity: Birth, console?: VmConsole): Vm {
    // Closing ends every run, adopted or not.
    home.supervisor.calls.throwIfClosed();
    const vm = new Vm(home, identity.id ?? newId('vm'), run, identity, console);
    home.emit('start', vm);
    return vm;
  }

  /** @internal The fork closes the snapshot, and so does a failure. */
  static async startAll(
    home: VmHome,
    plan: Omit<FanOut<Vm>, 'adopt'>,
    call: { reservation: Reservation; calledAt: number },
  ): Promise<Fork> {
    const { supervisor } = home;
    const adopt = Vm.adopt.bind(Vm, home);
    try {
      const { facts, children } = await supervisor.calls.finish(() =>
        startAll(supervisor, { ...plan, adopt }, call),
      );
      const fork = new Fork(facts, children);
      home.emit('fork', fork);
      return fork;
    } catch (error) {
      await plan.from.snapshot.close();
      throw error;
    }
  }

  get state(): VmState {
    if (this.#phase !== 'alive') return this.#phase;
    return this.#run.state === 'paused' ? 'paused' : 'running';
  }

  /** Firecracker's process id. A suspended VM has none. */
  get pid(): number | undefined {
    return this.#phase === 'suspended' ? undefined : this.#run.vmm.pid;
  }

  get memoryMiB(): number {
    return this.#run.spec.memoryMiB;
  }

  get vcpus(): number {
    return this.#run.spec.vcpus;
  }

  get drives(): VmDrive[] {
    return this.#run.disks.list.map(({ drive: { id, readOnly }, path }) => ({ id, path, readOnly }));
  }

  /** The Unix socket of the vsock device, if there is one. It changes with each run. */
  get vsockPath(): string | undefined {
    return this.#phase === 'alive' ? this.#run.vsockPath : undefined;
  }

  /** @internal Changes to it go into later snapshots. */
  get labels(): Metadata {
    return this.#run.spec.labels;
  }

  /** @internal */
  get run(): Run {
    return this.#run;
  }

  stats(): VmStats {
    const { tracker, guest } = this.#run;
    return {
      memory: memoryOf(this.#run),
      whyNotLive: tracker.whyNotLive ?? tracker.whyDrainsFirst,
      ...(guest?.stats() ?? noFaults()),
    };
  }

  async pause(options: WaitOptions = {}): Promise<void> {
    const pausing = this.#withRun(checkOptions('options', options, ['signal']), async (run, signal) => {
      if (run.state === 'paused') return;
      await this.#interrupting(signal, async (beforePause) => {
        await beforePause?.();
        await run.pause();
      });
      this.#home.emit('pause', this);
    });
    await abortable(pausing, options.signal);
  }

  async resume(options: WaitOptions = {}): Promise<void> {
    const resuming = this.#withRun(checkOptions('options', options, ['signal']), async (run) => {
      if (run.state !== 'paused') return;
      await run.resume();
      this.observer.resumed?.();
      this.#home.emit('resume', this);
    });
    await abortable(resuming, options.signal);
  }

  /** Replaces the rules of its network, and ends the connections that they forbid. Later children inherit them. */
  async setNetwork(network: boolean | NetworkOptions, options: WaitOptions = {}): Promise<void> {
    if (network === undefined) throw wrongType('network', 'true, false or an object', network);
    const wanted = checkEnvironment({ network }).network;
    await this.#inTurn(checkOptions('options', options, ['signal']).signal, async (signal) => {
      const run = await this.#currentRun();
      const rules = networkFor(run.spec, wanted);
      if (!rules) return;
      await run.namespace?.update(rules, { signal });
      run.spec.network = rules;
      this.#supervisor.pool.expect(this.#supervisor.processSpecOf(run.spec, run.disks));
    });
  }

  /** Captures this instant. The snapshot can be restored at once, and lasts until it is closed or kept. */
  async checkpoint(options: CaptureOptions = {}): Promise<Snapshot> {
    checkStrategy(checkOptions('options', options, ['strategy', 'signal']));
    return (await this.#captureInTurn(options)).snapshot;
  }

  /** A checkpoint that is kept. It is durable when this resolves. */
  async snapshot(options: SnapshotOptions = {}): Promise<Snapshot> {
    checkOptions('options', options, ['name', 'metadata', 'replace', 'strategy', 'files', 'signal']);
    const { strategy, files, ...keep } = options;
    toKeepRequest(keep);
    checkStrategy(options);
    return this.#supervisor.saves.finish(async () => {
      const { snapshot } = await this.#captureInTurn(
        { strategy, files, signal: options.signal },
        (run, signal) => this.#beforeStoring(run, signal),
      );
      return snapshot.keep(keep).catch(async (error) => {
        await snapshot.close();
        throw error;
      });
    });
  }

  /** Starts children from this instant: all of them, or none. They run even if this VM is paused. */
  async fork(options: ForkOptions = {}): Promise<Fork> {
    const calledAt = performance.now();
    const identities = this.#withHeritage(checkFanOut(options, 'strategy'));
    using reservation = this.#supervisor.admission.reserve(identities.length, this.memoryMiB * 2 ** 20);
    const from = await this.#captureInTurn(options, (run, signal) =>
      this.#checkChildren(run, identities, { ...options, signal }),
    );
    const plan = { from, parent: { id: this.id, run: this.#run }, identities, options };
    return await Vm.startAll(this.#home, plan, { reservation, calledAt });
  }

  /** Gives each child as it starts or fails. Leaving the loop early kills those that were not given yet. */
  async *forkSettled(options: ForkOptions = {}): AsyncGenerator<ChildResult, void> {
    const identities = this.#withHeritage(checkFanOut(options, 'strategy'));
    this.#supervisor.admission.recheck();
    const from = await this.#captureInTurn(options, (run, signal) =>
      this.#checkChildren(run, identities, { ...options, signal }),
    );
    await using _snapshot = from.snapshot;
    const adopt = Vm.adopt.bind(Vm, this.#home);
    yield* startEach(this.#supervisor, {
      from,
      parent: { id: this.id, run: this.#run },
      identities,
      options,
      adopt,
    });
  }

  /** Goes on from a snapshot, in a new process, with its own network rules and limits. If that cannot start, the VM is left as it was. */
  async rollback(to: SnapshotReference, options: LaunchOptions = {}): Promise<void> {
    const supervisor = this.#supervisor;
    await this.#inTurn(checkLaunchOptions(options).signal, async (stop) => {
      // It asks nothing of the old process, so it also replaces one that hangs.
      const old = await this.#currentRun();
      this.#refuseIfAttached('rolled back');
      using linked = linkSignals(stop, this.#life.signal);
      const { signal } = linked;
      let run: Run | undefined;
      try {
        await using state = await supervisor.store.load(to, { signal });
        // A drain that failed after the change would end the VM.
        await state.memory.waitUntilDrained({ signal });
        await using restorer = await openRestorer(supervisor, state, { ...options, signal });
        const environment = { network: restorer.spec.network && old.spec.network, limits: old.spec.limits };
        const next = await restorer.start(signal, {
          parked: true,
          environment,
          learnt: old.namespace?.learnt(),
        });
        run = next;
        await old.haltDuring(() => abortable(next.resume(), signal));
        if (this.#phase !== 'alive' || old.intent) throw await this.#stateError();
        this.observer.leaving?.('rolled-back');
        this.#begin(next);
      } catch (error) {
        await run?.end('killed');
        throw this.#life.signal.aborted ? await this.#stateError() : error;
      }
      await old.retire('rolled-back');
      this.#home.emit('rollback', this);
    });
  }

  /** Saves the VM durably and ends its process. `host.wake(vm.id)` goes on from there, in any process. */
  async suspend(options: WaitOptions = {}): Promise<void> {
    const { signal } = checkOptions('options', options, ['signal']);
    await this.#supervisor.saves.finish(async () => {
      const captured = deferred();
      const suspending = this.#inTurn(signal, async (stop) => {
        if (this.#phase === 'suspended') return;
        const run = await this.#liveRun();
        this.#refuseIfAttached('suspended');
        const wasPaused = run.state === 'paused';
        await this.#beforeStoring(run, stop);
        await using snapshot = (await this.#capture(run, { signal: stop, staysPaused: true })).snapshot;
        captured.resolve();
        await this.#suspend(run, snapshot, { signal, wasPaused });
      });
      // From the capture on, only the store can tell whether an abort came in time.
      await abortable(Promise.race([captured.promise, suspending]), signal);
      await suspending;
    });
  }

  /** Ends the VM, after the drains that its children and snapshots need. A suspended one is discarded. */
  async kill(options: KillOptions = {}): Promise<void> {
    const { force = false, signal } = checkOptions('options', options, ['force', 'signal']);
    if (checkBoolean('force', force) && this.#phase === 'alive') await this.#run.end('killed');
    await this.#turns.run(
      () => (this.#phase === 'suspended' ? this.#discard(signal) : this.#end('killed', signal)),
      signal,
    );
  }

  /** Kills the VM, but never its descendants. A suspended or attached VM is left alone. */
  async close(): Promise<void> {
    await this.#turns.run(() => this.#end(this.#run.isAttached ? 'detached' : 'killed'));
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** Kills the VM with the cause `lifetime`. Like `close`, it spares one that is suspended. */
  async expire(): Promise<void> {
    await this.#turns.run(() => {
      this.#hasExpired = this.#phase === 'alive' && !this.#run.intent;
      return this.#end('killed');
    });
  }

  /** @internal Runs a snapshot for as long as `work`, unlisted and with its network closed. */
  peek<Value>(
    snapshot: SnapshotReference,
    { signal }: WaitOptions,
    work: (run: Run, signal: AbortSignal) => Promise<Value>,
  ): Promise<Value> {
    const supervisor = this.#supervisor;
    return supervisor.calls.run(signal, async (signal) => {
      await using state = await supervisor.store.load(snapshot, { signal });
      await using restorer = await openRestorer(supervisor, state, { signal });
      const run = await restorer.start(signal, { environment: { network: false } });
      return await work(run, signal).finally(() => run.end('killed'));
    });
  }

  /** @internal For a child, whose fork has taken further steps since it was recorded. */
  recordTimings({ parent, snapshot, timings }: Pick<ForkFacts, 'parent' | 'snapshot' | 'timings'>): void {
    if (parent) this.#supervisor.store.amend(snapshot.id, { timings: { ...timings } });
  }

  /** @internal Its suspension can be claimed before `suspend` has returned, so this takes a turn too. */
  wakeInto(run: Run): Promise<boolean> {
    return this.#turns.run(async () => {
      if (this.#phase !== 'suspended') return false;
      this.#begin(run);
      return true;
    });
  }

  /** Makes a run the current one. */
  #begin(run: Run, { metadata, heritage }: Birth = {}): void {
    const { store, pool } = this.#supervisor;
    this.#run = run;
    this.#phase = 'alive';
    this.console.connect(run.vmm);
    const spec = this.#supervisor.processSpecOf(run.spec, run.disks);
    // Siblings that are still loading need the CPUs more than the pool does.
    void run.unparked.then(() => pool.expect(spec));
    const { id, name } = this;
    store.record({
      id: run.id,
      kind: 'run',
      parent: run.parent,
      vm: id,
      name,
      metadata,
      metadataFrom: metadata ? undefined : heritage?.parent,
      timings: run.timings,
      details: { memory: memoryOf(run) },
    });
    void run.ended.then((plain) => {
      const isLast = this.#run === run && run.intent !== 'suspended';
      const exit = isLast ? this.#withCause(plain) : plain;
      const reason = isLast ? exit.reason : (run.intent ?? exit.reason);
      store.amend(run.id, { ended: { ...exit, reason, error: exit.error?.message } });
      if (isLast) this.#finish(exit);
    });
  }

  #withCause(exit: VmExit): VmExit {
    return this.#hasExpired && exit.reason === 'killed'
      ? { ...exit, cause: 'lifetime' }
      : explainPanic(exit, this.console);
  }

  #withHeritage(children: ChildOptions[]): (ChildOptions & Birth)[] {
    const heritage = this.observer.heritage?.();
    return children.map((child) => ({ ...child, heritage: heritage && { ...heritage, parent: this.id } }));
  }

  async #suspend(
    run: Run,
    snapshot: Snapshot,
    { signal, wasPaused }: WaitOptions & { wasPaused: boolean },
  ): Promise<void> {
    const { store } = this.#supervisor;
    try {
      await store.suspend(this.id, snapshot.state, { name: this.name ?? null }, { signal });
    } catch (error) {
      if (!wasPaused && !run.isOver) {
        await run.resume().catch(reporting('resuming a VM after a failed suspension'));
        this.observer.resumed?.();
      }
      throw error;
    }
    if (run.isOver || run.intent) {
      // A VM that has ended for good must not wake.
      await store
        .discardSuspended(this.id)
        .catch(unless('NOT_FOUND'))
        .catch(reporting('discarding the suspension of a VM that has ended'));
      throw await this.#stateError();
    }
    this.observer.leaving?.('suspended');
    await run.end('suspended');
    this.#phase = 'suspended';
    this.console.connect(undefined);
    this.#home.emit('suspend', this);
  }

  async #discard(signal: AbortSignal | undefined): Promise<void> {
    try {
      await this.#supervisor.store.discardSuspended(this.id, { signal });
    } catch (error) {
      // Another host has woken or discarded it.
      if (hasCode(error, 'NOT_FOUND')) this.#finish({ reason: 'detached' });
      throw error;
    }
    this.#finish({ reason: 'killed' });
  }

  async #end(intent: 'killed' | 'detached', signal?: AbortSignal): Promise<void> {
    if (this.#phase !== 'alive') return;
    await this.#run.finishDrains(signal);
    await this.#run.end(intent);
    await this.exited;
  }

  #finish(exit: VmExit): void {
    this.#phase = 'exited';
    this.#life.abort();
    this.observer.leaving?.('exited');
    this.console.finish();
    this.#ending.resolve(exit);
    this.#home.emit('exit', this, exit);
  }

  /** Finds out beforehand what would stop the children, so that the parent is not paused in vain. */
  async #checkChildren(run: Run, children: ChildOptions[], options: LaunchOptions): Promise<void> {
    for (const { network } of children) networkFor(run.spec, network);
    const { origin } = this.#supervisor;
    if (run.origin) checkCompatible({ ...origin, ...run.origin }, origin);
    await chooseMemory(this.#supervisor, options);
  }

  async #beforeStoring(run: Run, signal: AbortSignal): Promise<void> {
    if (run.state === 'running') await this.observer.storing?.(run, signal);
  }

  /** Firecracker cannot be interrupted, so after an abort the capture winds down without its caller. */
  #captureInTurn(
    options: CaptureOptions & Pick<CapturePlan, 'files'>,
    check?: (run: Run, signal: AbortSignal) => Promise<void>,
  ): Promise<Capture> {
    const capturing = this.#withRun(options, async (run, signal) => {
      await check?.(run, signal);
      return this.#capture(run, { strategy: options.strategy, files: options.files, signal });
    });
    return abortable(capturing, options.signal).catch((error) => {
      void ended(capturing.then(({ snapshot }) => snapshot.close()));
      throw error;
    });
  }

  /** A capture for a user, which has a place in the lineage. */
  async #capture(run: Run, plan: CapturePlan): Promise<Capture> {
    try {
      const result = await this.#interrupting(plan.signal, (beforePause) =>
        capture(run, this.#supervisor, { ...plan, beforePause }),
      );
      const { snapshot, strategy, timings } = result;
      this.#supervisor.store.record({
        id: snapshot.id,
        kind: 'snapshot',
        parent: run.id,
        timings: { ...timings },
        details: { strategy },
      });
      this.#home.emit('checkpoint', this, snapshot);
      return result;
    } catch (error) {
      // Its files and handles go with its process, and their absence is not the cause.
      throw run.isOver && hasCode(error, 'FILE_NOT_FOUND', 'ENOENT', 'CLOSED')
        ? await this.#stateError()
        : error;
    }
  }

  async #interrupting<Value>(
    signal: AbortSignal,
    work: (beforePause: CapturePlan['beforePause']) => Promise<Value>,
  ): Promise<Value> {
    const { interrupting, interrupted } = this.observer;
    if (!interrupting) return work(undefined);
    let hasBegun = false;
    try {
      return await work(() => {
        hasBegun = true;
        return interrupting(signal);
      });
    } finally {
      if (hasBegun) interrupted?.();
    }
  }

  #withRun<Value>(
    { signal }: WaitOptions,
    work: (run: Run, signal: AbortSignal) => Promise<Value>,
  ): Promise<Value> {
    return this.#inTurn(signal, async (stop) => work(await this.#liveRun(), stop));
  }

  #inTurn<Value>(
    signal: AbortSignal | undefined,
    work: (signal: AbortSignal) => Promise<Value>,
  ): Promise<Value> {
    return this.#supervisor.calls.run(signal, (stop) => this.#turns.run(() => work(stop), stop));
  }

  async #currentRun(): Promise<Run> {
    if (this.#phase !== 'alive' || this.#run.isOver) throw await this.#stateError();
    return this.#run;
  }

  /** The current run, with its state known for sure. */
  async #liveRun(): Promise<Run> {
    const run = await this.#currentRun();
    await run.refresh();
    return run;
  }

  #refuseIfAttached(what: string): void {
    if (!this.#run.isAttached) return;
    throw new VmforkError(
      'UNSUPPORTED',
      `An attached VM cannot be ${what}, since its process is not ours. Fork it, and use the child.`,
    );
  }

  async #stateError(): Promise<VmforkError> {
    if (this.#phase === 'suspended') {
      return new VmforkError('INVALID_STATE', `${this.id} is suspended. Wake it with host.wake(id) first.`, {
        vm: this.id,
        state: this.state,
      });
    }
    const { reason, error } = await this.exited;
    const message = `${this.id} has ended (${error?.message ?? reason}). Restore a snapshot, or boot another VM.`;
    return new VmforkError('INVALID_STATE', message, { vm: this.id, state: this.state, cause: error });
  }
}

function memoryOf(run: Run): RunMemory {
  return run.isAttached ? 'attached' : run.memory;
}
