import { setImmediate } from 'node:timers/promises';
import { hasCode } from '../../base/errors.js';
import { Scope } from '../../base/scope.js';
import type { Garbage } from '../file-system.js';
import type { StoredManifest } from '../manifest.js';
import type { Json, Metadata } from '../values.js';
import type { LineageQuery } from './filter.js';
import type { HistoryEntry } from './history.js';
import { HistoryQueue } from './history-queue.js';
import type {
  Changed,
  Holder,
  KeepRequest,
  LineageRecord,
  MergeCandidate,
  Named,
  Page,
  Restacking,
  SnapshotInfo,
  StateEntry,
  SuspendedVm,
  Suspension,
  Totals,
} from './records.js';
import { Lane } from './sqlite/lane.js';
import { lockTimeoutMs } from './sqlite/messages.js';

type Signal = AbortSignal | undefined;

/** Small enough that a wake does not wait long behind one. */
const maxPruneBatch = 1000;

/**
 * The store's records: states, their names, suspended VMs and the lineage. Only sqlite/ knows the database.
 *
 * Requests go to one of three workers, so that a restore waits neither for a long query nor for the write
 * lock. A write whose signal fires has either happened and resolves, or has not and rejects.
 */
export class Catalog {
  /** Short reads. */
  readonly #lookups: Lane;
  /** Reads whose time grows with the store. */
  readonly #scans: Lane;
  readonly #writes: Lane;
  readonly #history: HistoryQueue;
  readonly #scope = new Scope('store');

