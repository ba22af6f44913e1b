import { checkBoolean, checkOptions } from '../arguments.js';
import { closedError, VmforkError } from '../errors.js';
import type { GuestStats } from '../memory/index.js';
import { type KeepOptions, type Metadata, Snapshot, type SnapshotReference } from '../store/index.js';
import { toKeepRequest } from '../store/snapshot.js';
import {
  abortable,
  deferred,
  ignore,
  Turnstile,
  throwIfAborted,
  tracked,
  type WaitOptions,
} from '../waiting.js';
import { type Captured, type CaptureOptions, capture, pause } from './capture.js';
import { VmConsole } from './console.js';
import { type ChildResult, openLauncher, type Source, startAll, startEach } from './fan-out.js';
import type { Fork } from './fork.js';
import { checkFreeMemory, chooseMemory, type LaunchOptions, specOf } from './launch.js';
import { checkFanOut, checkLaunchOptions, checkStrategy, type ForkOptions } from './options.js';
import type { Run, RunMemory, VmExit } from './run.js';
import type { Services, VmIdentity } from './services.js';
import { noFaults } from './stats.js';

export type VmState = 'running' | 'paused' | 'suspended' | 'exited';

/** The counters are those of the latest run, and stay 0 unless its memory is lazy. */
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

export interface SnapshotOptions extends KeepOptions, CaptureOptions {}

export interface KillOptions extends WaitOptions {
  /** Does not wait for drains. Children and snapshots that still depend on this VM then fail. */
  force?: boolean;
}

