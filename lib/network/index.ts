import { checkInteger, checkOptions } from '../base/arguments.js';
import { closedError, toVmforkError, VmforkError } from '../base/errors.js';
import { abortable, optional, throwIfAborted } from '../base/waiting.js';
import { type HostTable, holdHostTable } from './host-table.js';
import { type Namespace, type NamespaceOptions, VmNamespace } from './namespace.js';
import { checkNetworkOptions, type NetworkOptions } from './options.js';
import { checkNetworkSupport } from './preflight.js';

export { type GuestNetwork, guestNetwork } from './addresses.js';
export type { Namespace, NamespaceOptions };
export { checkNetworkOptions, checkNetworkSupport, type NetworkOptions };

const maxId = 2 ** 32 - 2;

/** Makes a network namespace for each VM. It touches nothing until the first `create`. */
export class Networks implements AsyncDisposable {
  readonly #namespaces = new Set<VmNamespace>();
  readonly #creating = new Set<Promise<unknown>>();
  #table: Promise<HostTable> | undefined;
  #closing: Promise<void> | undefined;

  async create(options: NetworkOptions, settings: NamespaceOptions = {}): Promise<Namespace> {
    const checked = checkNetworkOptions(options);
    const { tapOwner, signal } = checkOptions('options', settings, ['tapOwner', 'signal']);
    if (tapOwner !== undefined) {
      checkInteger('tapOwner.uid', tapOwner.uid, 0, maxId);
      checkInteger('tapOwner.gid', tapOwner.gid, 0, maxId);
    }
    if (this.#closing) throw closedError('network');
    throwIfAborted(signal);
    const creating = this.#create(checked, settings);
    this.#creating.add(creating);
    return creating.finally(() => this.#creating.delete(creating));
  }

  close(): Promise<void> {
    this.#closing ??= this.#close();
    return this.#closing;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  async #create(options: NetworkOptions, settings: NamespaceOptions): Promise<Namespace> {
    const namespace = new VmNamespace(() => this.#namespaces.delete(namespace));
    try {
      this.#table ??= optional(this.#holdTable());
      const table = this.#table;
      await abortable(table, settings.signal);
      await namespace.build(options, settings);
      if (this.#closing) throw closedError('network');
      if (this.#table !== table) {
        const message = "The nft process that holds the VM network's rules was killed. Try again.";
        throw new VmforkError('TOOL_FAILED', message, { tool: 'nft' });
      }
      this.#namespaces.add(namespace);
      return namespace;
    } catch (error) {
      await namespace.close();
      throw toVmforkError(error);
    }
  }

  async #holdTable(): Promise<HostTable> {
    try {
      await checkNetworkSupport();
      const table = await holdHostTable();
      table.ended.then(() => {
        // Without the table nothing keeps guests from the host's own addresses.
        this.#table = undefined;
        for (const namespace of this.#namespaces) namespace.disconnect();
      });
      return table;
    } catch (error) {
      this.#table = undefined;
      throw error;
    }
  }

  async #close(): Promise<void> {
    await Promise.allSettled(this.#creating);
    await Promise.all(Array.from(this.#namespaces, (namespace) => namespace.close()));
    const table = await this.#table?.catch(() => undefined);
    await table?.close();
  }
}
