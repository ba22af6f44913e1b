import { checkOptions, wrongType } from '../base/arguments.js';
import { ignore, type WaitOptions } from '../base/waiting.js';
import { Host } from '../host/host.js';
import { Snapshot, type SnapshotReference } from '../store/index.js';
import type { CaptureOptions } from '../vm/capture.js';
import type { VmConsole } from '../vm/console.js';
import type { ChildResult } from '../vm/fan-out.js';
import type { Fork } from '../vm/fork.js';
import type { LaunchOptions } from '../vm/launch.js';
import type { VmExit } from '../vm/run.js';
import { type KillOptions, type SnapshotOptions, Vm, type VmState, type VmStats } from '../vm/vm.js';
import { Attendant } from './attendant.js';
import { type Prepare, prepareAll, prepareEach } from './children.js';
import { Commands } from './commands.js';
import { Files } from './files.js';
import { checkIsSandbox, hasLabel } from './label.js';
import {
  checkGrant,
  type Grant,
  launchNames,
  launchPart,
  planFanOut,
  type SandboxCreateOptions,
  type SandboxForkOptions,
  type SandboxOptions,
  type SandboxRestoreOptions,
  type SandboxSettings,
  type SandboxWakeOptions,
} from './options.js';
import { PortForwarder } from './port-forward.js';
import { Pty } from './pty.js';

/** A guest serves one client at a time, so a VM has one Sandbox. */
const sandboxes = new WeakMap<Vm, Sandbox>();

/** A Linux VM that runs commands and holds files. Its life cycle is that of its `vm`. */
export class Sandbox implements AsyncDisposable {
  readonly vm: Vm;
  readonly commands: Commands;
  readonly files: Files;
  readonly pty: Pty;
  readonly #attendant: Attendant;
  readonly #ports: PortForwarder;