/** @internal For a layer that keeps connections into the guest. */
export interface VmObserver {
  /** Around anything that drops the guest's vsock connections. */
  interrupting?(): void;
  interrupted?(): void;
  /** The process that it talked to is being left: for a rollback, a suspension or the end. */
  leaving?(reason: 'rolled-back' | 'suspended' | 'exited'): void;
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
  readonly #services: Services;
  readonly #ending = deferred<VmExit>();
  /** Calls that change the VM take turns. */
  readonly #turns = new Turnstile(1);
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
    this.begin(run, identity.metadata);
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
    await this.#withRun(checkOptions('options', options, ['signal']), async (run) => {
      if (run.isPaused) return;
      await this.#interrupting(() => pause(run));
      run.isPaused = true;
      this.#services.emit('pause', this);
    });
  }

  async resume(options: WaitOptions = {}): Promise<void> {
    await this.#withRun(checkOptions('options', options, ['signal']), async (run) => {
      if (!run.isPaused) return;
      await run.parts.vmm.api.resume();
      run.isPaused = false;
      this.#services.emit('resume', this);
    });
  }

  /** Captures this instant. The snapshot can be restored at once, and lasts until it is closed or kept. */
  async checkpoint(options: CaptureOptions = {}): Promise<Snapshot> {
    checkStrategy(checkOptions('options', options, ['strategy', 'signal']));
    return (await this.#withRun(options, (run) => this.#capture(run, options))).snapshot;
  }

  /** A checkpoint that is kept. It is durable when this resolves. */
  async snapshot(options: SnapshotOptions = {}): Promise<Snapshot> {
    checkOptions('options', options, ['name', 'metadata', 'replace', 'strategy', 'signal']);
    const { strategy, ...keep } = options;
    toKeepRequest(keep);
    const kept = this.checkpoint({ strategy, signal: options.signal }).then((snapshot) =>
      snapshot.keep(keep).catch(async (error) => {
        await snapshot.close();
        throw error;
      }),
    );
    return tracked(this.#services.saving, kept);
  }

  /** Starts children from this instant: all of them, or none. They run even if this VM is paused. */
  async fork(options: ForkOptions = {}): Promise<Fork> {
    const identities = checkFanOut(options, 'strategy');
    return startAll(this.#services, await this.#captureFor(identities.length, options), identities, options);
  }

  /** Gives each child as it starts or fails. Leaving the loop early kills those that were not given yet. */
  async *forkSettled(options: ForkOptions = {}): AsyncGenerator<ChildResult, void> {
    const identities = checkFanOut(options, 'strategy');
    const { snapshot } = await this.#captureFor(1, options);
    yield* startEach(this.#services, snapshot, identities, options);
  }

  /** Goes on from a snapshot, in a new process. If that cannot start, the VM is left as it was. */
  async rollback(to: SnapshotReference, options: LaunchOptions = {}): Promise<void> {
    const { signal } = checkLaunchOptions(options);
    const { store } = this.#services;
    await this.#withRun(options, async (old) => {
      this.#refuseIfAttached('rolled back');
      await using snapshot = new Snapshot(store, await store.load(to, { signal }));
      await using launcher = await openLauncher(this.#services, snapshot, options);
      const run = await launcher.launch(signal);
      if (this.#phase !== 'alive') throw await run.end('killed').then(() => this.#stateError());
      this.observer.leaving?.('rolled-back');
      this.begin(run);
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
    if (this.#phase === 'suspended') return;
    const suspending = this.#withRun(options, async (run) => {
      this.#refuseIfAttached('suspended');
      const wasPaused = run.isPaused;
      await using snapshot = (await this.#capture(run, { signal, stayPaused: true })).snapshot;
      try {
        await this.#services.store.suspend(this.id, snapshot.state, { name: this.name ?? null }, { signal });
      } catch (error) {
        if (!wasPaused)
          await run.parts.vmm.api.resume().then(() => Object.assign(run, { isPaused: false }), ignore);
        throw error;
      }
      this.observer.leaving?.('suspended');
      run.intent = 'suspended';
      await run.end('suspended');
      this.#phase = 'suspended';
      this.console.connect(undefined);
      this.#services.emit('suspend', this);
    });
    await tracked(this.#services.saving, suspending);
  }

  /** Ends the VM, after the drains that its children and snapshots need. A suspended one is discarded. */
  async kill(options: KillOptions = {}): Promise<void> {
    const { force = false, signal } = checkOptions('options', options, ['force', 'signal']);
    if (checkBoolean('force', force) && this.#phase === 'alive') await this.#run.end('killed');
    await this.#turns.run(async () => {
      if (this.#phase !== 'suspended') return this.#end('killed', signal);
      await this.#services.store.discardSuspended(this.id);
      this.#finish({ reason: 'killed' });
    }, signal);
  }

  /** Kills the VM, but never its descendants. A suspended or attached VM is left alone. */
  async close(): Promise<void> {
    await this.#turns.run(() => this.#end(this.#run.parts.memory === 'attached' ? 'detached' : 'killed'));
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** @internal Makes a run the current one. */
  begin(run: Run, metadata?: Metadata): void {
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
    return this.#withRun(options, async (run) => {
      await abortable(chooseMemory(this.#services, options.memory), options.signal);
      return { ...(await this.#capture(run, options)), parent: this.id, calledAt };
    });
  }

  async #capture(
    run: Run,
    options: Parameters<typeof capture>[2],
  ): Promise<Captured & { snapshot: Snapshot }> {
    const { store, closing } = this.#services;
    const captured = await this.#interrupting(() => capture(run, this.#services, options));
    const { state, strategy, timings } = captured;
    if (options.signal?.aborted || closing.aborted) {
      await state.release();
      throwIfAborted(options.signal);
      throw closedError('host');
    }
    const snapshot = new Snapshot(store, state);
    store.record({
      id: state.id,
      kind: 'snapshot',
      parent: run.id,
      timings: { ...timings },
      details: { strategy },
    });
    this.#services.emit('checkpoint', this, snapshot);
    return { ...captured, snapshot };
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
    return this.#turns.run(async () => {
      const run = this.#run;
      if (this.#phase !== 'alive') throw await this.#stateError();
      // Its owner may have paused or resumed it.
      if (run.parts.memory === 'attached') run.isPaused = (await run.parts.vmm.api.state()) === 'Paused';
      return work(run);
    }, signal);
  }

  #refuseIfAttached(what: string): void {
    if (this.#run.parts.memory !== 'attached') return;
    throw new VmforkError(
      'UNSUPPORTED',
      `An attached VM cannot be ${what}, since its process is not ours. Fork it, and use the child.`,
    );
  }

  async #stateError(): Promise<VmforkError> {
    const facts = { vm: this.id, state: this.state };
    if (this.#phase === 'suspended') {
      return new VmforkError(
        'INVALID_STATE',
        `${this.id} is suspended. Wake it with host.wake(id) first.`,
        facts,
      );
    }
    const { reason, error } = await this.exited;
    const message = `${this.id} has ended (${error?.message ?? reason}). Restore a snapshot, or boot another VM.`;
    return new VmforkError('INVALID_STATE', message, { ...facts, cause: error });
  }
}
