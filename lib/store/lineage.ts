import { setImmediate } from 'node:timers/promises';
import { checkBoolean, checkInteger, checkOptions } from '../base/arguments.js';
import { report } from '../base/diagnostics.js';
import { hasCode } from '../base/errors.js';
import type { Scope } from '../base/scope.js';
import type { WaitOptions } from '../base/waiting.js';
import type { Scratch } from './blobs/scratch.js';
import type { Catalog } from './catalog/catalog.js';
import { type LineageFilter, toQuery } from './catalog/filter.js';
import type { LineageRecord } from './catalog/records.js';
import type { OpenStates } from './open-states.js';
import { checkMetadata, checkName, type Metadata } from './values.js';

export interface LineageTree extends LineageRecord {
  children: LineageTree[];
}

/** A record's id, a VM's id for its latest run, a kept snapshot's name, or anything that has such an id. */
export type LineageReference = string | { readonly id: string };

export interface DepthOptions extends WaitOptions {
  /** How many generations to go down. By default, all. */
  maxDepth?: number;
}

/** The history of every run and snapshot. It holds no pages. */
export class Lineage {
  readonly #scope: Scope;
  readonly #catalog: Catalog;
  readonly #scratch: Scratch;
  readonly #states: OpenStates;

  /** @internal */
  constructor(scope: Scope, catalog: Catalog, scratch: Scratch, states: OpenStates) {
    this.#scope = scope;
    this.#catalog = catalog;
    this.#scratch = scratch;
    this.#states = states;
  }

  async get(id: LineageReference, options: WaitOptions = {}): Promise<LineageRecord> {
    const reference = toId(id);
    const [record] = await this.#query(options, [], (signal) => this.#catalog.getRecord(reference, signal));
    return record as LineageRecord;
  }

  /** The parent first, the root last. */
  async ancestors(id: LineageReference, options: WaitOptions = {}): Promise<LineageRecord[]> {
    const reference = toId(id);
    return this.#query(options, [], (signal) => this.#catalog.ancestors(reference, signal));
  }

  /** Generation by generation. */
  async descendants(id: LineageReference, options: DepthOptions = {}): Promise<LineageRecord[]> {
    return (await this.#subtree(id, options)).slice(1);
  }

  async tree(id: LineageReference, options: DepthOptions = {}): Promise<LineageTree> {
    const records = (await this.#subtree(id, options)) as LineageTree[];
    const seen = new Map<string | null, LineageTree>();
    for (const record of records) {
      record.children = [];
      seen.get(record.parent)?.children.push(record);
      if (seen.set(record.id, record).size % 5000 === 0) await setImmediate();
    }
    return records[0] as LineageTree;
  }

  /** The nearest record that both are or descend from. Null if they are unrelated. */
  async commonAncestor(
    a: LineageReference,
    b: LineageReference,
    options: WaitOptions = {},
  ): Promise<LineageRecord | null> {
    const references = [toId(a), toId(b)] as const;
    const [record] = await this.#query(options, [], (signal) =>
      this.#catalog.commonAncestor(...references, signal),
    );
    return record ?? null;
  }

  /** The records without a parent, oldest first. */
  roots(options: WaitOptions = {}): Promise<LineageRecord[]> {
    return this.#query(options, [], (signal) => this.#catalog.roots(signal));
  }

  async find(filter: LineageFilter = {}, options: WaitOptions = {}): Promise<LineageRecord[]> {
    const query = toQuery(filter);
    return this.#query(options, [], (signal) => this.#catalog.findRecords(query, signal));
  }

  /** Sets these keys of a record's metadata, durably. With `replace`, the other keys are removed. */
  async update(
    id: LineageReference,
    metadata: Metadata,
    options: WaitOptions & { replace?: boolean } = {},
  ): Promise<LineageRecord> {
    const change = [
      toId(id),
      checkMetadata(metadata),
      checkBoolean('replace', options?.replace ?? false),
    ] as const;
    const [record] = await this.#query(options, ['replace'], (signal) =>
      this.#catalog.updateRecord(...change, signal),
    );
    return record as LineageRecord;
  }

  /**
   * Removes the matching records, except those of kept or open snapshots and of running or suspended VMs.
   * Their children move up to the nearest ancestor that stays.
   */
  async prune(
    filter: LineageFilter,
    options: WaitOptions & { dryRun?: boolean } = {},
  ): Promise<{ removed: number }> {
    const query = toQuery(filter);
    const { dryRun = false, signal } = checkOptions('options', options, ['dryRun', 'signal']);
    checkBoolean('dryRun', dryRun);
    return this.#scope.run(signal, async (signal) => {
      await this.#catchUp(signal);
      const ids = (await this.#catalog.findPrunable(query, signal)).filter((id) => !this.#states.has(id));
      return { removed: dryRun ? ids.length : await this.#catalog.prune(query, ids, signal) };
    });
  }

  #subtree(id: LineageReference, options: DepthOptions): Promise<LineageRecord[]> {
    const reference = toId(id);
    const maxDepth = options?.maxDepth;
    if (maxDepth !== undefined) checkInteger('maxDepth', maxDepth, 0, Number.MAX_SAFE_INTEGER);
    return this.#query(options, ['maxDepth'], (signal) => this.#catalog.subtree(reference, maxDepth, signal));
  }

  async #query<Options extends WaitOptions>(
    options: Options,
    otherOptions: (keyof Options & string)[],
    ask: (signal: AbortSignal) => Promise<LineageRecord[]>,
  ): Promise<LineageRecord[]> {
    checkOptions('options', options, [...otherOptions, 'signal']);
    return this.#scope.run(options.signal, async (signal) => {
      await this.#catchUp(signal);
      return ask(signal);
    });
  }

  /** Writes this process's latest records, and ends the runs of processes that have died. */
  async #catchUp(signal: AbortSignal): Promise<void> {
    await this.#catalog.flushHistory(signal);
    const owners = await this.#catalog.runOwners(signal);
    const alive = await Promise.all(owners.map((owner) => this.#scratch.isAlive(owner)));
    const dead = owners.filter((_, index) => !alive[index]);
    if (dead.length === 0) return;
    await this.#catalog.markLost(dead, signal).catch((error: unknown) => {
      if (!hasCode(error, 'DISK_FULL')) throw error;
      report('ending lost runs', error);
    });
  }
}

function toId(reference: LineageReference): string {
  return checkName(typeof reference === 'object' && reference?.id ? reference.id : reference, 'id');
}
