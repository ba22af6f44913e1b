import { join, resolve } from 'node:path';
import { checkBoolean, checkInteger, checkOptions, checkText } from '../base/arguments.js';
import { reporting } from '../base/diagnostics.js';
import { toVmforkError } from '../base/errors.js';
import { Scope } from '../base/scope.js';
import type { WaitOptions } from '../base/waiting.js';
import { checkRemote, type RemoteOptions } from '../remote/options.js';
import { Blobs } from './blobs/blobs.js';
import { FlatFiles } from './blobs/flat-files.js';
import { collectUnused } from './blobs/image-cache.js';
import { refillReserve } from './blobs/reserve.js';
import { Scratch } from './blobs/scratch.js';
import type { SharedFile } from './blobs/shared-file.js';
import { Catalog } from './catalog/catalog.js';
import { type Amendment, type NewRecord, toAmendEntry, toRecordEntry } from './catalog/history.js';
import type { SuspendedVm } from './catalog/records.js';
import { Compactor } from './compactor.js';
import { type Garbage, writingIn } from './file-system.js';
import { defaultStoreDir, imageCacheDir, prepareDirectory } from './layout.js';
import { Lineage } from './lineage.js';
import { OpenStates } from './open-states.js';
import { checkOrigin, type Origin } from './origin.js';
import type { Cache } from './remote/cache.js';
import type { Remote } from './remote/remote.js';
import type { SavedState } from './saved-state.js';
import type { Snapshot, SnapshotReference } from './snapshot.js';
import { Snapshots } from './snapshots.js';
import { StateWriter } from './state-writer.js';
import { type Claim, Suspensions } from './suspensions.js';
import { checkName, type Json, sum } from './values.js';

export interface StoreOptions {
  /** By default VMFORK_DIR, or else vmfork in the XDG data directory. */
  dir?: string;
  /** @internal This host, which is the default origin of imported files. */
  origin?: Origin;
  /** The budget for cached flat memory files. The default is 8 GiB. */
  cacheBytes?: number;
  /** A bucket for snapshots, such as `s3://bucket/prefix`. By default VMFORK_REMOTE, or else none. */
  remote?: string | RemoteOptions | false;
}

export interface GcOptions extends WaitOptions {
  dryRun?: boolean;
}

export interface GcReport {
  /** What was removed, or in a dry run would be. */
  removed: Garbage[];
  freedBytes: number;
  /** How many stacks of layers were compacted. A dry run compacts none. */
  compacted: number;
}

export interface StoreSize {
  /** What kept snapshots and suspended VMs take on disk, with the records. */
  bytes: number;
  /** What the flat memory files take, and all that was fetched from a bucket. */
  cacheBytes: number;
  snapshots: number;
  suspendedVms: number;
}

interface Parts {
  scope: Scope;
  catalog: Catalog;
  blobs: Blobs;
  flatFiles: FlatFiles;
  origin: Origin | undefined;
  remote: Remote | undefined;
}

const defaultCacheBytes = 8 * 2 ** 30;
const maxLastLockWaitMs = 5000;

/** Snapshots, suspended VMs and lineage in one directory, which several processes may share. */
export class Store implements AsyncDisposable {
  readonly dir: string;
  /** @internal This process's own directory, on the same file system as the layers. It goes when the store closes. */
  readonly scratchDir: string;
  readonly snapshots: Snapshots;
  readonly lineage: Lineage;
  readonly remote: Remote | undefined;
  readonly #scope: Scope;
  readonly #catalog: Catalog;
  readonly #blobs: Blobs;
  readonly #scratch: Scratch;
  readonly #flatFiles: FlatFiles;
  readonly #states: OpenStates;
  readonly #compactor: Compactor;
  readonly #writer: StateWriter;
  readonly #suspensions: Suspensions;
  #closed: Promise<void> | undefined;

