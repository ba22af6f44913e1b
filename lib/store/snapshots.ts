import { EventEmitter } from 'node:events';
import type { Writable } from 'node:stream';
import { checkBoolean, checkOptions } from '../base/arguments.js';
import { attemptAll, reporting } from '../base/diagnostics.js';
import { unless, VmforkError } from '../base/errors.js';
import type { Scope } from '../base/scope.js';
import { abortable, type WaitOptions } from '../base/waiting.js';
import type { Blobs } from './blobs/blobs.js';
import type { FlatFiles } from './blobs/flat-files.js';
import type { Catalog } from './catalog/catalog.js';
import { toAmendEntry } from './catalog/history.js';
import type { SnapshotInfo } from './catalog/records.js';
import type { SnapshotDiff } from './diff.js';
import { noSuchSnapshot, type OpenStates } from './open-states.js';
import type { Origin } from './origin.js';
import { checkPushOptions, type Pushed, type PushOptions } from './remote/push-options.js';
import type { Remote } from './remote/remote.js';
import type { SavedState } from './saved-state.js';
import { checkReference, Snapshot, type SnapshotOwner, type SnapshotReference } from './snapshot.js';
import type { StateWriter } from './state-writer.js';
import type { Exported, ExportOptions } from './transfer/export.js';
import type { ImportArchiveOptions, ImportOptions } from './transfer/import.js';
import { checkName } from './values.js';
import type { Verification } from './verify.js';

export interface GetSnapshotOptions extends WaitOptions {
  /** Does not look in the bucket. */
  local?: boolean;
}

// What no fork or restore needs is loaded by its first call, so that importing vmfork stays quick.

/** The kept snapshots of a store. */
export class Snapshots {
  readonly #scope: Scope;
  readonly #catalog: Catalog;
  readonly #blobs: Blobs;
  readonly #states: OpenStates;
  readonly #writer: StateWriter;
  readonly #flatFiles: FlatFiles;
  readonly #origin: Origin | undefined;
  readonly #remote: Remote | undefined;
  readonly #owner: SnapshotOwner;

