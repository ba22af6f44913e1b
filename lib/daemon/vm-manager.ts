import { attemptAll, report, reporting } from '../base/diagnostics.js';
import { hasCode, VmforkError } from '../base/errors.js';
import { isId } from '../base/ids.js';
import { isSimulator } from '../base/programs.js';
import { Scope } from '../base/scope.js';
import { Turns } from '../base/turns.js';
import { abortable, Semaphore } from '../base/waiting.js';
import type { Host, KillOptions, MemoryMode, Store, Vm } from '../index.js';
import { Sandbox } from '../sandbox/index.js';
import { Checkpoints } from './checkpoints.js';
import { Consoles } from './consoles.js';
import { type Binary, Hosts } from './hosts.js';
import { type HeldVm, listEveryVm, listVms, toEntry, type VmEntry, whyNotRunning } from './inventory.js';
import { labelOf, pickAll, pickOne, withFormer } from './names.js';
import { daemonPaths } from './paths.js';
import type { DaemonSettings } from './settings.js';
import { changed, type Terms, TermsBook, type TermsChange } from './terms.js';

export interface Waking {
  binary?: Binary;
  memory?: MemoryMode | 'auto';
  lifetimeMs?: number;
  expiresInMs?: number;
}

const suspensionsAtOnce = 8;
const flushTimeoutMs = 10_000;
const retryMs = 10_000;

/** The daemon's VMs: finding them, and taking them through suspension, waking and their deadlines. */
export class VmManager {
  readonly settings: DaemonSettings;
  readonly store: Store;
  readonly hosts: Hosts;
  readonly consoles: Consoles;
  readonly terms: TermsBook;
  readonly checkpoints = new Checkpoints();
  /** Names that VMs which are starting will have. */
  readonly reserved = new Set<string>();
  onDeparture: (() => void) | undefined;
  readonly #sandboxes = new WeakMap<Vm, Sandbox>();
  /** Suspensions and wakes that are under way. A request for that VM waits for their end. */
  readonly #changing = new Turns();
  readonly #scope = new Scope('daemon');

