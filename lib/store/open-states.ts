import { stat } from 'node:fs/promises';
import { attemptAll } from '../base/diagnostics.js';
import { hasCode, VmforkError } from '../base/errors.js';
import { Reference } from '../base/reference.js';
import type { Scope } from '../base/scope.js';
import { abortable, ended } from '../base/waiting.js';
import type { MemoryImage } from '../memory/index.js';
import type { Blobs } from './blobs/blobs.js';
import { hasStack, idsOf } from './blobs/layers.js';
import type { SharedFile } from './blobs/shared-file.js';
import type { Catalog } from './catalog/catalog.js';
import { toRecordEntry } from './catalog/history.js';
import type { StateEntry } from './catalog/records.js';
import { DiskImage } from './disk-image.js';
import { writingIn } from './file-system.js';
import { imageBytesFor } from './geometry.js';
import { diskFile } from './layout.js';
import { hasSameLayers, type StackedLayer } from './manifest.js';
import type { Remote } from './remote/remote.js';
import { SavedState } from './saved-state.js';
import { quoted } from './values.js';

interface Found {
  state: SavedState;
  name: string | undefined;
}

const maxWarmStates = 4;
/** Short, because a warm state holds on to its disk space after another process has deleted it. */
const warmMs = 10_000;

export function noSuchSnapshot(reference: string): VmforkError {
  const message = `There is no snapshot ${quoted(reference)}. It was deleted, or closed without being kept.`;
  return new VmforkError('NOT_FOUND', message, { snapshot: reference });
}

/** The states that this process has open, each once, and the way to open the others. */
export class OpenStates {
  readonly #scope: Scope;
  readonly #catalog: Catalog;
  readonly #blobs: Blobs;
  readonly #remote: Remote | undefined;
  /** These handles may be closed. They serve only to clone from. */
  readonly #open = new Map<string, SavedState>();
  /** Each caller holds a reference while it waits. */
  readonly #opening = new Map<string, Reference<Promise<SavedState | undefined>>>();
  /** Handles of kept states that were used lately, oldest first. */
  readonly #warm = new Map<string, { state: SavedState; timer: NodeJS.Timeout }>();

  constructor(scope: Scope, catalog: Catalog, blobs: Blobs, remote: Remote | undefined) {
    this.#scope = scope;
    this.#catalog = catalog;
    this.#blobs = blobs;
    this.#remote = remote;
  }

  has(id: string): boolean {
    return this.#open.has(id);
  }

  /** A new handle, if the state is open. */
  tryClone(id: string): SavedState | undefined {
    return this.#open.get(id)?.tryClone();
  }

