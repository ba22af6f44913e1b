import { checkInteger, checkOptions } from '../base/arguments.js';
import { attemptAll, reporting } from '../base/diagnostics.js';
import { VmforkError } from '../base/errors.js';
import { Scope } from '../base/scope.js';
import { abortable, optional } from '../base/waiting.js';
import type { HostTable } from './host-table.js';
import type { Namespace, NamespaceOptions, VmNamespace } from './namespace.js';
import { checkNetworkOptions, closedNetwork, type NetworkOptions } from './options.js';

export { type GuestNetwork, guestNetwork } from './addresses.js';
export type { LearntAddresses } from './learnt.js';
export type { Namespace, NamespaceOptions };
export { checkNetworkOptions, closedNetwork, type NetworkOptions };

const maxId = 2 ** 32 - 2;

/** Makes a network namespace for each VM. It loads and touches nothing until the first `create`. */
export class Networks implements AsyncDisposable {
  readonly #namespaces = new Set<VmNamespace>();
  readonly #scope = new Scope('network');
  #table: Promise<HostTable> | undefined;
  #closing: Promise<void> | undefined;

  async create(options: NetworkOptions, settings: NamespaceOptions = {}): Promise<Namespace> {
    const checked = checkNetworkOptions(options);
    const { tapOwner, signal } = checkOptions('options', settings, ['tapOwner', 'signal']);
    if (tapOwner !== undefined) {
      checkInteger('tapOwner.uid', tapOwner.uid, 0, maxId);
      checkInteger('tapOwner.gid', tapOwner.gid, 0, maxId);
    }
    return this.#scope.run(signal, (signal) => this.#create(checked, { tapOwner, signal }));
  }

  close(): Promise<void> {
    this.#closing ??= this.#close();
    return this.#closing;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  async #create(options: NetworkOptions, settings: NamespaceOptions): Promise<Namespace> {
    const { VmNamespace } = await import('./namespace.js');
    const namespace: VmNamespace = new VmNamespace(() => this.#namespaces.delete(namespace));
    try {
      this.#scope.throwIfClosed();
      this.#table ??= optional(this.#scope.finish(() => this.#holdTable()));
      const table = this.#table;
      await abortable(table, settings.signal);
      await namespace.build(options, settings);
      this.#scope.throwIfClosed();
      if (this.#table !== table) {
        const message = "The nft process that holds the VM network's rules was killed. Try again.";
        throw new VmforkError('TOOL_FAILED', message, { tool: 'nft' });
      }
      this.#namespaces.add(namespace);
      return namespace;
    } catch (error) {
      await namespace.close().catch(reporting('closing a network namespace'));
      throw error;
    }
  }

  async #holdTable(): Promise<HostTable> {
    try {
      await (await import('./preflight.js')).checkNetworkSupport();
      const table = await (await import('./host-table.js')).holdHostTable();
      table.ended.then(() => {
        // Without the table nothing keeps guests from the host's own addresses.
        this.#table = undefined;
        for (const namespace of this.#namespaces) {
          this.#scope.background('disconnecting a VM', namespace.disconnect());
        }
      });
      return table;
    } catch (error) {
      this.#table = undefined;
      throw error;
    }
  }

  async #close(): Promise<void> {
    await this.#scope.close();
    await attemptAll(
      'closing a network namespace',
      Array.from(this.#namespaces, (namespace) => namespace.close()),
    );
    // By now the table is held, or else its failure has cleared this.
    await (await this.#table)?.close();
  }
}