  constructor(store: Store, settings: DaemonSettings) {
    const paths = daemonPaths(store.dir);
    this.settings = settings;
    this.store = store;
    this.hosts = new Hosts({ ...settings, dir: store.dir }, (host) => this.#watch(host));
    this.consoles = new Consoles(paths.consoles);
    this.terms = new TermsBook(paths.terms, (id) =>
      this.#scope.background(`ending ${id} at its deadline`, this.#expire(id)),
    );
  }

  /** Takes over the deadlines that an earlier daemon has stored. */
  async resumeDeadlines(): Promise<void> {
    const suspended = new Set((await this.store.listSuspended()).map(({ vm }) => vm));
    await attemptAll(
      'ending a VM at its deadline',
      (await this.terms.load(suspended)).map((id) => this.#expire(id)),
    );
  }

  running(): Vm[] {
    return this.hosts.list.flatMap((host) => host.vms.list()).filter(({ state }) => state !== 'suspended');
  }

  runningWithId(id: string): Vm | undefined {
    return this.hosts.list
      .map(({ vms }) => vms.get(id))
      .find((vm) => vm?.id === id && vm.state !== 'suspended');
  }

  describe(vm: Vm): HeldVm {
    const { id, name = null, pid, memoryMiB, vcpus } = vm;
    const simulated = isSimulator(this.hosts.of(vm)?.firecracker.description ?? '');
    return {
      id,
      name,
      pid,
      holderPid: process.pid,
      memoryMiB,
      vcpus,
      sandbox: Sandbox.isSandbox(vm),
      simulated,
      ...this.#termsOf(vm),
    };
  }

  async list(signal: AbortSignal, withEnded = false): Promise<VmEntry[]> {
    await this.flush();
    const held = this.running().map((vm) => this.describe(vm));
    const entries = await listVms(this.store, held, { ended: withEnded, signal });
    return entries.map((entry) => ({ ...this.terms.get(entry.id), ...entry }));
  }

  /** The VMs that the words stand for. A word that fits none that is running or suspended may fit one that has ended. */
  async select(words: readonly string[], signal: AbortSignal): Promise<VmEntry[]> {
    const vms = await this.list(signal);
    return withFormer(
      (former: readonly VmEntry[]) => pickAll(words, vms, 'VM', former),
      () => listEveryVm(this.store, signal),
    );
  }

  /** An id is looked up without listing all. */
  async entry(word: string, signal: AbortSignal): Promise<VmEntry> {
    if (!isId('vm', word)) return pickOne(word, await this.select([word], signal), 'VM');
    await abortable(this.#changing.after(word), signal);
    await this.flush();
    const history = await this.store.lineage.find({ vm: word }, { signal });
    const vm = this.runningWithId(word);
    const asleep = vm
      ? undefined
      : (await this.store.listSuspended({ signal })).find((each) => each.vm === word);
    // An unknown id must neither stand for a VM of that name, nor cost a list.
    if (!vm && !asleep && history.length === 0) return pickOne<VmEntry>(word, [], 'VM');
    return { ...this.terms.get(word), ...toEntry(word, history, vm && this.describe(vm), asleep) };
  }

  /** Gives a running VM, after waking it if its terms say so. */
  async find(word: string, signal: AbortSignal): Promise<Vm> {
    const exact = this.#changing.has(word) ? undefined : this.runningWithId(word);
    if (exact) return exact;
    const entry = await this.entry(word, signal);
    const wakes = entry.state === 'suspended' && (entry.interrupted || entry.wakesOnRequest);
    const expiresInMs = entry.interrupted ? undefined : entry.wakesForMs;
    if (wakes) await abortable(this.wake(entry.id, { expiresInMs }), signal);
    return this.held(entry);
  }

  /** Says why, if this VM does not run here. */
  held(entry: VmEntry): Vm {
    const vm = this.runningWithId(entry.id);
    if (vm) return vm;
    throw whyNotRunning(entry);
  }

  async sandbox(word: string, signal: AbortSignal): Promise<Sandbox> {
    const vm = await this.find(word, signal);
    const sandbox = this.#sandboxes.get(vm);
    if (sandbox) return sandbox;
    const message = `${labelOf(vm)} has no guest agent. Start a VM from an image of "vmfork build", or use this one's console with "vmfork send" and "vmfork logs".`;
    throw new VmforkError('INCOMPATIBLE', message);
  }

  /** What to fork, suspend or roll back: a sandbox also looks after its guest. */
  driverOf(vm: Vm): Vm | Sandbox {
    return this.#sandboxes.get(vm) ?? vm;
  }

  adopt(child: Vm | Sandbox, terms: Terms): Vm {
    const vm = child instanceof Sandbox ? child.vm : child;
    if (child instanceof Sandbox) this.#sandboxes.set(vm, child);
    if (vm.state !== 'exited') this.terms.set(vm.id, terms);
    return vm;
  }

  changeTerms(id: string, change: TermsChange): Promise<void> {
    return this.#changing.run([id], async () => {
      const terms = changed(this.terms.get(id), change);
      if (!this.runningWithId(id)) await this.terms.save(id, terms);
      this.terms.set(id, terms);
    });
  }

  /** Gives whether it was running. `interrupted` keeps its deadline, and has its next request wake it. */
  suspend(
    id: string,
    { interrupted, signal }: { interrupted?: true; signal?: AbortSignal },
  ): Promise<boolean> {
    return this.#changing.run([id], async () => {
      const vm = this.runningWithId(id);
      const terms =
        vm && interrupted
          ? { ...this.#termsOf(vm), interrupted }
          : { ...this.terms.get(id), expiresAt: undefined, interrupted };
      if (vm) Object.assign(terms, { vcpus: vm.vcpus, sandbox: Sandbox.isSandbox(vm) });
      // The guest matters more than its deadline.
      await this.terms
        .save(id, terms)
        .catch((error) =>
          interrupted ? report(`storing the deadline of ${id}`, error) : Promise.reject(error),
        );
      if (vm) await this.driverOf(vm).suspend({ signal });
      this.terms.set(id, terms);
      return vm !== undefined;
    });
  }

