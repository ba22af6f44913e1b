import { appendFileSync } from 'node:fs';
import { VmforkError } from '../../base/errors.js';
import { ignore, Semaphore } from '../../base/waiting.js';
import { Host, type Vm } from '../../index.js';
import { Sandbox } from '../../sandbox/index.js';
import { simulator } from '../../testing/index.js';
import { listVms, type VmEntry } from '../inventory.js';
import { labelOf, type Named, pickAll, pickOne } from '../names.js';
import { Consoles } from './consoles.js';
import { placeIn } from './place.js';

export type Guest = Pick<Sandbox, 'commands' | 'files' | 'pty'>;

/** What only the process that runs a VM knows of it. */
export interface HeldVm extends Named {
  /** Firecracker's. */
  pid: number | undefined;
  holderPid: number;
  memoryMiB: number;
  vcpus: number;
  sandbox: boolean;
  simulated: boolean;
}

const suspensionsAtOnce = 8;

/** The holder's VMs. Each Firecracker binary in use has a Host, and they share the store. */
export class Fleet implements AsyncDisposable {
  readonly dir: string;
  readonly consoles: Consoles;
  /** The simulator's host, which also answers questions about the store. */
  readonly store: Host;
  /** Names that VMs which are starting will have. */
  readonly reserved = new Set<string>();
  onDeparture: () => void = ignore;
  readonly #opening = new Map<string, Promise<Host>>();
  readonly #hosts: Host[] = [];
  readonly #sandboxes = new WeakMap<Vm, Sandbox>();

  protected constructor(store: Host) {
    this.dir = store.dir;
    this.store = this.#watch(store);
    this.consoles = new Consoles(placeIn(store.dir).consoles);
    this.#opening.set(store.firecracker.path, Promise.resolve(store));
  }

  static async open(dir: string): Promise<Fleet> {
    return new Fleet(await Host.open({ dir, firecracker: simulator }));
  }

  hostFor(firecracker: string): Promise<Host> {
    let opening = this.#opening.get(firecracker);
    if (!opening) {
      opening = Host.open({ dir: this.dir, firecracker }).then((host) => this.#watch(host));
      opening.catch(() => this.#opening.delete(firecracker));
      this.#opening.set(firecracker, opening);
    }
    return opening;
  }

  running(): Vm[] {
    return this.#hosts.flatMap((host) => host.vms.list()).filter(({ state }) => state !== 'suspended');
  }

  describe(vm: Vm): HeldVm {
    const { id, name = null, pid, memoryMiB, vcpus } = vm;
    const simulated = this.store.vms.get(id) === vm;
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

  async list(): Promise<VmEntry[]> {
    await this.flush();
    const held = this.running().map((vm) => this.describe(vm));
    return listVms(this.store, held);
  }

  /** The running or suspended VMs that the words stand for. */
  async select(words: readonly string[]): Promise<VmEntry[]> {
    const vms = await this.list();
    try {
      return pickAll(words, vms, 'VM');
    } catch (error) {
      const everyVm = await listVms(this.store, [], { ended: true });
      const named = everyVm.filter(({ id, name }) => words.includes(id) || words.includes(name as string));
      const gone = named.findLast(
        ({ name, endedAt }) => endedAt && !vms.some((vm) => name && vm.name === name),
      );
      if (!gone) throw error;
      const message = `${labelOf(gone)} has ended (${gone.error ?? gone.state}). Start another with "vmfork start".`;
      throw new VmforkError('NOT_FOUND', message);
    }
  }

  async find(word: string): Promise<Vm> {
    const exact = this.running().find(({ id }) => id === word);
    return exact ?? this.held(pickOne(word, await this.select([word]), 'VM'));
  }

  /** Says why, if this VM does not run here. */
  held(entry: VmEntry): Vm {
    const vm = this.running().find(({ id }) => id === entry.id);
    if (vm) return vm;
    const message =
      entry.state === 'suspended'
        ? `${labelOf(entry)} is suspended. Wake it with "vmfork start ${entry.id}".`
        : `${labelOf(entry)} runs in another program, and only that can use it.`;
    throw new VmforkError('INVALID_STATE', message);
  }

  /** Gives a sandbox's guest what it needs after a start, and from then on follows it. */
  async takeOn(vm: Vm, options: Parameters<typeof Sandbox.from>[1]): Promise<void> {
    if (Sandbox.isSandbox(vm)) this.#sandboxes.set(vm, await Sandbox.from(vm, options));
  }

  /** What to suspend or roll back: a sandbox also looks after its open commands. */
  driverOf(vm: Vm): Vm | Sandbox {
    return this.#sandboxes.get(vm) ?? vm;
  }

  async guestOf(vm: Vm, signal: AbortSignal): Promise<Guest> {
    if (!this.#sandboxes.has(vm)) await this.takeOn(vm, { signal });
    const sandbox = this.#sandboxes.get(vm);
    if (sandbox) return sandbox;
    const message = `${labelOf(vm)} has no guest agent. Start a VM from an image of "vmfork build", or use this one's console with "vmfork send" and "vmfork logs".`;
    throw new VmforkError('INCOMPATIBLE', message);
  }

  /** A query writes the lineage's pending records first. */
  async flush(): Promise<void> {
    const queries = this.#hosts.map((host) => host.lineage.find({ running: true, limit: 1 }));
    await Promise.allSettled([...queries, this.consoles.flush()]);
  }

  async suspendAll(): Promise<void> {
    const turns = new Semaphore(suspensionsAtOnce);
    const suspend = (vm: Vm): Promise<void> =>
      this.driverOf(vm)
        .suspend()
        .catch((error: Error) => this.log(`${vm.id} could not be suspended, and is lost: ${error.message}`));
    await Promise.all(this.running().map((vm) => turns.run(() => suspend(vm))));
  }

  /** For what no command is there to hear. */
  log(text: string): void {
    try {
      appendFileSync(placeIn(this.dir).log, `${new Date().toISOString()} ${text}\n`);
    } catch {
      // A full disk is the likely reason for the entry too.
    }
  }

  async close(): Promise<void> {
    await Promise.allSettled(this.#hosts.map((host) => host.close()));
    await this.consoles.flush();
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
      this.onDeparture();
    };
    host.on('start', drain).on('wake', drain);
    host.on('suspend', (vm) => depart(vm, true));
    return host.on('exit', (vm, { reason }) => depart(vm, reason !== 'killed'));
  }
}