  private constructor(vm: Vm) {
    this.vm = vm;
    this.#attendant = new Attendant(vm);
    this.commands = new Commands(this.#attendant);
    this.files = new Files(this.#attendant);
    this.pty = new Pty(this.#attendant);
    this.#ports = new PortForwarder(this.#attendant);
    vm.exited.then(() => this.#ports.close());
    sandboxes.set(vm, this);
  }

  /** Starts one sandbox from an image, or from any snapshot of a sandbox. */
  static async create(
    host: Host,
    from: SnapshotReference,
    options: SandboxCreateOptions = {},
  ): Promise<Sandbox> {
    checkGrant(options, ['envs', 'name', 'metadata', ...launchNames]);
    const { name, metadata, ...rest } = options;
    await using fork = await Sandbox.restore(host, from, { ...rest, each: () => ({ name, metadata }) });
    return fork.take(fork.children[0] as Sandbox);
  }

  /** Starts sandboxes from an image or a snapshot: all of them, or none. */
  static async restore(
    host: Host,
    from: SnapshotReference,
    options: SandboxRestoreOptions = {},
  ): Promise<Fork<Sandbox>> {
    checkHost(host);
    const [forVms, grants] = planFanOut(options);
    const { signal } = options;
    const start = async (): Promise<Fork> => {
      await using opened = from instanceof Snapshot ? undefined : await host.snapshots.get(from, { signal });
      const snapshot = opened ?? (from as Snapshot);
      checkIsSandbox(snapshot);
      return await host.restore(snapshot, forVms);
    };
    return prepareAll(start, Sandbox.#preparer(grants), signal);
  }

  /** Goes on with a suspended sandbox, by id or name. If it cannot be taken on, it is suspended again. */
  static async wake(host: Host, idOrName: string, options: SandboxWakeOptions = {}): Promise<Sandbox> {
    const grant = checkGrant(options, launchNames);
    const vm = await checkHost(host).wake(idOrName, launchPart(options));
    return Sandbox.#takeOn(vm, grant, options.signal).catch(async (error) => {
      await vm.suspend().catch(ignore);
      throw error;
    });
  }

  /** Whether a VM descends from an image, so that `Sandbox.from` can take it on. */
  static isSandbox(vm: Vm): boolean {
    return hasLabel(checkVm(vm).labels);
  }

  /**
   * Takes on a VM that was restored, forked or woken through the core, and does the steps after a fork if it
   * has not had them or is given `envs`. A VM always gives the same Sandbox. After a failure it still runs.
   */
  static async from(vm: Vm, options: SandboxOptions = {}): Promise<Sandbox> {
    return Sandbox.#takeOn(checkVm(vm), checkGrant(options, ['envs', 'signal']), options.signal);
  }

  /** @internal For a guest that has just booted, and is not the child of anything. */
  static async fromBooted(vm: Vm, signal: AbortSignal | undefined): Promise<[Sandbox, Attendant]> {
    const sandbox = await Sandbox.from(vm, { signal });
    return [sandbox, sandbox.#attendant];
  }

  static async #takeOn(vm: Vm, grant: Grant, signal: AbortSignal | undefined): Promise<Sandbox> {
    const sandbox = sandboxes.get(vm) ?? new Sandbox(vm);
    sandbox.#attendant.grant(grant);
    await sandbox.#attendant.settle(signal);
    return sandbox;
  }

  static #preparer(grants: readonly Grant[]): Prepare<Sandbox> {
    return (vm, index, signal) => Sandbox.#takeOn(vm, grants[index] as Grant, signal);
  }

  /** Also the guest's hostname. */
  get id(): string {
    return this.vm.id;
  }

  get name(): string | undefined {
    return this.vm.name;
  }

  get pid(): number | undefined {
    return this.vm.pid;
  }

  get state(): VmState {
    return this.vm.state;
  }

  get exited(): Promise<VmExit> {
    return this.vm.exited;
  }

  get console(): VmConsole {
    return this.vm.console;
  }

  get settings(): SandboxSettings {
    return this.#attendant.settings;
  }

  /** When its lifetime ends, if it has one and is not suspended. */
  get expiresAt(): Date | undefined {
    return this.#attendant.expiresAt;
  }

  /** Changes settings for later requests, children and snapshots. A `lifetimeMs` counts from now. */
  configure(settings: Partial<SandboxSettings>): void {
    this.#attendant.grant(checkGrant(settings, []));
  }

  stats(): VmStats {
    return this.vm.stats();
  }

  /** An address such as `127.0.0.1:41234` that leads to a port in the guest, with or without a network. */
  getHost(port: number): Promise<string> {
    return this.#ports.getHost(port);
  }

  /** Open commands wait for `resume()`. New requests are refused until then. */
  pause(options: WaitOptions = {}): Promise<void> {
    return this.#attendant.holding(() => this.vm.pause(options));
  }

  async resume(options: WaitOptions = {}): Promise<void> {
    await this.vm.resume(options);
    await this.#attendant.settle(options.signal);
  }

  checkpoint(options: CaptureOptions = {}): Promise<Snapshot> {
    return this.vm.checkpoint(options);
  }

  snapshot(options: SnapshotOptions = {}): Promise<Snapshot> {
    return this.vm.snapshot(options);
  }

  /** Starts children from this instant: all of them, or none. Running commands carry on in each. */
  async fork(options: SandboxForkOptions = {}): Promise<Fork<Sandbox>> {
    const [forVms, grants] = planFanOut(options, 'strategy');
    return prepareAll(() => this.vm.fork(forVms), Sandbox.#preparer(grants), options.signal);
  }

  /** Gives each child as it is ready or fails. Leaving the loop early kills those that were not given yet. */
  async *forkSettled(options: SandboxForkOptions = {}): AsyncGenerator<ChildResult<Sandbox>, void> {
    const [forVms, grants] = planFanOut(options, 'strategy');
    const start = (signal: AbortSignal): AsyncIterable<ChildResult> =>
      this.vm.forkSettled({ ...forVms, signal });
    yield* prepareEach(start, Sandbox.#preparer(grants), options.signal);
  }

  /** Goes back to a sandbox's snapshot, keeping its own hostname, envs and settings. What was open rejects. */
  async rollback(to: SnapshotReference, options: LaunchOptions = {}): Promise<void> {
    checkOptions('options', options, launchNames);
    if (to instanceof Snapshot) checkIsSandbox(to);
    await this.vm.rollback(to, options);
    await this.#attendant.settle(options.signal);
  }

  /** Saves the sandbox durably and ends its process. What was open rejects, and goes on after `Sandbox.wake`. */
  suspend(options: WaitOptions = {}): Promise<void> {
    return this.#attendant.holding(() => this.vm.suspend(options));
  }

  /** Ends the sandbox, but never its descendants. A suspended one is discarded. */
  kill(options: KillOptions = {}): Promise<void> {
    return this.vm.kill(options);
  }

  /** Kills the sandbox, unless it is suspended. */
  close(): Promise<void> {
    return this.vm.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}

export function checkHost(host: Host): Host {
  if (host instanceof Host) return host;
  throw wrongType('host', 'a Host', host);
}

function checkVm(vm: Vm): Vm {
  if (vm instanceof Vm) return vm;
  throw wrongType('vm', 'a Vm', vm);
}
