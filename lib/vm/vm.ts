import { checkBoolean, checkOptions } from '../base/arguments.js';
import { hasCode, VmforkError } from '../base/errors.js';
import { abortable, deferred, ignore, Semaphore, type WaitOptions } from '../base/waiting.js';
import { checkCompatible, type Metadata, type Snapshot, type SnapshotReference } from '../store/index.js';
import { toKeepRequest } from '../store/snapshot.js';
import { type CaptureOptions, pause, resume } from './capture.js';
import { type Checkpoint, takeCheckpoint } from './checkpoint.js';
import { VmConsole } from './console.js';
import { type ChildResult, openLauncher, type Source, startAll, startEach } from './fan-out.js';
import type { Fork } from './fork.js';
import { checkFreeMemory, chooseMemory, type LaunchOptions, specOf } from './launch.js';
import { checkFanOut, checkLaunchOptions, checkStrategy, type ForkOptions } from './options.js';
import type { Run, VmExit } from './run.js';
import type { Services, VmIdentity } from './services.js';
import { noFaults } from './stats.js';
import type { KillOptions, SnapshotOptions, VmDrive, VmObserver, VmState, VmStats } from './types.js';

export type { KillOptions, SnapshotOptions, VmDrive, VmState, VmStats };

/** A virtual machine. Its id and console stay the same through rollbacks and suspensions. */
export class Vm implements AsyncDisposable {
  readonly id: string;
  readonly name: string | undefined;
  readonly console: VmConsole;
  /** Resolves when the VM has ended for good. It never rejects. */
  readonly exited: Promise<VmExit>;
  /** @internal */
  observer: VmObserver = {};
  readonly #services: Services;
  readonly #ending = deferred<VmExit>();
  /** Calls that change the VM take turns. */
  readonly #turns = new Semaphore(1);
  #run: Run;
  #phase: 'alive' | 'suspended' | 'exited' = 'alive';

  /** @internal */
  constructor(services: Services, id: string, run: Run, identity: VmIdentity, console = new VmConsole()) {
    this.id = id;
    this.name = identity.name;
    this.console = console;
    this.exited = this.#ending.promise;
    this.#services = services;
    this.#run = run;
    this.#begin(run, identity.metadata);
    // A pause or a capture must not come before the guest's start.
    if (run.unparked) this.#turns.run(async () => run.unparked).catch(ignore);
  }

