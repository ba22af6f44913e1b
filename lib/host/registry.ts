import { checkText } from '../base/arguments.js';
import type { Store, SuspendedVm } from '../store/index.js';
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
  suspended(): Promise<SuspendedVm[]> {
    return this.#store.listSuspended();
  }

  /** Deletes a suspended VM without waking it. */
  async discard(idOrName: string): Promise<void> {
    const known = this.get(idOrName);
    await (known?.state === 'suspended' ? known.kill() : this.#store.discardSuspended(idOrName));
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
