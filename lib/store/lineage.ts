import { setImmediate } from 'node:timers/promises';
import { checkBoolean, checkInteger, checkOptions } from '../base/arguments.js';
import { hasCode } from '../base/errors.js';
import { abortable, type WaitOptions } from '../base/waiting.js';
import { isLeaseAlive } from './context.js';
import type { Pages } from './database/queries.js';
import type { Ending } from './history-entries.js';
import { type LineageFilter, toQuery } from './lineage-filter.js';
import type { StoreParts } from './parts.js';
import { checkMetadata, checkName, type Json, type Metadata } from './values.js';

/** A run of a VM, or a snapshot. It is plain JSON; times are ISO 8601. */
export interface LineageRecord {
  id: string;
  kind: 'run' | 'snapshot';
  /** For a snapshot, the run that it was taken from. For a run, the snapshot that it started from. */
  parent: string | null;
  vm: string | null;
  name: string | null;
  createdAt: string;
  /** Null for a snapshot, and for a run that goes on. The reason is 'lost' if its process died. */
  ended: (Ending & { at: string }) | null;
  /** Whether this is a snapshot that the store has now. */
  kept: boolean;
  metadata: Metadata;
  timings: Record<string, number>;
  details: Json;
}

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
  readonly #parts: StoreParts;

  /** @internal */
  constructor(parts: StoreParts) {
    this.#parts = parts;
  }

  async get(id: LineageReference, options: WaitOptions = {}): Promise<LineageRecord> {
    const reference = toId(id);
    const [record] = await this.#query(options, [], () => this.#parts.database.call('getNode', reference));
    return record as LineageRecord;
  }

  /** The parent first, the root last. */
  async ancestors(id: LineageReference, options: WaitOptions = {}): Promise<LineageRecord[]> {
    const reference = toId(id);
    return this.#query(options, [], () => this.#parts.database.call('ancestors', reference));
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
    const [record] = await this.#query(options, [], () =>
      this.#parts.database.call('commonAncestor', ...references),
    );
    return record ?? null;
  }

  /** The records without a parent, oldest first. */
  roots(options: WaitOptions = {}): Promise<LineageRecord[]> {
    return this.#query(options, [], () => this.#parts.database.call('roots'));
  }

  async find(filter: LineageFilter = {}, options: WaitOptions = {}): Promise<LineageRecord[]> {
    const query = toQuery(filter);
    return this.#query(options, [], () => this.#parts.database.call('findNodes', query));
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
    const [record] = await this.#query(options, ['replace'], () =>
      this.#parts.database.call('updateNode', ...change),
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
    const { activity, database, states } = this.#parts;
    return activity.run(signal, async (signal) => {
      await abortable(this.#endLostRuns(), signal);
      return { removed: await abortable(database.call('pruneNodes', query, states.ids(), dryRun), signal) };
    });
  }

  #subtree(id: LineageReference, options: DepthOptions): Promise<LineageRecord[]> {
    const reference = toId(id);
    const maxDepth = options?.maxDepth;
    if (maxDepth !== undefined) checkInteger('maxDepth', maxDepth, 0, Number.MAX_SAFE_INTEGER);
    return this.#query(options, ['maxDepth'], () =>
      this.#parts.database.call('withDescendants', reference, maxDepth),
    );
  }

  async #query<Options extends WaitOptions>(
    options: Options,
    otherOptions: (keyof Options & string)[],
    ask: () => Promise<Pages>,
  ): Promise<LineageRecord[]> {
    checkOptions('options', options, [...otherOptions, 'signal']);
    return this.#parts.activity.run(options.signal, async (signal) => {
      await abortable(this.#endLostRuns(), signal);
      const records: LineageRecord[] = [];
      for (const page of await abortable(ask(), signal)) {
        if (records.length > 0) await setImmediate();
        records.push(...(JSON.parse(page) as LineageRecord[]));
      }
      return records;
    });
  }

  async #endLostRuns(): Promise<void> {
    const { database } = this.#parts;
    const owners = await database.call('runOwners');
    const alive = await Promise.all(owners.map((owner) => isLeaseAlive(this.#parts, owner)));
    const dead = owners.filter((_, index) => !alive[index]);
    if (dead.length === 0) return;
    await database.call('markLost', dead).catch((error: unknown) => {
      if (!hasCode(error, 'DISK_FULL')) throw error;
    });
  }
}

function toId(reference: LineageReference): string {
  return checkName(typeof reference === 'object' && reference?.id ? reference.id : reference, 'id');
}
