import { join } from 'node:path';
import { attemptAll, reporting } from '../../base/diagnostics.js';
import { unless } from '../../base/errors.js';
import { native } from '../../base/native.js';
import type { Handle } from '../../base/native-types.js';
import { Reference } from '../../base/reference.js';
import { abortable, allOrUndo, ended, optional } from '../../base/waiting.js';
import { partialLayer } from '../../memory/partial-layer.js';
import { Marker } from '../../remote/marker.js';
import type { Blobs } from '../blobs/blobs.js';
import { SharedFile } from '../blobs/shared-file.js';
import { linkOrClone } from '../blobs/staging.js';
import { layerFile } from '../layout.js';
import type { SavedState } from '../saved-state.js';
import { type CacheEntry, dataFile } from './cache.js';
import { holdFile } from './cached-file.js';
import { CachedLayer } from './cached-layer.js';
import type { Downloads } from './downloads.js';
import type { RemoteFile, RemoteLayer, RemoteManifest } from './format.js';
import { holdsFolder } from './gc.js';
import { stateOver } from './state-parts.js';

type Shared<Value> = Reference<Promise<Value>>;

const holdSeconds = 3600;

/** Opens the bucket's snapshots over the store's own blobs, and over the cache for the rest. */
export class Loader {
  readonly #downloads: Downloads;
  readonly #blobs: Blobs;
  readonly #layers = new Map<string, Shared<CachedLayer>>();
  readonly #files = new Map<string, Shared<CacheEntry>>();
  /** By folder. */
  readonly #open = new Map<CachedLayer, string>();
  /** Keeps gc from what running VMs may yet need, even if its snapshot is deleted. */
  #hold: Marker | undefined;
  #holdUpdate: NodeJS.Immediate | undefined;

  constructor(downloads: Downloads, blobs: Blobs) {
    this.#downloads = downloads;
    this.#blobs = blobs;
  }

  async open(manifest: RemoteManifest, signal: AbortSignal): Promise<SavedState> {
    const { id, origin, machine } = manifest;
    const fields = { id, origin, machine, vmstate: Buffer.from(manifest.vmstate, 'base64'), linked: {} };
    // The layers start to load beside the plain drives.
    const early = manifest.layers.map((layer) => optional(this.#openLayer(layer, signal)));
    const files = optional(
      allOrUndo(
        manifest.disks.map(async (file) => [file.name, await this.#openFile(file, signal)] as const),
        ([, file]) => file.close(),
      ),
    );
    try {
      return await stateOver({ ...fields, files: Object.fromEntries(await files) }, manifest, (layer) =>
        this.#openLayer(layer, signal),
      );
    } finally {
      await Promise.all([
        ended(files.then((list) => Promise.all(list.map(([, file]) => file.close())))),
        ...early.map((opening) => ended(opening.then((handle) => native().release(handle)))),
      ]);
    }
  }

  async close(): Promise<void> {
    clearImmediate(this.#holdUpdate);
    await Promise.all([this.#downloads.scope.close(), this.#hold?.[Symbol.asyncDispose]()]);
    await attemptAll(
      'closing a fetched layer',
      Array.from(this.#open.keys(), (layer) => this.#closeLayer(layer)),
    );
    await this.#downloads.cache.makeRoom().catch(reporting('trimming the cache'));
  }

  async #openLayer(layer: RemoteLayer, signal: AbortSignal): Promise<Handle<'layer'>> {
    const folder = layerFile(layer.id);
    const own = await native().openLayer(this.#blobs.pathOf(folder), false).catch(unless('FILE_NOT_FOUND'));
    if (own) return own.handle;
    const open = async (stop: AbortSignal): Promise<CachedLayer> => {
      const cached = await CachedLayer.open(this.#downloads, layer, stop);
      this.#open.set(cached, folder);
      if (!cached.isWhole) this.#updateHold();
      return cached;
    };
    await using shared = this.#share(this.#layers, layer.id, open, (cached) => this.#closeLayer(cached));
    const cached = await abortable(shared.value, signal);
    const user = shared.clone();
    return partialLayer(cached.file, cached.presence, {
      fetch: (first, count) => cached.fetch(first, count),
      close: () => user.close(),
    });
  }

  async #closeLayer(cached: CachedLayer): Promise<void> {
    if (!this.#open.delete(cached)) return;
    await cached.close();
    if (this.#hold) this.#updateHold();
  }

  async #openFile(file: RemoteFile, signal: AbortSignal): Promise<SharedFile> {
    const own = await this.#blobs.openDisk(file).catch(unless('ENOENT', 'FILE_NOT_FOUND'));
    if (own) return own;
    const hold = (stop: AbortSignal): Promise<CacheEntry> => holdFile(this.#downloads, file, stop);
    await using shared = this.#share(this.#files, file.id, hold, (entry) => entry[Symbol.dispose]());
    const { dir } = await abortable(shared.value, signal);
    await using link = new SharedFile(this.#blobs.scratch.newPath('disk'), file.id, file.checksum);
    await linkOrClone(join(dir, dataFile), link.path);
    return link.clone();
  }

  /** One for all users at a time. It is given up with the last, also if it is still opening. */
  #share<Value>(
    all: Map<string, Shared<Value>>,
    id: string,
    open: (signal: AbortSignal) => Promise<Value>,
    close: (value: Value) => unknown,
  ): Shared<Value> {
    const known = all.get(id)?.tryClone();
    if (known) return known;
    const { scope, cache } = this.#downloads;
    const unwanted = new AbortController();
    const opening = optional(scope.run(unwanted.signal, open));
    const shared = Reference.to('snapshot', opening, () => {
      all.delete(id);
      unwanted.abort();
      const closing = opening.then(close, () => undefined).then(() => scope.isClosed || cache.makeRoom());
      scope.background('closing what was fetched', closing);
    });
    all.set(id, shared);
    return shared;
  }

  /** Nobody waits for it, so that a start costs no further round trip, and needs no right to write. */
  #updateHold(): void {
    if (this.#holdUpdate || this.#downloads.scope.isClosed) return;
    this.#holdUpdate = setImmediate(() => {
      this.#holdUpdate = undefined;
      const folders = (): string[] =>
        [...this.#open].filter(([layer]) => !layer.isWhole).map(([, folder]) => folder);
      this.#hold ??= new Marker(this.#downloads.bucket, holdsFolder, holdSeconds, folders);
      this.#hold.writeInBackground();
    });
  }
}