  /** Gives whether it was suspended. Other requests may be waiting for it, so only the daemon's end aborts it. */
  wake(id: string, { binary, memory, lifetimeMs, expiresInMs }: Waking): Promise<boolean> {
    const work = async (signal: AbortSignal): Promise<boolean> => {
      if (this.runningWithId(id)) return false;
      const vm = await this.hosts.forStored(binary, (host) => host.wake(id, { memory, signal }));
      try {
        checkSandboxOptions(Sandbox.isSandbox(vm), { lifetimeMs });
        const driver = Sandbox.isSandbox(vm) ? await Sandbox.from(vm, { lifetimeMs, signal }) : vm;
        this.adopt(driver, { ...changed(this.terms.get(id), { expiresInMs }), interrupted: undefined });
        return true;
      } catch (error) {
        await vm.suspend().catch(reporting(`suspending ${id}, which did not wake`));
        throw error;
      }
    };
    return this.#changing.run([id], () => this.#scope.run(undefined, work));
  }

  /** Ends a VM, or discards a suspended one. One that has ended already is no error. */
  async kill(id: string, options: KillOptions): Promise<void> {
    const known =
      this.runningWithId(id) ?? this.hosts.list.map(({ vms }) => vms.get(id)).find((vm) => vm?.id === id);
    try {
      await (known?.kill(options) ?? this.store.discardSuspended(id));
    } catch (error) {
      if (!hasCode(error, 'NOT_FOUND')) throw error;
      // It has ended, or somebody has woken it.
      const entry = await this.entry(id, options.signal ?? new AbortController().signal);
      if (!entry.endedAt) await this.held(entry).kill(options);
    }
    this.terms.forget(id);
    this.consoles.forget(id);
  }

  /** A query writes the lineage's pending records first. */
  async flush(): Promise<void> {
    const signal = AbortSignal.timeout(flushTimeoutMs);
    const queries = this.hosts.list.map((host) => host.lineage.find({ running: true, limit: 1 }, { signal }));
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
    const suspend = async ({ id }: Vm): Promise<unknown> =>
      this.runningWithId(id) &&
      this.suspend(id, { interrupted: true }).catch(reporting(`suspending ${id}, which is lost`));
    await Promise.all(vms.map((vm) => turns.run(() => suspend(vm))));
    const lost = vms.filter(({ state }) => state !== 'suspended');
    await attemptAll(
      'killing a VM',
      lost.map((vm) => vm.kill({ force: true })),
    );
  }

  async close(): Promise<void> {
    this.terms.stopTimers();
    await Promise.all([this.#scope.close(), this.hosts.close()]);
    await this.consoles.flush();
    await this.store.close();
  }

  /** A sandbox's own lifetime may end before its deadline. */
  #termsOf(vm: Vm): Terms {
    const [terms, own] = [this.terms.get(vm.id), this.#sandboxes.get(vm)?.expiresAt?.toISOString()];
    return own && !(terms.expiresAt && terms.expiresAt < own)
      ? { ...terms, expiresAt: own, onExpiry: 'kill' }
      : terms;
  }

  async #expire(id: string): Promise<void> {
    await this.#changing.after(id);
    if (!this.terms.isDue(id)) return;
    try {
      if (this.terms.get(id).onExpiry === 'suspend') await this.suspend(id, {});
      else await (this.runningWithId(id)?.expire() ?? this.kill(id, {}));
    } catch (error) {
      // Such as a full disk, which must cost neither the VM nor its deadline.
      if (this.terms.isDue(id)) this.terms.set(id, changed(this.terms.get(id), { expiresInMs: retryMs }));
      throw error;
    }
  }

  #watch(host: Host): void {
    // Followers share a flowing stream, and take what came before from recent().
    const drain = (vm: Vm): void => void vm.console.setMaxListeners(0).resume();
    const depart = (vm: Vm, isWanted: boolean): void => {
      this.consoles.close(vm, isWanted);
      this.onDeparture?.();
    };
    host.on('start', drain).on('wake', drain);
    host.on('suspend', (vm) => depart(vm, true));
    host.on('exit', (vm, { reason }) => {
      if (!this.runningWithId(vm.id)) this.terms.forget(vm.id);
      depart(vm, reason !== 'killed');
    });
  }
}

export function checkSandboxOptions(isSandbox: boolean, options: Record<string, unknown>): void {
  const given = Object.keys(options).find((name) => options[name] !== undefined);
  if (isSandbox || !given) return;
  throw new TypeError(`The option ${given} needs a VM from an image of "vmfork build". Leave it out.`);
}
