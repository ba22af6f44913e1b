import { resolve } from 'node:path';
import type { Writable } from 'node:stream';
import { checkChoice, checkOptions, checkText, wrongType } from '../base/arguments.js';
import { VmforkError } from '../base/errors.js';
import { abortable, ignore, type WaitOptions } from '../base/waiting.js';
import type { ByteRange } from '../memory/index.js';
import type { SnapshotInfo } from './database/names.js';
import { checkLinkedDrives } from './linked-drives.js';
import { noSuchSnapshot } from './open-states.js';
import { checkReference, type SnapshotReference, type StoreParts } from './parts.js';
import { releaseAfter, type SavedState } from './saved-state.js';
import type { Snapshot } from './snapshot.js';
import type { Store } from './store.js';
import { type FirecrackerFiles, writeFirecrackerFiles } from './transfer/firecracker-files.js';
import { type ImportOptions, readImport } from './transfer/import.js';
import { writeArchive } from './transfer/write-archive.js';
import { checkName, sum } from './values.js';
import { type Verification, verifySnapshot } from './verify.js';

export interface SnapshotDiff {
  /** Whole pages of guest memory, as offsets in Firecracker's memory file. */
  ranges: ByteRange[];
  bytes: number;
}

export interface ExportOptions extends WaitOptions {
  /** By default an archive for a stream or a path that ends in .tar.gz or .tgz, and otherwise a directory. */
  format?: 'firecracker' | 'archive';
}

export type Exported = ({ format: 'firecracker' } & FirecrackerFiles) | { format: 'archive' };

/** The kept snapshots of a store. */
export class Snapshots {
  readonly #store: Store;
  readonly #parts: StoreParts;

  /** @internal */
  constructor(store: Store, parts: StoreParts) {
    this.#store = store;
    this.#parts = parts;
  }

  /** A handle, which stays usable even if the snapshot is deleted. Close it. */
  get(nameOrId: string, options: WaitOptions = {}): Promise<Snapshot> {
    return this.#run(options, async (signal) => {
      const { state, name } = await this.#parts.states.find(checkName(nameOrId, 'snapshot'), signal);
      return releaseAfter(state, async () => this.#store.snapshotOf(state, name));
    });
  }

  /** One entry for each name, oldest first. */
  list(options: WaitOptions = {}): Promise<SnapshotInfo[]> {
    return this.#run(options, async (signal) => {
      const all: SnapshotInfo[] = [];
      for (let after: number | undefined = 0; after !== undefined; ) {
        const page: { infos: SnapshotInfo[]; next: number | undefined } = await abortable(
          this.#parts.database.call('listSnapshots', after),
          signal,
        );
        all.push(...page.infos);
        after = page.next;
      }
      return all;
    });
  }

  /** Frees what no other snapshot uses. Descendants, open handles and running VMs are not affected. */
  delete(snapshot: SnapshotReference): Promise<{ freedBytes: number }> {
    const { activity, database, keeper } = this.#parts;
    return activity.finish(async () => {
      const reference = checkReference(snapshot);
      const removal = await database.call('deleteSnapshot', reference);
      if (!removal.found) throw noSuchSnapshot(reference);
      await keeper.tidyAfter(removal);
      return { freedBytes: removal.freedBytes };
    });
  }

  /** The memory in which two snapshots differ. Pages that they share are not read. */
  diff(a: SnapshotReference, b: SnapshotReference, options: WaitOptions = {}): Promise<SnapshotDiff> {
    return this.#run(options, (signal) =>
      this.#using(a, signal, ({ memory: before }) =>
        this.#using(b, signal, async ({ memory: after }) => {
          if (before.size !== after.size) {
            const message = `These snapshots have ${before.size} and ${after.size} bytes of memory. Compare two of one size.`;
            throw new VmforkError('INCOMPATIBLE', message);
          }
          const ranges = await before.diff(after, { signal });
          return { ranges, bytes: sum(ranges.map(({ length }) => length)) };
        }),
      ),
    );
  }

  /** Reads every page of a kept snapshot, and names what is damaged. */
  verify(snapshot: SnapshotReference, options: WaitOptions = {}): Promise<Verification> {
    return this.#run(options, (signal) => verifySnapshot(this.#parts, checkReference(snapshot), signal));
  }

  /** Writes a directory that Firecracker loads without vmfork, or one gzip tar. Never overwrites. */
  async export(
    snapshot: SnapshotReference,
    destination: string | Writable,
    options: ExportOptions = {},
  ): Promise<Exported> {
    checkOptions('options', options, ['format', 'signal']);
    const target =
      typeof destination === 'string' ? resolve(checkText('destination', destination)) : destination;
    const isPath = typeof target === 'string';
    if (!isPath && typeof target?.write !== 'function')
      throw wrongType('destination', 'a path or a Writable', target);
    const usual = isPath && !/\.(tar\.gz|tgz)$/.test(target) ? 'firecracker' : 'archive';
    const format = checkChoice('format', options.format ?? usual, ['firecracker', 'archive']);
    if (format === 'firecracker' && !isPath)
      throw wrongType('destination', "a path for Firecracker's files", target);

    // A stream that fails before the writing starts must fail this call, and not the process.
    if (!isPath) target.on('error', ignore);
    return this.#parts.activity.run(options.signal, (signal) =>
      this.#using(snapshot, signal, async (state): Promise<Exported> => {
        await checkLinkedDrives(state.linked);
        if (format === 'firecracker')
          return { format, ...(await writeFirecrackerFiles(state, target as string, signal)) };
        const wanted = typeof snapshot === 'string' ? snapshot : (snapshot.name ?? null);
        const info = await this.#parts.database.call('describeSnapshot', state.id, wanted);
        const name = info && info.name !== state.id ? info.name : null;
        await writeArchive(state, { name, metadata: info?.metadata ?? {} }, target, signal);
        return { format };
      }),
    );
  }

  /** Copies a snapshot in and keeps it. Close the handle. */
  import(options: ImportOptions): Promise<Snapshot> {
    const given = options?.signal instanceof AbortSignal ? options.signal : undefined;
    return this.#parts.activity.run(given, async (signal) => {
      const { state, request, details } = await readImport(this.#parts, options, signal);
      return releaseAfter(state, async () => {
        const name = await this.#parts.keeper.keep(state, request, signal);
        this.#store.amend(state.id, { details });
        return this.#store.snapshotOf(state, name);
      });
    });
  }

  async #run<Result>(options: WaitOptions, work: (signal: AbortSignal) => Promise<Result>): Promise<Result> {
    return this.#parts.activity.run(checkOptions('options', options, ['signal']).signal, work);
  }

  async #using<Result>(
    snapshot: SnapshotReference,
    signal: AbortSignal,
    use: (state: SavedState) => Promise<Result>,
  ): Promise<Result> {
    return releaseAfter(await this.#parts.acquire(snapshot, signal), use);
  }
}