  private constructor({ scope, catalog, blobs, flatFiles, origin, remote }: Parts) {
    const { scratch } = blobs;
    this.#scope = scope;
    this.remote = remote;
    this.dir = blobs.dir;
    this.scratchDir = scratch.dir;
    this.#catalog = catalog;
    this.#blobs = blobs;
    this.#scratch = scratch;
    this.#flatFiles = flatFiles;
    this.#states = new OpenStates(scope, catalog, blobs, remote);
    this.#compactor = new Compactor(catalog, blobs, this.#states);
    this.#writer = new StateWriter(catalog, blobs, this.#states, flatFiles, this.#compactor);
    this.#suspensions = new Suspensions(scope, catalog, scratch, this.#states, this.#writer);
    this.snapshots = new Snapshots(
      scope,
      catalog,
      blobs,
      this.#states,
      this.#writer,
      flatFiles,
      origin,
      remote,
    );
    this.lineage = new Lineage(scope, catalog, scratch, this.#states);
  }

  static async open(options: StoreOptions = {}): Promise<Store> {
    checkOptions('options', options, ['dir', 'origin', 'cacheBytes', 'remote']);
    const bucket = checkRemote(options.remote);
    const dir = resolve(checkText('dir', options.dir ?? defaultStoreDir()));
    const origin = options.origin && checkOrigin(options.origin);
    const cacheBytes = checkInteger(
      'cacheBytes',
      options.cacheBytes ?? defaultCacheBytes,
      0,
      Number.MAX_SAFE_INTEGER,
    );

    await prepareDirectory(dir).catch(writingIn(dir));
    const blobs = new Blobs(dir, await Scratch.open(dir));
    try {
      const scope = new Scope('store');
      const remote = bucket && (await (await import('./remote/remote.js')).Remote.open(bucket, scope, blobs));
      const catalog = await Catalog.open(dir);
      const flatFiles = await FlatFiles.open(blobs, (id, signal) => catalog.hasState(id, signal), cacheBytes);
      return new Store({ scope, catalog, blobs, flatFiles, origin, remote });
    } catch (error) {
      await blobs.scratch.close().catch(reporting('removing the scratch directory'));
      throw toVmforkError(error);
    }
  }

  /** Adds a run or a snapshot to the lineage. It never waits and never throws. */
  record(node: NewRecord): void {
    this.#catalog.addHistory(toRecordEntry(node, this.#scratch.lease));
  }

  /** Merges timings and details into a record, or ends a run. It never waits and never throws. */
  amend(id: string, amendment: Amendment): void {
    this.#catalog.addHistory(toAmendEntry(id, amendment));
  }

  /** @internal A new handle. Whether its origin suits this host is for the caller to check. */
  load(snapshot: SnapshotReference, { signal }: WaitOptions = {}): Promise<SavedState> {
    return this.#scope.run(signal, async (signal) => {
      await using state = await this.snapshots.stateOf(snapshot, signal);
      await state.checkPlainDrives(signal);
      return state.clone();
    });
  }

  /** @internal A new handle of the state. */
  snapshotOf(state: SavedState, name?: string): Snapshot {
    return this.snapshots.handleOf(state, name);
  }

  size({ signal }: WaitOptions = {}): Promise<StoreSize> {
    return this.#scope.run(signal, async (signal) => ({
      ...(await this.#catalog.totals(signal)),
      cacheBytes: (await this.#flatFiles.cachedBytes()) + (await (await this.#remoteCache()).bytes()),
    }));
  }

  /** @internal Refuses new calls, finishes the keeps in progress, and aborts the rest. */
  finishCalls(): Promise<void> {
    return this.#scope.close();
  }

  /** @internal A new handle of the state's memory as one flat file, which must not be written to. */
  flatFile(state: SavedState, { signal }: WaitOptions = {}): Promise<SharedFile> {
    return this.#scope.run(signal, (signal) => this.#flatFiles.get(state, signal));
  }

  /** @internal Durable when it resolves. */
  suspend(vm: string, state: SavedState, info: Json, { signal }: WaitOptions = {}): Promise<void> {
    return this.#scope.finish(() => this.#writer.suspend(vm, state, info, signal));
  }

  /** @internal A VM's name is that of its latest run in the lineage. */
  claimSuspended(vm: string, { signal }: WaitOptions = {}): Promise<Claim> {
    return this.#scope.run(signal, (signal) => this.#suspensions.claim(checkName(vm, 'vm'), signal));
  }

  listSuspended({ signal }: WaitOptions = {}): Promise<SuspendedVm[]> {
    return this.#scope.run(signal, (signal) => this.#catalog.listSuspended(signal));
  }

  discardSuspended(vm: string, { signal }: WaitOptions = {}): Promise<void> {
    return this.#scope.finish(() => this.#suspensions.discard(checkName(vm, 'vm'), signal));
  }

  /** Removes what dead processes left behind and unused cached layers, and compacts. Deleting a snapshot does not need it. */
  async gc(options: GcOptions = {}): Promise<GcReport> {
    const { dryRun = false, signal } = checkOptions('options', options, ['dryRun', 'signal']);
    checkBoolean('dryRun', dryRun);
    return this.#scope.run(signal, async (signal) => {
      // What needs no write comes first, since it makes room for the rest.
      const removed = await this.#scratch.collect(dryRun);
      if (!dryRun) await this.#states.cool();
      removed.push(...(await (await this.#remoteCache()).collect(dryRun)));
      const cached = await this.#flatFiles.collect(await this.#catalog.stateIds(signal), dryRun);
      removed.push(...(await this.#catalog.removeOrphans(dryRun, signal)), ...cached);
      const wokenBytes = await this.#suspensions.removeWoken({ dryRun }, signal);
      removed.push(...(await collectUnused(join(this.dir, imageCacheDir), this.scratchDir, dryRun)));
      const compacted = dryRun ? 0 : await this.#compactor.compactNow(signal);
      return { removed, freedBytes: wokenBytes + sum(removed.map(({ bytes }) => bytes)), compacted };
    });
  }

  /** Finishes pending keeps, aborts imports and exports, and closes every snapshot handle. */
  close(): Promise<void> {
    this.#closed ??= this.#close();
    return this.#closed;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** Another process may have filled it, so it counts without a bucket too. */
  async #remoteCache(): Promise<Cache> {
    return (await import('./remote/cache.js')).Cache.open(this.#blobs);
  }

  async #close(): Promise<void> {
    await this.#scope.close();
    await this.#compactor.close();
    await Promise.all([this.#flatFiles.close(), this.snapshots.closeHandles(), this.#states.cool()]);
    await this.#suspensions
      .removeWoken({ ownToo: true }, AbortSignal.timeout(maxLastLockWaitMs))
      .catch(reporting("freeing woken VMs' states, which are left to gc"));
    await this.remote?.close();
    await this.#catalog.close();
    await this.#scratch.close();
    // The room that this process took on a full disk is needed by the next.
    refillReserve(this.dir);
  }
}
