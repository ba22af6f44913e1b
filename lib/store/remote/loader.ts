import { attemptAll, reporting } from '../../base/diagnostics.js';
import { unless } from '../../base/errors.js';
import { native } from '../../base/native.js';
import type { Handle } from '../../base/native-types.js';
import { Reference } from '../../base/reference.js';
import { abortable, allOrUndo, optional } from '../../base/waiting.js';
import { partialLayer } from '../../memory/partial-layer.js';
import { Marker } from '../../remote/marker.js';
import type { Blobs } from '../blobs/blobs.js';
import { layerFile } from '../layout.js';
import type { SavedState } from '../saved-state.js';
import { CachedLayer } from './cached-layer.js';
import type { Downloads } from './downloads.js';
import type { RemoteLayer, RemoteManifest } from './format.js';
import { holdsFolder } from './gc.js';
import { stateOver } from './state-parts.js';

const holdSeconds = 3600;

/** Opens the bucket's snapshots over the store's own blobs, and over the cache for the rest. */
export class Loader {
  readonly #downloads: Downloads;
  readonly #blobs: Blobs;
  readonly #layers = new Map<string, Reference<Promise<CachedLayer>>>();
  /** Each with its folder. */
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
    const finding = manifest.files.map((file) =>
      this.#blobs.openDisk(file).catch(unless('ENOENT', 'FILE_NOT_FOUND')),
    );
    const own = await allOrUndo(finding, (file) => file?.close());
    try {
      const files = Object.fromEntries(
        manifest.files.flatMap(({ name }, index) => (own[index] ? [[name, own[index]]] : [])),
      );
      const parts = { ...manifest, files: manifest.files.filter((_, index) => !own[index]) };
      return await stateOver({ ...fields, files }, parts, this.#blobs.scratch, (layer) =>
        this.#openLayer(layer, signal),
      );
    } finally {
      await Promise.all(own.map((file) => file?.close()));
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
    await using shared = this.#layers.get(layer.id)?.tryClone() ?? this.#startOpening(layer);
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

  /** It is given up with its last user, also if it is still opening. */
  #startOpening(layer: RemoteLayer): Reference<Promise<CachedLayer>> {
    const { scope, cache } = this.#downloads;
    const unwanted = new AbortController();
    const opening = scope.run(unwanted.signal, async (signal) => {
      const cached = await CachedLayer.open(this.#downloads, layer, signal);
      this.#open.set(cached, layerFile(layer.id));
      if (!cached.isWhole) this.#updateHold();
      return cached;
    });
    const close = async (cached: CachedLayer): Promise<void> => {
      await this.#closeLayer(cached);
      if (!scope.isClosed) await cache.makeRoom();
    };
    const shared = Reference.to('snapshot', optional(opening), () => {
      this.#layers.delete(layer.id);
      unwanted.abort();
      scope.background(
        'closing a fetched layer',
        opening.then(close, () => undefined),
      );
    });
    this.#layers.set(layer.id, shared);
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
