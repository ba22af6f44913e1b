import { join, resolve } from 'node:path';
import { checkBoolean, checkInteger, checkOptions, checkText } from '../base/arguments.js';
import { rethrow } from '../base/errors.js';
import { Lease } from '../base/lease.js';
import { abortable, ignore, type WaitOptions } from '../base/waiting.js';
import { Activity } from './activity.js';
import { Database } from './database/client.js';
import type { SuspendedVm } from './database/suspended.js';
import { collectGarbage, type GcReport } from './gc.js';
import { type Amendment, type NewRecord, toAmendEntry, toRecordEntry } from './history-entries.js';
import { defaultStoreDir, prepareDirectory } from './layout.js';
import { Lineage } from './lineage.js';
import { checkLinkedDrives } from './linked-drives.js';
import { checkOrigin, type Origin } from './origin.js';
import { assembleParts, type SnapshotReference, type StoreParts } from './parts.js';
import type { SavedState } from './saved-state.js';
import type { SharedFile } from './shared-file.js';
import { Snapshot } from './snapshot.js';
import { Snapshots } from './snapshots.js';
import type { Claim } from './suspensions.js';
import { checkName, type Json } from './values.js';

export interface StoreOptions {
  /** By default VMFORK_DIR, or else vmfork in the XDG data directory. */
  dir?: string;
  /** @internal This host, which is the default origin of imported files. */
  origin?: Origin;
  /** The budget for cached flat memory files. The default is 8 GiB. */
  cacheBytes?: number;
}

export interface GcOptions extends WaitOptions {
  dryRun?: boolean;
}

export interface StoreSize {
  /** What kept snapshots and suspended VMs take on disk, with the records. */
  bytes: number;
  /** What cached flat memory files take. */
  cacheBytes: number;
  snapshots: number;
  suspendedVms: number;
}

const defaultCacheBytes = 8 * 2 ** 30;

/** Snapshots, suspended VMs and lineage in one directory, which several processes may share. */
export class Store implements AsyncDisposable {
  readonly dir: string;
  /** @internal This process's own directory, on the same file system as the layers. It goes when the store closes. */
  readonly scratchDir: string;
  readonly snapshots: Snapshots;
  readonly lineage: Lineage;
  readonly #parts: StoreParts;
  readonly #lease: Lease;
  #closed: Promise<void> | undefined;

  private constructor(parts: StoreParts, lease: Lease) {
    this.dir = parts.dir;
    this.scratchDir = parts.scratchDir;
    this.#parts = parts;
    this.#lease = lease;
    this.snapshots = new Snapshots(this, parts);
    this.lineage = new Lineage(parts);
  }

  static async open(options: StoreOptions = {}): Promise<Store> {
    checkOptions('options', options, ['dir', 'origin', 'cacheBytes']);
    const dir = resolve(checkText('dir', options.dir ?? defaultStoreDir()));
    const origin = options.origin && checkOrigin(options.origin);
    const cacheBytes = checkInteger(
      'cacheBytes',
      options.cacheBytes ?? defaultCacheBytes,
      0,
      Number.MAX_SAFE_INTEGER,
    );

    await prepareDirectory(dir).catch(rethrow);
    const database = await Database.open(dir);
    try {
      await Lease.sweep(join(dir, 'scratch')).catch(ignore);
      const lease = await Lease.create(join(dir, 'scratch'));
      const activity = new Activity();
      const context = { dir, scratchDir: lease.dir, lease: lease.id, origin, database, activity };
      return new Store(await assembleParts(context, cacheBytes), lease);
    } catch (error) {
      await database.close();
      return rethrow(error);
    }
  }

  /** Adds a run or a snapshot to the lineage. It never waits and never throws. */
  record(node: NewRecord): void {
    this.#parts.database.addHistory(toRecordEntry(node, this.#parts.lease));
  }

  /** Merges timings and details into a record, or ends a run. It never waits and never throws. */
  amend(id: string, amendment: Amendment): void {
    this.#parts.database.addHistory(toAmendEntry(id, amendment));
  }

  /** @internal A new reference. Whether its origin suits this host is for the caller to check. */
  load(snapshot: SnapshotReference, { signal }: WaitOptions = {}): Promise<SavedState> {
    return this.#parts.activity.run(signal, async (signal) => {
      const state = await this.#parts.acquire(snapshot, signal);
      try {
        await checkLinkedDrives(state.linked);
        return state;
      } catch (error) {
        await state.close();
        throw error;
      }
    });
  }

  /** @internal A new handle of the state. */
  snapshotOf(state: SavedState, name?: string): Snapshot {
    return new Snapshot({ parts: this.#parts, lineage: this.lineage }, state, name);
  }

  size({ signal }: WaitOptions = {}): Promise<StoreSize> {
    const { activity, database, flatFiles } = this.#parts;
    return activity.run(signal, async (signal) => ({
      ...(await abortable(database.callNow('totals'), signal)),
      cacheBytes: await flatFiles.cachedBytes(),
    }));
  }

  /** @internal Refuses new calls, finishes the keeps in progress, and aborts the rest. */
  finishCalls(): Promise<void> {
    return this.#parts.activity.close();
  }

  /** @internal A new reference to the state's memory as one flat file, which must not be written to. */
  flatFile(state: SavedState, { signal }: WaitOptions = {}): Promise<SharedFile> {
    return this.#parts.activity.run(signal, (signal) => this.#parts.flatFiles.get(state, signal));
  }

  /** @internal Durable when it resolves. The caller keeps its reference to the state. */
  suspend(vm: string, state: SavedState, info: Json, { signal }: WaitOptions = {}): Promise<void> {
    return this.#parts.activity.finish(() => this.#parts.keeper.suspend(vm, state, info, signal));
  }

  /** @internal A VM's name is that of its latest run in the lineage. */
  claimSuspended(vm: string, { signal }: WaitOptions = {}): Promise<Claim> {
    return this.#parts.activity.run(signal, (signal) =>
      this.#parts.suspensions.claim(checkName(vm, 'vm'), signal),
    );
  }

  listSuspended(): Promise<SuspendedVm[]> {
    return this.#parts.activity.finish(() => this.#parts.database.call('listSuspended'));
  }

  discardSuspended(vm: string): Promise<void> {
    return this.#parts.activity.finish(() => this.#parts.suspensions.discard(checkName(vm, 'vm')));
  }

  /** Removes what dead processes left behind, and compacts. Deleting a snapshot does not need it. */
  async gc(options: GcOptions = {}): Promise<GcReport> {
    const { dryRun = false, signal } = checkOptions('options', options, ['dryRun', 'signal']);
    checkBoolean('dryRun', dryRun);
    const { activity } = this.#parts;
    return activity.run(signal, (signal) =>
      abortable(
        activity.finish(() => collectGarbage(this.#parts, dryRun)),
        signal,
      ),
    );
  }

  /** Finishes pending keeps, aborts imports and exports, and closes every snapshot handle. */
  close(): Promise<void> {
    this.#closed ??= this.#close();
    return this.#closed;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  async #close(): Promise<void> {
    const { activity, compactor, states, suspensions, database } = this.#parts;
    await activity.close();
    await compactor.close();
    await Promise.all([this.#parts.releaseHandles(), states.cool()]);
    await suspensions.removeWoken({ ownToo: true }).catch(ignore);
    await database.close();
    await this.#lease.close();
  }
}
