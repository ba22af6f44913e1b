import type { Duplex } from 'node:stream';
import { checkOptions, wrongType } from '../base/arguments.js';
import { reporting } from '../base/diagnostics.js';
import {
  type CaptureOptions,
  type ChildResult,
  type Fork,
  Host,
  type KillOptions,
  type LaunchOptions,
  type NetworkOptions,
  type Pushed,
  type PushOptions,
  Snapshot,
  type SnapshotOptions,
  type SnapshotReference,
  Vm,
  type VmConsole,
  type VmExit,
  type VmState,
  type VmStats,
  type WaitOptions,
} from '../index.js';
import { childNames } from '../vm/options.js';
import type { RequestOptions } from './agent/settings.js';
import { changesSince, type FileChange } from './changes.js';
import { type Prepare, prepareAll, prepareEach } from './children.js';
import { Commands } from './commands.js';
import { Files } from './files.js';
import { checkSandboxSupport } from './firecracker-version.js';
import { hasLabel, labelOf, labelsOf } from './label.js';
import { readMetrics, type SandboxMetrics } from './metrics.js';
import {
  checkMachine,
  checkOverrides,
  launchNames,
  launchPart,
  type Overrides,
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
import { canBootAgain, variantFor } from './variants.js';
import { VmClient } from './vm-client.js';

const sandboxes = new WeakMap<Vm, Sandbox>();

/** A Linux VM that runs commands and holds files. Its life cycle is that of its `vm`. */
export class Sandbox implements AsyncDisposable {
  readonly vm: Vm;
  readonly commands: Commands;
  readonly files: Files;
  readonly pty: Pty;
  readonly #client: VmClient;
  readonly #ports: PortForwarder;

  private constructor(vm: Vm) {
    this.vm = vm;
    this.#client = VmClient.of(vm);
    this.commands = new Commands(this.#client);
    this.files = new Files(this.#client);
    this.pty = new Pty(this.#client);
    this.#ports = new PortForwarder(this.#client);
    vm.exited.then(() => this.#ports.close());
    sandboxes.set(vm, this);
  }

  /** Starts one sandbox from an image, or from any snapshot of a sandbox. */
  static async create(
    host: Host,
    from: SnapshotReference,
    options: SandboxCreateOptions = {},
  ): Promise<Sandbox> {
    checkOverrides(options, ['envs', 'memoryMiB', 'vcpus', ...childNames, ...launchNames]);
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
    const { forVms, perChild, needsNetwork } = planFanOut(options, 'memoryMiB', 'vcpus');
    const machine = { ...checkMachine(options), hasNetwork: needsNetwork };
    const { signal } = options;
    const start = async (): Promise<Fork> => {
      await using opened = from instanceof Snapshot ? undefined : await host.snapshots.get(from, { signal });
      const snapshot = opened ?? (from as Snapshot);
      labelOf(snapshot);
      checkSandboxSupport(host.firecracker);
      await using variant = await variantFor(host, snapshot, machine, { signal });
      return await host.restore(variant ?? snapshot, forVms);
    };
    return prepareAll(start, Sandbox.#preparer(perChild), signal);
  }

  /** Goes on with a suspended sandbox, by id or name. If it cannot be taken on, it is suspended again. */
  static async wake(host: Host, idOrName: string, options: SandboxWakeOptions = {}): Promise<Sandbox> {
    const overrides = checkOverrides(options, launchNames);
    const vm = await checkHost(host).wake(idOrName, launchPart(options));
    return Sandbox.#takeOn(vm, overrides, options.signal).catch(async (error) => {
      await vm.suspend().catch(reporting('suspending a sandbox that did not wake'));
      throw error;
    });
  }

  /** As `host.snapshots.push`, but by default it rehearses a sandbox's start and a first command. */
  static async push(host: Host, from: SnapshotReference, options: PushOptions = {}): Promise<Pushed> {
    const firstCommand = async (copy: Snapshot): Promise<void> => {
      const { signal } = options;
      await using box = await Sandbox.create(host, copy, { network: false, signal });
      await box.commands.run('true', { signal });
    };
    // Without it, starts are only slower.
    const { rehearse = (copy: Snapshot) => firstCommand(copy).catch(reporting('rehearsing a sandbox')) } =
      options;
    return checkHost(host).snapshots.push(from, { ...options, rehearse });
  }

  /** Whether a VM or a snapshot descends from an image, so that `from` or `restore` takes it. */
  static isSandbox(subject: Vm | Snapshot): boolean {
    return hasLabel(subject instanceof Snapshot ? labelsOf(subject) : checkVm(subject).labels);
  }

  /** Whether `create` and `restore` take it on any host, since it is an image that can be booted again. */
  static isPortable(snapshot: Snapshot): boolean {
    return Sandbox.isSandbox(snapshot) && canBootAgain(snapshot);
  }

  /**
   * Takes on a VM that was restored, forked or woken through the core, and does the steps after a fork if it
   * has not had them or is given `envs`. A VM always gives the same Sandbox. After a failure it still runs.
   */
  static async from(vm: Vm, options: SandboxOptions = {}): Promise<Sandbox> {
    return Sandbox.#takeOn(checkVm(vm), checkOverrides(options, ['envs', 'signal']), options.signal);
  }

  static async #takeOn(vm: Vm, overrides: Overrides, signal: AbortSignal | undefined): Promise<Sandbox> {
    const sandbox = sandboxes.get(vm) ?? new Sandbox(vm);
    sandbox.#client.configure(overrides);
    await sandbox.#client.settle(signal);
    return sandbox;
  }

  static #preparer(perChild: readonly Overrides[]): Prepare<Sandbox> {
    return (vm, index, signal) => Sandbox.#takeOn(vm, perChild[index] as Overrides, signal);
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
    return this.#client.settings;
  }

  /** When its lifetime ends, if it has one and is not suspended. */
  get expiresAt(): Date | undefined {
    return this.#client.expiresAt;
  }

  /** The command that the image's `start` began, for `commands.connect` and `commands.kill`. */
  get servicePid(): number | undefined {
    return this.#client.label.servicePid;
  }

  /** Changes settings for later requests, children and snapshots. A `lifetimeMs` counts from now. */
  configure(settings: Partial<SandboxSettings>): void {
    this.#client.configure(checkOverrides(settings, []));
  }

  stats(): VmStats {
    return this.vm.stats();
  }

  /** Its use of processors, memory and disk, as the guest sees it. */
  metrics(options: RequestOptions = {}): Promise<SandboxMetrics> {
    return readMetrics(this.#client.session, options);
  }

  /** The paths that differ from a snapshot of the same image, sorted. What is mounted on the root is left out. */
  async changesSince(snapshot: SnapshotReference, options: WaitOptions = {}): Promise<FileChange[]> {
    return changesSince(this.vm, this.#client, snapshot, checkOptions('options', options, ['signal']));
  }

  /** Replaces the rules of its network, and ends the connections that they forbid. Later children inherit them. */
  setNetwork(network: boolean | NetworkOptions, options: WaitOptions = {}): Promise<void> {
    return this.vm.setNetwork(network, options);
  }

  /** An address such as `127.0.0.1:41234` that leads this user to a port in the guest, even without a network. */
  getHost(port: number): Promise<string> {
    return this.#ports.getHost(port);
  }

  /** One connection to a port of the guest's localhost. It can be half closed. */
  connectPort(port: number, options: RequestOptions = {}): Promise<Duplex> {
    return this.#client.connectPort(port, options);
  }

  /** Open commands wait for `resume()`. New requests are refused until then. */
  pause(options: WaitOptions = {}): Promise<void> {
    return this.#client.holding(() => this.vm.pause(options));
  }

  async resume(options: WaitOptions = {}): Promise<void> {
    await this.vm.resume(options);
    await this.#client.settle(options.signal);
  }

  checkpoint(options: CaptureOptions = {}): Promise<Snapshot> {
    return this.vm.checkpoint(options);
  }

  snapshot(options: SnapshotOptions = {}): Promise<Snapshot> {
    return this.vm.snapshot(options);
  }

  /** Starts children from this instant: all of them, or none. Running commands carry on in each. */
  async fork(options: SandboxForkOptions = {}): Promise<Fork<Sandbox>> {
    const { forVms, perChild } = planFanOut(options, 'strategy');
    return prepareAll(() => this.vm.fork(forVms), Sandbox.#preparer(perChild), options.signal);
  }

  /** Gives each child as it is ready or fails. Leaving the loop early kills those that were not given yet. */
  async *forkSettled(options: SandboxForkOptions = {}): AsyncGenerator<ChildResult<Sandbox>, void> {
    const { forVms, perChild } = planFanOut(options, 'strategy');
    const start = (signal: AbortSignal): AsyncIterable<ChildResult> =>
      this.vm.forkSettled({ ...forVms, signal });
    yield* prepareEach(start, Sandbox.#preparer(perChild), options.signal);
  }

  /** Goes back to a sandbox's snapshot, keeping its own hostname, envs, settings and network. What was open rejects. */
  async rollback(to: SnapshotReference, options: LaunchOptions = {}): Promise<void> {
    checkOptions('options', options, launchNames);
    if (to instanceof Snapshot) labelOf(to);
    await this.vm.rollback(to, options);
    await this.#client.settle(options.signal);
  }

  /** Saves the sandbox durably and ends its process. What was open rejects, and goes on after `Sandbox.wake`. */
  suspend(options: WaitOptions = {}): Promise<void> {
    return this.#client.holding(() => this.vm.suspend(options));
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