  register(state: SavedState): void {
    if (this.#open.has(state.id)) return;
    this.#open.set(state.id, state);
    state.onFreed(() => this.#open.delete(state.id));
  }

  /** A new handle of a kept snapshot, of one that is only open here, or else of one in the bucket. */
  async find(reference: string, signal: AbortSignal, isLocal = false): Promise<Found> {
    for (let last: string | undefined; ; ) {
      const found = await this.#catalog.findSnapshot(reference, signal);
      if (!found) await this.cool([reference]);
      const state = found ? await this.acquire(found.id, signal) : this.tryClone(reference);
      if (state && found) this.warm(state);
      if (state) return { state, name: found?.name };
      if (!found && this.#remote && !isLocal) return this.#findRemote(this.#remote, reference, signal);
      // Otherwise another process has replaced it in between, and the name is worth another look.
      if (!found || found.id === last) throw noSuchSnapshot(reference);
      last = found.id;
    }
  }

  /** A new handle, or nothing if the store no longer has the state. */
  async acquire(id: string, signal: AbortSignal): Promise<SavedState | undefined> {
    const open = this.tryClone(id);
    if (open) return open;
    await using opening = this.#opening.get(id)?.tryClone() ?? this.#startOpening(id);
    return (await abortable(opening.value, signal))?.clone();
  }

  /** Holds a state open for a while, so that restoring it again costs the same at any depth. */
  warm(state: SavedState): void {
    if (this.#scope.isClosed) return;
    const { id } = state;
    const held = state.clone();
    const cool = (ids: string[]): void => this.#scope.background('closing a snapshot', this.cool(ids));
    cool([id]);
    this.#warm.set(id, { state: held, timer: setTimeout(() => cool([id]), warmMs).unref() });
    cool([...this.#warm.keys()].slice(0, -maxWarmStates));
  }

  async cool(ids: readonly string[] = [...this.#warm.keys()]): Promise<void> {
    await Promise.all(
      ids.map((id) => {
        const warm = this.#warm.get(id);
        this.#warm.delete(id);
        clearTimeout(warm?.timer);
        return warm?.state.close();
      }),
    );
  }

  async #findRemote(remote: Remote, reference: string, signal: AbortSignal): Promise<Found> {
    const manifest = await remote.find(reference, signal);
    if (!manifest) {
      const message = `There is no snapshot ${quoted(reference)}, here or in ${remote.url}. Check the name, or push it.`;
      throw new VmforkError('NOT_FOUND', message, { snapshot: reference });
    }
    const { id, name, metadata } = manifest;
    await using loaded = (await this.acquire(id, signal)) ?? (await remote.load(manifest, signal));
    // Of two calls that loaded it at once, both go on with one, so that their VMs can share memory.
    this.register(loaded);
    const state = this.tryClone(id) as SavedState;
    this.warm(state);
    this.#catalog.addHistory(
      toRecordEntry({ id, kind: 'snapshot', parent: null, name: name ?? undefined, metadata }, ''),
    );
    return { state, name: reference === id ? undefined : reference };
  }

  #startOpening(id: string): Reference<Promise<SavedState | undefined>> {
    let state: SavedState | undefined;
    const reading = this.#read(id).then((read) => {
      state = read;
      return read;
    });
    const opening = Reference.to('snapshot', reading, () => {
      this.#opening.delete(id);
      if (state) return state.close();
      const closing = ended(reading).then(() => state?.close());
      return this.#scope.background('closing a snapshot that nobody waits for', closing);
    });
    this.#opening.set(id, opening);
    return opening;
  }

  /** Takes no lock: if a file goes in the meantime, the record has changed too, and is read again. */
  async #read(id: string): Promise<SavedState | undefined> {
    let entry = await this.#catalog.readState(id);
    while (entry) {
      try {
        const state = await this.#openBlobs(entry);
        this.register(state);
        return state;
      } catch (error) {
        if (!hasCode(error, 'FILE_NOT_FOUND', 'ENOENT', 'INVALID_FILE')) writingIn(this.#blobs.dir)(error);
        const latest = await this.#catalog.readState(id);
        if (latest && hasSameLayers(latest.manifest, entry.manifest))
          throw damaged(id, (error as Error).message, error);
        entry = latest;
      }
    }
    return undefined;
  }

  async #openBlobs({ manifest, isVmstateIntact, lengths }: StateEntry): Promise<SavedState> {
    if (!isVmstateIntact) throw damaged(manifest.id, 'Its vmstate fails its checksum.');
    const opened: AsyncDisposable[] = [];
    const hold = <Opened extends AsyncDisposable>(each: Opened): Opened => {
      opened.push(each);
      return each;
    };
    const openStack = async (layers: readonly StackedLayer[], bytes: number): Promise<MemoryImage> => {
      const image = hold(await this.#blobs.openLayers(idsOf(layers), bytes));
      if (image.size === bytes && (await hasStack(image, idsOf(layers)))) return image;
      throw damaged(manifest.id, 'One of its layers was replaced by another file.');
    };
    try {
      const memory = await openStack(manifest.layers, manifest.memoryBytes);
      const disks = new Map<string, DiskImage>();
      for (const { name, bytes, layers } of manifest.stacks)
        disks.set(name, hold(DiskImage.ofLayers(bytes, await openStack(layers, imageBytesFor(bytes)))));
      const files = new Map<string, SharedFile>();
      for (const stored of manifest.disks) {
        const file = hold(await this.#blobs.openDisk(stored));
        files.set(stored.name, file);
        if ((await stat(file.path)).size !== lengths.get(diskFile(stored.id))) {
          throw damaged(manifest.id, `Its disk ${stored.name} has the wrong length.`);
        }
      }
      return new SavedState({
        ...manifest,
        memory,
        disks: Object.fromEntries(disks),
        files: Object.fromEntries(files),
      });
    } finally {
      await attemptAll(
        'closing the parts of a snapshot',
        opened.map((each) => each[Symbol.asyncDispose]()),
      );
    }
  }
}

function damaged(id: string, why: string, cause?: unknown): VmforkError {
  const message = `The snapshot ${id} is damaged. ${why} snapshots.verify() lists all that is wrong.`;
  return new VmforkError('LAYER_DAMAGED', message, { snapshot: id, cause });
}