  /** @internal */
  constructor(
    scope: Scope,
    catalog: Catalog,
    blobs: Blobs,
    states: OpenStates,
    writer: StateWriter,
    flatFiles: FlatFiles,
    origin: Origin | undefined,
    remote: Remote | undefined,
  ) {
    this.#scope = scope;
    this.#catalog = catalog;
    this.#blobs = blobs;
    this.#states = states;
    this.#writer = writer;
    this.#flatFiles = flatFiles;
    this.#origin = origin;
    this.#remote = remote;
    this.#owner = {
      scope,
      handles: new Set(),
      keep: (state, request, signal) => writer.keep(state, request, signal),
      describe: async (state, name, signal) => {
        await using held = state.clone();
        return await (await import('./snapshot-info.js')).describeState(catalog, held, name, signal);
      },
    };
  }

  /** A handle, which stays usable even if the snapshot is deleted. Close it. */
  async get(nameOrId: string, options: GetSnapshotOptions = {}): Promise<Snapshot> {
    const { local = false } = checkOptions('options', options, ['local', 'signal']);
    return this.#scope.run(options.signal, async (signal) => {
      const found = await this.#states.find(
        checkName(nameOrId, 'snapshot'),
        signal,
        checkBoolean('local', local),
      );
      await using state = found.state;
      return this.handleOf(state, found.name);
    });
  }

  /** One entry for each name, oldest first. */
  list(options: WaitOptions = {}): Promise<SnapshotInfo[]> {
    return this.#run(options, (signal) => this.#catalog.listSnapshots(signal));
  }

  /** Frees what no other snapshot uses. Descendants, open handles and running VMs are not affected. */
  delete(snapshot: SnapshotReference, options: WaitOptions = {}): Promise<{ freedBytes: number }> {
    return this.#scope.finish(async () => {
      const reference = checkReference(snapshot);
      const { signal } = checkOptions('options', options, ['signal']);
      const removal = await this.#catalog.deleteSnapshot(reference, signal);
      if (!removal.found) throw noSuchSnapshot(reference);
      await this.#writer.tidyAfter(removal);
      return { freedBytes: removal.freedBytes };
    });
  }

  /** The memory and the disk blocks in which two snapshots differ. Pages that they share are not read. */
  diff(a: SnapshotReference, b: SnapshotReference, options: WaitOptions = {}): Promise<SnapshotDiff> {
    return this.#run(options, async (signal) => {
      await using first = await this.stateOf(a, signal);
      await using second = await this.stateOf(b, signal);
      const { diffStates } = await import('./diff.js');
      return await diffStates(first, second, this.#blobs.scratch.dir, signal);
    });
  }

  /** Reads every page of a kept snapshot, and names what is damaged. */
  verify(snapshot: SnapshotReference, options: WaitOptions = {}): Promise<Verification> {
    return this.#run(options, async (signal) => {
      const reference = checkReference(snapshot);
      const { Verifier } = await import('./verify.js');
      return new Verifier(this.#catalog, this.#blobs, this.#flatFiles).verify(reference, signal);
    });
  }

  /** Writes a directory that Firecracker loads without vmfork, or one gzip tar. Never overwrites. */
  async export(
    snapshot: SnapshotReference,
    destination: string | Writable,
    options: ExportOptions = {},
  ): Promise<Exported> {
    checkOptions('options', options, ['format', 'signal']);
    listenTo(destination, 'writing to the stream of an export');
    return this.#scope.run(options.signal, async (signal) => {
      await using state = await this.stateOf(snapshot, signal);
      const { checkDestination, writeExport } = await import('./transfer/export.js');
      const target = checkDestination(destination, options);
      const wanted = typeof snapshot === 'string' ? snapshot : (snapshot.name ?? null);
      const info = await this.#catalog.describeSnapshot(state.id, wanted, signal);
      const name = info && info.name !== state.id ? info.name : null;
      return await writeExport(state, { name, metadata: info?.metadata ?? {} }, target, signal);
    });
  }

  /** Uploads what the bucket lacks of a snapshot, which need not be kept. Other hosts find it once this resolves. */
  async push(snapshot: SnapshotReference, options: PushOptions = {}): Promise<Pushed> {
    const { replace = false, rehearse, onProgress } = checkPushOptions(options);
    const remote = this.#remote;
    if (!remote) {
      throw new VmforkError(
        'INVALID_STATE',
        'There is no bucket to push to. Set VMFORK_REMOTE or the option remote, as s3://bucket/prefix.',
      );
    }
    return this.#scope.run(options.signal, async (signal) => {
      const found =
        snapshot instanceof Snapshot
          ? { state: snapshot.state.clone(), name: snapshot.name }
          : await this.#states.find(checkReference(snapshot), signal);
      await using state = found.state;
      await this.#catalog.flushHistory(signal);
      const [record] = (await this.#catalog.getRecord(state.id, signal).catch(unless('NOT_FOUND'))) ?? [];
      const onCopy =
        rehearse &&
        (async (watched: SavedState): Promise<void> => {
          await using copy = this.handleOf(watched, undefined);
          await abortable(rehearse(copy), signal);
        });
      return await remote.push(
        state,
        {
          ...{
            name: options.name ?? found.name ?? state.id,
            metadata: record?.metadata ?? {},
            replace,
            onProgress,
          },
          rehearse: onCopy || undefined,
          runBriefly: rehearse === false ? undefined : remote.runBriefly,
        },
        signal,
      );
    });
  }

  /** Copies a snapshot in and keeps it. Close the handle. */
  import(options: ImportOptions): Promise<Snapshot> {
    const given = options?.signal instanceof AbortSignal ? options.signal : undefined;
    return this.#scope.run(given, async (signal) => {
      listenTo((options as ImportArchiveOptions | undefined)?.archive, 'reading the stream of an import');
      const { Importer } = await import('./transfer/import.js');
      const importer = new Importer(this.#catalog, this.#blobs, this.#origin);
      const { request, details, ...imported } = await importer.read(options, signal);
      await using state = imported.state;
      const name = await this.#writer.keep(state, request, signal);
      this.#catalog.addHistory(toAmendEntry(state.id, { details }));
      return this.handleOf(state, name);
    });
  }

  /** @internal A new handle. */
  async stateOf(snapshot: SnapshotReference, signal: AbortSignal): Promise<SavedState> {
    if (snapshot instanceof Snapshot) return snapshot.state.clone();
    return (await this.#states.find(checkReference(snapshot), signal)).state;
  }

  /** @internal Clones the state. */
  handleOf(state: SavedState, name: string | undefined): Snapshot {
    this.#states.register(state);
    return new Snapshot(this.#owner, state, name);
  }

  /** @internal */
  closeHandles(): Promise<void> {
    const closing = Array.from(this.#owner.handles, (state) => state.close());
    this.#owner.handles.clear();
    return attemptAll('closing a snapshot', closing);
  }

  async #run<Result>(options: WaitOptions, work: (signal: AbortSignal) => Promise<Result>): Promise<Result> {
    return this.#scope.run(checkOptions('options', options, ['signal']).signal, work);
  }
}

/** A stream that fails before its transfer has begun must fail that transfer, and not the process. */
function listenTo(stream: unknown, during: string): void {
  if (stream instanceof EventEmitter) stream.on('error', reporting(during));
}
