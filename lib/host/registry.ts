import { checkOptions, checkText } from '../base/arguments.js';
import type { WaitOptions } from '../base/waiting.js';
import type { Snapshot, Store, SuspendedVm } from '../store/index.js';
import type { Vm } from '../vm/vm.js';

/** The VMs of one host that have not ended. */
export class Vms {
  readonly #store: Store;
  readonly #byId = new Map<string, Vm>();

  /** @internal */
  constructor(store: Store) {
    this.#store = store;
  }

  /** By id, or else the latest with that name. */
  get(idOrName: string): Vm | undefined {
    return this.#byId.get(checkText('id', idOrName)) ?? this.list().findLast(({ name }) => name === idOrName);
  }

  /** Oldest first. */
  list(): Vm[] {
    return [...this.#byId.values()];
  }

  /** Every suspended VM in the store, also those of other processes. */
  async suspended(options: WaitOptions = {}): Promise<SuspendedVm[]> {
    return this.#store.listSuspended(checkOptions('options', options, ['signal']));
  }

  /** A handle of the state that a suspended VM would wake from. The VM stays suspended. Close the handle. */
  async snapshotOf(idOrName: string, options: WaitOptions = {}): Promise<Snapshot> {
    await using claim = await this.#store.claimSuspended(
      idOrName,
      checkOptions('options', options, ['signal']),
    );
    return this.#store.snapshotOf(claim.state);
  }

  /** Deletes a suspended VM without waking it. */
  async discard(idOrName: string, options: WaitOptions = {}): Promise<void> {
    checkOptions('options', options, ['signal']);
    const known = this.get(idOrName);
    await (known?.state === 'suspended'
      ? known.kill(options)
      : this.#store.discardSuspended(idOrName, options));
  }

  /** @internal */
  add(vm: Vm): void {
    this.#byId.set(vm.id, vm);
  }

  /** @internal */
  remove(vm: Vm): void {
    if (this.#byId.get(vm.id) === vm) this.#byId.delete(vm.id);
  }
}
