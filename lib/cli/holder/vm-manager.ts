import { realpath } from 'node:fs/promises';
import { attemptAll, report, reporting } from '../../base/diagnostics.js';
import { hasCode, VmforkError } from '../../base/errors.js';
import { Scope } from '../../base/scope.js';
import { Semaphore } from '../../base/waiting.js';
import { Host, type KillOptions, Store, type Vm } from '../../index.js';
import { Sandbox } from '../../sandbox/index.js';
import { isSimulator } from '../context.js';
import { endedError, type HeldVm, listEveryVm, listVms, type VmEntry } from '../inventory.js';
import { labelOf, pickAll, pickOne, withFormer } from '../names.js';
import { Consoles } from './consoles.js';
import { holderPaths } from './paths.js';

export type GuestAccess = Pick<Sandbox, 'commands' | 'files' | 'pty'>;

const suspensionsAtOnce = 8;
const flushTimeoutMs = 10_000;

/** The holder's VMs. Each Firecracker binary in use has a Host, and they share the store. */
export class VmManager implements AsyncDisposable {
  readonly store: Store;
  readonly consoles: Consoles;
  /** Names that VMs which are starting will have. */
  readonly reserved = new Set<string>();
  onDeparture: (() => void) | undefined;
  readonly #opening = new Map<string, Promise<Host>>();
  readonly #hosts: Host[] = [];
  readonly #sandboxes = new WeakMap<Vm, Sandbox>();
  readonly #scope = new Scope('holder');

  constructor(store: Store) {
    this.store = store;
    this.consoles = new Consoles(holderPaths(store.dir).consoles);
  }

  static async open(dir: string): Promise<VmManager> {
    return new VmManager(await Store.open({ dir }));
  }