  get state(): VmState {
    if (this.#phase !== 'alive') return this.#phase;
    return this.#run.isPaused ? 'paused' : 'running';
  }

  /** Firecracker's process id. A suspended VM has none. */
  get pid(): number | undefined {
    return this.#phase === 'suspended' ? undefined : this.#run.parts.vmm.pid;
  }

  get memoryMiB(): number {
    return this.#run.parts.machine.memoryMiB;
  }

  get vcpus(): number {
    return this.#run.parts.machine.vcpus;
  }

  get drives(): VmDrive[] {
    return this.#run.parts.disks.list.map(({ drive: { id, readOnly }, path }) => ({ id, path, readOnly }));
  }

  /** The Unix socket of the vsock device, if there is one. It changes with each run. */
  get vsockPath(): string | undefined {
    return this.#phase === 'alive' ? this.#run.parts.vsockPath : undefined;
  }

  /** @internal Changes to it go into later snapshots. */
  get labels(): Metadata {
    return this.#run.parts.machine.labels;
  }

  /** @internal */
  get run(): Run {
    return this.#run;
  }

  stats(): VmStats {
    const { memory, tracker, guest } = this.#run.parts;
    return { memory, whyNotLive: tracker.whyNotLive, ...(guest?.stats() ?? noFaults()) };
  }

  async pause(options: WaitOptions = {}): Promise<void> {
    const pausing = this.#withRun(checkOptions('options', options, ['signal']), async (run) => {
      if (run.isPaused) return;
      await this.#interrupting(() => pause(run));
      run.isPaused = true;
      this.#services.emit('pause', this);
    });
    await abortable(pausing, options.signal);
  }

  async resume(options: WaitOptions = {}): Promise<void> {
    const resuming = this.#withRun(checkOptions('options', options, ['signal']), async (run) => {
      if (!run.isPaused) return;
      await resume(run);
      this.#services.emit('resume', this);
    });
    await abortable(resuming, options.signal);
  }

  /** Captures this instant. The snapshot can be restored at once, and lasts until it is closed or kept. */
  async checkpoint(options: CaptureOptions = {}): Promise<Snapshot> {
    checkStrategy(checkOptions('options', options, ['strategy', 'signal']));
    return (await this.#captureInTurn(options, (run) => this.#capture(run, options))).snapshot;
  }

  /** A checkpoint that is kept. It is durable when this resolves. */
  async snapshot(options: SnapshotOptions = {}): Promise<Snapshot> {
    checkOptions('options', options, ['name', 'metadata', 'replace', 'strategy', 'signal']);
    const { strategy, ...keep } = options;
    toKeepRequest(keep);
    return this.#services.save(async () => {
      const snapshot = await this.checkpoint({ strategy, signal: options.signal });
      return snapshot.keep(keep).catch(async (error) => {
        await snapshot.close();
        throw error;
      });
    });
  }

  /** Starts children from this instant: all of them, or none. They run even if this VM is paused. */
  async fork(options: ForkOptions = {}): Promise<Fork> {
    const identities = checkFanOut(options, 'strategy');
    const source = await this.#captureFor(identities.length, options);
    return this.#services.track(startAll(this.#services, source, identities, options));
  }

  /** Gives each child as it starts or fails. Leaving the loop early kills those that were not given yet. */
  async *forkSettled(options: ForkOptions = {}): AsyncGenerator<ChildResult, void> {
    const identities = checkFanOut(options, 'strategy');
    const source = await this.#captureFor(1, options);
    yield* startEach(this.#services, source, identities, options);
  }

  /** Goes on from a snapshot, in a new process. If that cannot start, the VM is left as it was. */
  async rollback(to: SnapshotReference, options: LaunchOptions = {}): Promise<void> {
    const { signal } = checkLaunchOptions(options);
    const { store } = this.#services;
    await this.#withRun(options, async (old) => {
      this.#refuseIfAttached('rolled back');
      await using state = await store.load(to, { signal });
      await using snapshot = store.snapshotOf(state);
      // A drain that failed after the change would end the VM.
      await snapshot.state.memory.waitUntilDrained({ signal });
      await using launcher = await openLauncher(this.#services, snapshot, options);
      const run = await launcher.launch(signal);
      if (this.#phase !== 'alive') throw await run.end('killed').then(() => this.#stateError());
      this.observer.leaving?.('rolled-back');
      this.#begin(run);
      old.intent = 'rolled-back';
      await old.parts.vmm.api.pause().catch(ignore);
      await old.finishDrains();
      await old.end('rolled-back');
      this.#services.emit('rollback', this);
    });
  }

  /** Saves the VM durably and ends its process. `host.wake(vm.id)` goes on from there, in any process. */
  async suspend(options: WaitOptions = {}): Promise<void> {
    const { signal } = checkOptions('options', options, ['signal']);
    await this.#services.save(async () => {
      const captured = deferred();
      const suspending = this.#inTurn(signal, async () => {
        if (this.#phase === 'suspended') return;
        const run = await this.#liveRun();
        this.#refuseIfAttached('suspended');
        const wasPaused = run.isPaused;
        await using snapshot = (await this.#capture(run, { signal, stayPaused: true })).snapshot;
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
      () => (this.#phase === 'suspended' ? this.#discard() : this.#end('killed', signal)),
      signal,
    );
  }

  /** Kills the VM, but never its descendants. A suspended or attached VM is left alone. */
  async close(): Promise<void> {
    await this.#turns.run(() => this.#end(this.#run.parts.memory === 'attached' ? 'detached' : 'killed'));
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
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
  #begin(run: Run, metadata?: Metadata): void {
    const { store, pool } = this.#services;
    const { vmm, machine, disks, memory, timings } = run.parts;
    this.#run = run;
    this.#phase = 'alive';
    this.console.connect(vmm);
    pool.expect(specOf(machine, disks, this.#services));
    const { id, name } = this;
    store.record({
      id: run.id,
      kind: 'run',
      parent: run.parent,
      vm: id,
      name,
      metadata,
      timings,
      details: { memory },
    });
    run.ended.then((exit) => {
      const isLast = this.#run === run && run.intent !== 'suspended';
      const reason = isLast ? exit.reason : (run.intent ?? exit.reason);
      store.amend(run.id, { ended: { ...exit, reason, error: exit.error?.message } });
      if (isLast) this.#finish(exit);
    });
  }

  async #suspend(
    run: Run,
    snapshot: Snapshot,
    { signal, wasPaused }: WaitOptions & { wasPaused: boolean },
  ): Promise<void> {
    const { store } = this.#services;
    try {
      await store.suspend(this.id, snapshot.state, { name: this.name ?? null }, { signal });
    } catch (error) {
      if (!wasPaused) await resume(run).catch(ignore);
      throw error;
    }
    if (run.isOver || run.intent) {
      // A VM that has ended for good must not wake.
      await store.discardSuspended(this.id).catch(ignore);
      throw await this.#stateError();
    }
    this.observer.leaving?.('suspended');
    await run.end('suspended');
    this.#phase = 'suspended';
    this.console.connect(undefined);
    this.#services.emit('suspend', this);
  }

  async #discard(): Promise<void> {
    try {
      await this.#services.store.discardSuspended(this.id);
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
    this.observer.leaving?.('exited');
    this.console.finish();
    this.#ending.resolve(exit);
    this.#services.emit('exit', this, exit);
  }

  /** Finds out beforehand what would stop the children, so that the parent is not paused in vain. */
  async #captureFor(count: number, options: ForkOptions): Promise<Source> {
    const calledAt = performance.now();
    checkFreeMemory(this.#services, count);
    return this.#captureInTurn(options, async (run) => {
      const { origin } = this.#services;
      if (run.parts.origin) checkCompatible({ ...origin, ...run.parts.origin }, origin);
      await chooseMemory(this.#services, options);
      return { ...(await this.#capture(run, options)), parent: this.id, calledAt };
    });
  }

  /** Firecracker cannot be interrupted, so after an abort the capture winds down without its caller. */
  #captureInTurn<Result extends { snapshot: Snapshot }>(
    options: WaitOptions,
    work: (run: Run) => Promise<Result>,
  ): Promise<Result> {
    const capturing = this.#withRun(options, work);
    return abortable(capturing, options.signal).catch((error) => {
      capturing.then(({ snapshot }) => snapshot.close()).catch(ignore);
      throw error;
    });
  }

  async #capture(run: Run, manner: Parameters<typeof takeCheckpoint>[2]): Promise<Checkpoint> {
    try {
      const checkpoint = await this.#interrupting(() => takeCheckpoint(run, this.#services, manner));
      this.#services.emit('checkpoint', this, checkpoint.snapshot);
      return checkpoint;
    } catch (error) {
      // Its files and handles go with its process, and their absence is not the cause.
      throw run.isOver && hasCode(error, 'FILE_NOT_FOUND', 'CLOSED') ? await this.#stateError() : error;
    }
  }

  async #interrupting<Value>(work: () => Promise<Value>): Promise<Value> {
    this.observer.interrupting?.();
    try {
      return await work();
    } finally {
      this.observer.interrupted?.();
    }
  }

  #withRun<Value>({ signal }: WaitOptions, work: (run: Run) => Promise<Value>): Promise<Value> {
    return this.#inTurn(signal, async () => work(await this.#liveRun()));
  }

  #inTurn<Value>(signal: AbortSignal | undefined, work: () => Promise<Value>): Promise<Value> {
    return this.#services.track(this.#turns.run(work, signal));
  }

  async #liveRun(): Promise<Run> {
    const run = this.#run;
    if (this.#phase !== 'alive' || run.isOver) throw await this.#stateError();
    // Its owner may have paused or resumed it.
    if (run.parts.memory === 'attached') run.isPaused = (await run.parts.vmm.api.state()) === 'Paused';
    return run;
  }

  #refuseIfAttached(what: string): void {
    if (this.#run.parts.memory !== 'attached') return;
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
