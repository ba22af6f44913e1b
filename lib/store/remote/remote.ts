import { checkBoolean, checkOptions } from '../../base/arguments.js';
import { VmforkError } from '../../base/errors.js';
import type { Scope } from '../../base/scope.js';
import type { WaitOptions } from '../../base/waiting.js';
import { Bucket } from '../../remote/bucket.js';
import type { RemoteSettings } from '../../remote/options.js';
import type { Blobs } from '../blobs/blobs.js';
import { type Garbage, writingIn } from '../file-system.js';
import type { Origin } from '../origin.js';
import type { SavedState } from '../saved-state.js';
import { checkName, type Metadata, quoted, sum } from '../values.js';
import { Cache } from './cache.js';
import { againIfDamaged, Downloads } from './downloads.js';
import { idKey, isSnapshotId, nameKey, type RemoteManifest, readManifest } from './format.js';
import { collect, readNames } from './gc.js';
import { Loader } from './loader.js';
import { type PushPlan, push } from './push.js';
import type { Pushed } from './push-options.js';
import type { Rehearse } from './rehearsal.js';
import { allLayers } from './state-parts.js';

export interface RemoteSnapshot {
  id: string;
  name: string;
  pushedAt: string;
  metadata: Metadata;
  origin: Origin;
  memoryBytes: number;
  /** Of its layers and drives, which it may share with others. */
  bytes: number;
}

export interface RemoteGcReport {
  /** What was removed, or in a dry run would be. */
  removed: Garbage[];
  freedBytes: number;
}

/** The snapshots in a bucket. `snapshots.push` adds one, and whatever takes a snapshot's name or id finds it. */
export class Remote {
  readonly url: string;
  /** @internal Only a host can run a VM. */
  runBriefly: Rehearse | undefined;
  readonly #scope: Scope;
  readonly #bucket: Bucket;
  readonly #blobs: Blobs;
  readonly #loader: Loader;

  private constructor(scope: Scope, blobs: Blobs, downloads: Downloads) {
    this.url = downloads.bucket.url;
    this.#scope = scope;
    this.#bucket = downloads.bucket;
    this.#blobs = blobs;
    this.#loader = new Loader(downloads, blobs);
  }

  /** @internal It sends no request. */
  static async open(settings: RemoteSettings, scope: Scope, blobs: Blobs): Promise<Remote> {
    return new Remote(
      scope,
      blobs,
      new Downloads(new Bucket(settings), await Cache.open(blobs, settings.cacheBytes)),
    );
  }

  /** One entry for each name, oldest first. */
  async list(options: WaitOptions = {}): Promise<RemoteSnapshot[]> {
    const { signal } = checkOptions('options', options, ['signal']);
    const manifests = await this.#scope.run(signal, (stop) => readNames(this.#bucket, stop));
    return manifests.map(describe).sort((a, b) => Date.parse(a.pushedAt) - Date.parse(b.pushedAt));
  }

  /** Removes a name. `gc` then frees what nothing else needs. */
  async delete(name: string, options: WaitOptions = {}): Promise<void> {
    const key = nameKey(checkName(name));
    return this.#scope.run(checkOptions('options', options, ['signal']).signal, async (signal) => {
      // It is not decoded, so that a damaged one can go too.
      if (await this.#bucket.get(key, 2 ** 30, signal)) return this.#bucket.delete(key, signal);
      throw new VmforkError(
        'NOT_FOUND',
        `${this.url} has no snapshot named ${quoted(name)}. List the names that it has.`,
        { snapshot: name },
      );
    });
  }

  /** Frees what no name, push or running VM needs. Pushes wait while it runs. */
  async gc(options: { dryRun?: boolean } & WaitOptions = {}): Promise<RemoteGcReport> {
    const { dryRun = false, signal } = checkOptions('options', options, ['dryRun', 'signal']);
    checkBoolean('dryRun', dryRun);
    const removed = await this.#scope.run(signal, (stop) => collect(this.#bucket, dryRun, stop));
    return { removed, freedBytes: sum(removed.map(({ bytes }) => bytes)) };
  }

  /** @internal The bucket is asked each time, since any host may move a name. */
  async find(reference: string, signal: AbortSignal): Promise<RemoteManifest | undefined> {
    const read = (key: string): Promise<RemoteManifest | undefined> =>
      againIfDamaged(() => readManifest(this.#bucket, key, signal));
    return (isSnapshotId(reference) ? await read(idKey(reference)) : undefined) ?? read(nameKey(reference));
  }

  /** @internal A new handle. */
  load(manifest: RemoteManifest, signal: AbortSignal): Promise<SavedState> {
    return this.#loader.open(manifest, signal).catch(writingIn(this.#blobs.dir));
  }

  /** @internal */
  push(state: SavedState, plan: PushPlan, signal: AbortSignal): Promise<Pushed> {
    return push(this.#bucket, this.#blobs.scratch, state, plan, signal);
  }

  /** @internal */
  async close(): Promise<void> {
    await this.#loader.close();
    this.#bucket.close();
  }
}

function describe(manifest: RemoteManifest): RemoteSnapshot {
  const { id, name, pushedAt, metadata, origin, memoryBytes } = manifest;
  const bytes = sum(allLayers(manifest).map((layer) => layer.bytes));
  return { id, name: name ?? id, pushedAt, metadata, origin, memoryBytes, bytes };
}