  async hostFor(binary: string): Promise<Host> {
    const firecracker = await realpath(binary);
    let opening = this.#opening.get(firecracker);
    if (!opening) {
      const open = async (signal: AbortSignal): Promise<Host> =>
        this.#watch(await Host.open({ dir: this.store.dir, firecracker, signal }));
      opening = this.#scope.run(undefined, open).catch((error) => {
        this.#opening.delete(firecracker);
        throw error;
      });
      this.#opening.set(firecracker, opening);
    }
    return opening;
  }

  running(): Vm[] {
    return this.#hosts.flatMap((host) => host.vms.list()).filter(({ state }) => state !== 'suspended');
  }

  describe(vm: Vm): HeldVm {
    const { id, name = null, pid, memoryMiB, vcpus } = vm;
    const host = this.#hosts.find(({ vms }) => vms.get(id) === vm);
    const simulated = isSimulator(host?.firecracker.description ?? '');
    return {
      id,
      name,
      pid,
      holderPid: process.pid,
      memoryMiB,
      vcpus,
      sandbox: Sandbox.isSandbox(vm),
      simulated,
    };
  }

  async list(signal: AbortSignal): Promise<VmEntry[]> {
    await this.flush();
    const held = this.running().map((vm) => this.describe(vm));
    return listVms(this.store, held, { signal });
  }

  /** The VMs that the words stand for. A word that fits none that is running or suspended may fit one that has ended. */
  async select(words: readonly string[], signal: AbortSignal): Promise<VmEntry[]> {
    const vms = await this.list(signal);
    return withFormer(
      (former: readonly VmEntry[]) => pickAll(words, vms, 'VM', former),
      () => listEveryVm(this.store, signal),
    );
  }

  async find(word: string, signal: AbortSignal): Promise<Vm> {
    const exact = this.running().find(({ id }) => id === word);
    return exact ?? this.held(pickOne(word, await this.select([word], signal), 'VM'));
  }

  /** Says why, if this VM does not run here. */
  held(entry: VmEntry): Vm {
    const vm = this.running().find(({ id }) => id === entry.id);
    if (vm) return vm;
    if (entry.state === 'running') throw endedError({ ...entry, state: 'just now' });
    if (entry.endedAt) throw endedError(entry);
    const message =
      entry.state === 'suspended'
        ? `${labelOf(entry)} is suspended. Wake it with "vmfork start ${entry.id}".`
        : `${labelOf(entry)} runs in another program, and only that can use it.`;
    throw new VmforkError('INVALID_STATE', message);
  }

  /** Ends a VM, or discards a suspended one. One that has ended already is no error. */
  async kill(id: string, options: KillOptions & { signal: AbortSignal }): Promise<void> {
    const known = [...this.running(), ...this.#hosts.flatMap(({ vms }) => vms.list())];
    try {
      await (known.find((vm) => vm.id === id)?.kill(options) ?? this.store.discardSuspended(id));
    } catch (error) {
      if (!hasCode(error, 'NOT_FOUND')) throw error;
      // It has ended, or somebody has woken it.
      const entry = (await this.list(options.signal)).find((vm) => vm.id === id);
      if (entry) await this.held(entry).kill(options);
    }
  }

  /** Gives a sandbox's guest what it needs after a start, and from then on follows it. */
  async takeOn(vm: Vm, options: Parameters<typeof Sandbox.from>[1]): Promise<void> {
    if (Sandbox.isSandbox(vm)) this.#sandboxes.set(vm, await Sandbox.from(vm, options));
  }

  /** What to suspend or roll back: a sandbox also looks after its open commands. */
  driverOf(vm: Vm): Vm | Sandbox {
    return this.#sandboxes.get(vm) ?? vm;
  }

  async guestOf(vm: Vm, signal: AbortSignal): Promise<GuestAccess> {
    if (!this.#sandboxes.has(vm)) await this.takeOn(vm, { signal });
    const sandbox = this.#sandboxes.get(vm);
    if (sandbox) return sandbox;
    const message = `${labelOf(vm)} has no guest agent. Start a VM from an image of "vmfork build", or use this one's console with "vmfork send" and "vmfork logs".`;
    throw new VmforkError('INCOMPATIBLE', message);
  }

  /** A query writes the lineage's pending records first. */
  async flush(): Promise<void> {
    const signal = AbortSignal.timeout(flushTimeoutMs);
    const queries = this.#hosts.map((host) => host.lineage.find({ running: true, limit: 1 }, { signal }));
    await attemptAll('writing the lineage', [...queries, this.consoles.flush()]);
  }

  /** A Firecracker that was stopped can be saved once it goes on. */
  continueAll(): void {
    for (const { id, pid } of this.running()) {
      try {
        if (pid) process.kill(pid, 'SIGCONT');
      } catch (error) {
        if (!hasCode(error, 'ESRCH')) report(`continuing ${id}`, error);
      }
    }
  }

  /** Those that cannot be suspended are killed, but only when no child needs their memory any longer. */
  async suspendAll(): Promise<void> {
    const turns = new Semaphore(suspensionsAtOnce);
    const vms = this.running();
    const suspend = (vm: Vm): Promise<void> =>
      this.driverOf(vm)
        .suspend()
        .catch(reporting(`suspending ${vm.id}, which is lost`));
    await Promise.all(vms.map((vm) => turns.run(() => suspend(vm))));
    const lost = vms.filter(({ state }) => state !== 'suspended');
    await attemptAll(
      'killing a VM',
      lost.map((vm) => vm.kill({ force: true })),
    );
  }

  async close(): Promise<void> {
    await this.#scope.close();
    await attemptAll(
      'closing a host',
      this.#hosts.splice(0).map((host) => host.close()),
    );
    await this.consoles.flush();
    await this.store.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  #watch(host: Host): Host {
    this.#hosts.push(host);
    // Followers share a flowing stream, and take what came before from recent().
    const drain = (vm: Vm): void => void vm.console.setMaxListeners(0).resume();
    const depart = (vm: Vm, isWanted: boolean): void => {
      this.consoles.close(vm, isWanted);
      this.onDeparture?.();
    };
    host.on('start', drain).on('wake', drain);
    host.on('suspend', (vm) => depart(vm, true));
    return host.on('exit', (vm, { reason }) => depart(vm, reason !== 'killed'));
  }
}