  private constructor(dir: string) {
    this.#lookups = new Lane(dir, { isReadOnly: true, depth: Number.POSITIVE_INFINITY });
    this.#scans = new Lane(dir, { isReadOnly: true, depth: 1 });
    this.#writes = new Lane(dir, { isReadOnly: false, depth: 1, unwritten: () => this.#history.unwritten });
    this.#history = new HistoryQueue((batch, signal, since) =>
      this.#writes.call('writeHistory', [batch], { signal, deadline: since + lockTimeoutMs }),
    );
  }

  static async open(dir: string): Promise<Catalog> {
    const catalog = new Catalog(dir);
    try {
      catalog.#lookups.start();
      await catalog.#writes.call('open', []);
      await catalog.#lookups.call('open', []);
      catalog.#scope.background('loading the parser of manifests', catalog.#lookups.call('loadParser', []));
      return catalog;
    } catch (error) {
      await catalog.close();
      throw error;
    }
  }

  async close(): Promise<void> {
    await Promise.all([this.#history.close(), this.#scope.close()]);
    await Promise.all([this.#lookups.close(), this.#scans.close()]);
    // The last connection to close folds the WAL into the database.
    await this.#writes.close();
  }

  // States and their blobs

  readState(id: string, signal?: Signal): Promise<StateEntry | undefined> {
    return this.#lookups.call('readState', [id], { signal });
  }

  hasState(id: string, signal: Signal): Promise<boolean> {
    return this.#lookups.call('hasState', [id], { signal });
  }

  stateIds(signal: Signal): Promise<string[]> {
    return this.#scans.call('storedStateIds', [], { signal });
  }

  /** Which of these blobs the store has. */
  async storedBlobs(names: readonly string[], signal: Signal): Promise<Set<string>> {
    return new Set(await this.#lookups.call('storedFiles', [names], { signal }));
  }

  totals(signal: Signal): Promise<Totals> {
    return this.#scans.call('totals', [], { signal });
  }

  /** Removes the blobs that no state names. */
  removeOrphans(dryRun: boolean, signal: Signal): Promise<Garbage[]> {
    return this.#writes.call('removeOrphans', [dryRun], { signal });
  }

  /** Those of `layers` that would stay if the holder let go. Nothing if that would not free its state. */
  layersSharedBeyond(
    layers: readonly string[],
    holder: Holder,
    signal: Signal,
  ): Promise<string[] | undefined> {
    return this.#lookups.call('layersSharedBeyond', [layers, holder], { signal });
  }

  findMergeCandidate(
    skipped: readonly string[],
    signal: Signal,
  ): Promise<{ candidate: MergeCandidate | undefined; searchMs: number }> {
    return this.#scans.call('findMergeCandidate', [skipped], { signal });
  }

  restack(
    restackings: readonly Restacking[],
    merged: readonly string[],
    staging: string,
    signal: Signal,
  ): Promise<{ applied: boolean }> {
    return this.#freeing(this.#writes.call('restack', [restackings, merged, staging], { signal }));
  }

  // Names

  findSnapshot(nameOrId: string, signal: Signal): Promise<Named | undefined> {
    return this.#lookups.call('findSnapshot', [nameOrId], { signal });
  }

  /** ALREADY_EXISTS if keeping the state `id` would be refused. */
  async checkNameFree(id: string, { name, replace }: KeepRequest, signal: Signal): Promise<void> {
    if (name !== undefined && !replace)
      await this.#lookups.call('checkNameFree', [name, id, false], { signal });
  }

  describeSnapshot(id: string, name: string | null, signal: Signal): Promise<SnapshotInfo | undefined> {
    return this.#lookups.call('describeSnapshot', [id, name], { signal });
  }

  listSnapshots(signal: Signal): Promise<SnapshotInfo[]> {
    return allPages((after) => this.#lookups.call('listSnapshots', [after], { signal }));
  }

  /** Does nothing but give the blobs that are `missing`, unless the store or `staging` has them all. */
  async keep(
    manifest: StoredManifest,
    staging: string,
    request: KeepRequest,
    signal: Signal,
  ): Promise<Changed<{ missing: string[]; name: string }>> {
    await this.#history.flush(signal);
    return this.#freeing(this.#writes.call('keepSnapshot', [manifest, staging, request], { signal }));
  }

  deleteSnapshot(nameOrId: string, signal: Signal): Promise<Changed<{ found: boolean }>> {
    return this.#freeing(this.#writes.call('deleteSnapshot', [nameOrId], { signal }));
  }

  // Suspended VMs

  /** Treats blobs as `keep` does. */
  async suspend(
    manifest: StoredManifest,
    staging: string,
    request: { vm: string; info: Json; lease: string },
    signal: Signal,
  ): Promise<Changed<{ missing: string[] }>> {
    await this.#history.flush(signal);
    return this.#freeing(this.#writes.call('suspendVm', [manifest, staging, request], { signal }));
  }

  findSuspended(idOrName: string, signal: Signal): Promise<Suspension> {
    return this.#lookups.call('findSuspended', [idOrName], { signal });
  }

  listSuspended(signal: Signal): Promise<SuspendedVm[]> {
    return allPages((after) => this.#lookups.call('listSuspended', [after], { signal }));
  }

  listWoken(signal: Signal): Promise<(Suspension & { ownBytes: number })[]> {
    return this.#lookups.call('listWoken', [], { signal });
  }

  /** False if the suspension has changed since it was read. */
  setClaim(suspension: Suspension, claim: string | null, signal: Signal): Promise<boolean> {
    return this.#writes.call('setClaim', [suspension, claim], { signal });
  }

  markWoken(suspension: Suspension, signal: Signal): Promise<void> {
    return this.#writes.call('markWoken', [suspension], { signal });
  }

  removeSuspended(suspension: Suspension, signal: Signal): Promise<Changed<{ found: boolean }>> {
    return this.#freeing(this.#writes.call('removeSuspended', [suspension], { signal }));
  }

  // The lineage. Its queries see the history up to the last `flushHistory`.

  addHistory(entry: HistoryEntry): void {
    this.#history.add(entry);
  }

  flushHistory(signal: Signal): Promise<void> {
    return this.#history.flush(signal);
  }

  /** The leases of the processes that have runs without an ending. */
  runOwners(signal: Signal): Promise<string[]> {
    return this.#lookups.call('runOwners', [], { signal });
  }

  markLost(owners: readonly string[], signal: Signal): Promise<void> {
    return this.#writes.call('markLost', [owners], { signal });
  }

  getRecord(reference: string, signal: Signal): Promise<LineageRecord[]> {
    return parsePages(this.#lookups.call('getNode', [reference], { signal }));
  }

  ancestors(reference: string, signal: Signal): Promise<LineageRecord[]> {
    return parsePages(this.#scans.call('ancestors', [reference], { signal }));
  }

  /** The record itself comes first, and every other after its parent. */
  subtree(reference: string, maxDepth: number | undefined, signal: Signal): Promise<LineageRecord[]> {
    return parsePages(this.#scans.call('withDescendants', [reference, maxDepth], { signal }));
  }

  commonAncestor(a: string, b: string, signal: Signal): Promise<LineageRecord[]> {
    return parsePages(this.#scans.call('commonAncestor', [a, b], { signal }));
  }

  roots(signal: Signal): Promise<LineageRecord[]> {
    return parsePages(this.#scans.call('roots', [], { signal }));
  }

  findRecords(query: LineageQuery, signal: Signal): Promise<LineageRecord[]> {
    return parsePages(this.#scans.call('findNodes', [query], { signal }));
  }

  updateRecord(
    reference: string,
    metadata: Metadata,
    replace: boolean,
    signal: Signal,
  ): Promise<LineageRecord[]> {
    return parsePages(this.#writes.call('updateNode', [reference, metadata, replace], { signal }));
  }

  /** The ids of the matching records that nothing in the store needs, oldest first. */
  findPrunable(query: LineageQuery, signal: Signal): Promise<string[]> {
    return this.#scans.call('findPrunable', [query], { signal });
  }

  /** Removes those of the records that still match, a batch at a time. Gives their number. */
  async prune(query: LineageQuery, ids: readonly string[], signal: Signal): Promise<number> {
    let removed = 0;
    for (let done = 0, size = maxPruneBatch; done < ids.length; ) {
      try {
        removed += await this.#writes.call('pruneNodes', [query, ids.slice(done, done + size)], { signal });
        done += size;
      } catch (error) {
        // On a full disk, a batch has to fit into the reserve.
        if (size === 1 || !hasCode(error, 'DISK_FULL')) throw error;
        size = Math.ceil(size / 4);
      }
    }
    return removed;
  }

  /** Freed blobs are unlinked under the lock. If another process got it first, the caller does not wait. */
  async #freeing<Result extends { unremoved: string[] }>(writing: Promise<Result>): Promise<Result> {
    const result = await writing;
    if (result.unremoved.length > 0) {
      const removing = this.#scope.run(undefined, (signal) =>
        this.#writes.call('removeUnlisted', [result.unremoved], { signal }),
      );
      this.#scope.background('removing freed files, which are left to gc', removing);
    }
    return result;
  }
}

async function allPages<Item>(read: (after: number) => Promise<Page<Item>>): Promise<Item[]> {
  const all: Item[] = [];
  for (let after: number | undefined = 0; after !== undefined; ) {
    const { items, next }: Page<Item> = await read(after);
    all.push(...items);
    after = next;
  }
  return all;
}

async function parsePages(reading: Promise<string[]>): Promise<LineageRecord[]> {
  const records: LineageRecord[] = [];
  for (const page of await reading) {
    if (records.length > 0) await setImmediate();
    records.push(...(JSON.parse(page) as LineageRecord[]));
  }
  return records;
}
