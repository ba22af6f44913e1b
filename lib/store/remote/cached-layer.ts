import { open, readFile, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { report } from '../../base/diagnostics.js';
import { hasCode, VmforkError } from '../../base/errors.js';
import { native } from '../../base/native.js';
import type { Handle } from '../../base/native-types.js';
import { Scope } from '../../base/scope.js';
import { deferred, ended, type Semaphore } from '../../base/waiting.js';
import { pageBytes } from '../../memory/options.js';
import { slotsFrom } from '../../memory/partial-layer.js';
import { privateFile } from '../file-system.js';
import { layerFile } from '../layout.js';
import { type CacheEntry, dataFile, presenceFile } from './cache.js';
import { againIfDamaged, type Downloads, inTurns, once } from './downloads.js';
import { pieceBytes, piecesOf, type RemoteLayer, readRange, slotNumberBytes, startKey } from './format.js';

/** What a fault fetches: 256 KiB. */
const chunkSlots = 64;
const startRangeSlots = 512;
const pieceSlots = pieceBytes / pageBytes;
/** The rest would take bandwidth and CPU from a guest that has just started, which waits longer if it lacks nothing. */
const [minRestDelayMs, maxRestDelayMs] = [1000, 5000];

/** A layer of the bucket, as a sparse file in the cache that is filled in while it is used. */
export class CachedLayer {
  readonly file: Handle<'layer'>;
  readonly presence: Handle<'file'>;
  readonly #downloads: Downloads;
  readonly #layer: RemoteLayer;
  readonly #entry: CacheEntry;
  /** The presence file as this process knows it, which is never ahead of the file. */
  readonly #present: Buffer;
  readonly #scope = new Scope('snapshot');
  readonly #running = new Map<string, Promise<void>>();
  /** By slot: the range of the start's pages that will bring it. */
  readonly #coming = new Map<number, Promise<void>>();
  readonly #firstMiss = deferred();
  #startIsListed: Promise<void> = Promise.resolve();

  private constructor(downloads: Downloads, layer: RemoteLayer, entry: CacheEntry, parts: Parts) {
    this.#downloads = downloads;
    this.#layer = layer;
    this.#entry = entry;
    this.file = parts.file;
    this.presence = parts.presence;
    this.#present = parts.present;
  }

  /** It waits only for the layer's index. */
  static async open(downloads: Downloads, layer: RemoteLayer, signal: AbortSignal): Promise<CachedLayer> {
    const entry = await downloads.cache.hold(layer.id, (dir) =>
      againIfDamaged(() => create(downloads, layer, dir, signal)),
    );
    try {
      const cached = new CachedLayer(downloads, layer, entry, await openParts(entry.dir, layer));
      if (!cached.isWhole) cached.#load();
      return cached;
    } catch (error) {
      entry[Symbol.dispose]();
      throw error;
    }
  }

  get isWhole(): boolean {
    return !this.#present.includes(0);
  }

  fetch(first: number, count: number): Promise<void> {
    return this.#scope.run(undefined, async (signal) => {
      if (count > pieceSlots) return this.#fetchAll(this.#downloads.wanted, signal);
      await this.#startIsListed;
      await Promise.all(new Set(Array.from(slotsFrom(first, count), (slot) => this.#coming.get(slot))));
      const absent = slotsFrom(first, count).filter((slot) => !this.#present[slot]);
      const chunks = new Set(absent.map((slot) => slot - (slot % chunkSlots)));
      if (chunks.size > 0) this.#firstMiss.resolve();
      await Promise.all(Array.from(chunks, (chunk) => this.#fetchSlots(chunk, chunkSlots)));
    });
  }

  async close(): Promise<void> {
    await this.#scope.close();
    await native().release(this.file, this.presence);
    this.#entry[Symbol.dispose]();
  }

  /** First the pages that a start touches, and then the rest, if there is room. A failure leaves it to faults. */
  #load(): void {
    const { cache, spare } = this.#downloads;
    const listing = this.#scope.run(undefined, (signal) => this.#beginStart(signal));
    this.#startIsListed = ended(listing);
    const loading = this.#scope.run(undefined, async (signal) => {
      await Promise.all((await listing.catch(reportUnlessOver)) ?? []);
      this.#coming.clear();
      const wait = (ms: number): Promise<void> => sleep(ms, undefined, { signal, ref: false });
      await Promise.all([
        wait(minRestDelayMs),
        Promise.race([this.#firstMiss.promise, wait(maxRestDelayMs)]),
      ]);
      await spare.layers.run(async () => {
        const absent = this.#present.reduce((count, mark) => count + 1 - mark, 0);
        if (await cache.makeRoom(absent * pageBytes)) await this.#fetchAll(spare.pieces, signal);
      }, signal);
    });
    loading.catch((error) => this.#scope.isClosed || reportUnlessOver(error));
  }

  async #beginStart(signal: AbortSignal): Promise<Promise<void>[]> {
    const { bucket, starts } = this.#downloads;
    const { id, start, slots: total } = this.#layer;
    if (!start) return [];
    const key = startKey(id, start.id);
    const listBytes = start.pages * slotNumberBytes;
    const slots =
      start.pages === 0
        ? slotsFrom(0, total)
        : new Uint32Array(Uint8Array.from(await bucket.getRange(key, 0, listBytes, signal)).buffer);
    const ranges: Promise<void>[] = [];
    for (let at = 0; at < slots.length; at += startRangeSlots) {
      const some = slots.subarray(at, at + startRangeSlots);
      if (some.every((slot) => this.#present[slot])) continue;
      const fetch = (): Promise<void> =>
        start.pages === 0
          ? this.#fetchSlots(at, some.length)
          : this.#fill(some, (stop) =>
              bucket.getRange(key, listBytes + at * pageBytes, some.length * pageBytes, stop),
            );
      const range = this.#scope.run(undefined, (stop) => starts.run(fetch, stop)).catch(reportUnlessOver);
      for (const slot of some) this.#coming.set(slot, range);
      ranges.push(range);
    }
    return ranges;
  }

  async #fetchAll(turns: Semaphore, signal: AbortSignal): Promise<void> {
    const pieces = piecesOf(this.#layer.slots * pageBytes);
    await inTurns(pieces, (piece) => this.#fetchSlots(piece * pieceSlots, pieceSlots), turns, signal);
  }

  /** Leaves out what is there at either end. */
  #fetchSlots(from: number, most: number): Promise<void> {
    return once(this.#running, `${from}+${most}`, async () => {
      const marks = this.#present.subarray(from, from + most);
      if (!marks.includes(0)) return;
      const [first, count] = [from + marks.indexOf(0), marks.lastIndexOf(0) - marks.indexOf(0) + 1];
      await this.#fill(slotsFrom(first, count), (signal) =>
        readRange(
          this.#downloads.bucket,
          layerFile(this.#layer.id),
          first * pageBytes,
          count * pageBytes,
          signal,
        ),
      );
    });
  }

  #fill(slots: Uint32Array, read: (signal: AbortSignal) => Promise<Buffer>): Promise<void> {
    return this.#scope.run(undefined, async (signal) => {
      await againIfDamaged(async () => native().fillSlots(this.file, slots, await read(signal)));
      await native().markPresent(this.presence, slots);
      for (const slot of slots) this.#present[slot] = 1;
    });
  }
}

interface Parts {
  file: Handle<'layer'>;
  presence: Handle<'file'>;
  present: Buffer;
}

async function create(
  { bucket }: Downloads,
  layer: RemoteLayer,
  dir: string,
  signal: AbortSignal,
): Promise<void> {
  const offset = layer.slots * pageBytes;
  const index = await readRange(bucket, layerFile(layer.id), offset, layer.bytes - offset, signal);
  const data = await open(join(dir, dataFile), 'w', privateFile);
  await data.write(index, 0, index.length, offset).finally(() => data.close());
  await writeFile(join(dir, presenceFile), Buffer.alloc(layer.slots), { mode: privateFile });
  const { file, presence } = await openParts(dir, layer).catch((cause) => {
    if (!hasCode(cause, 'LAYER_DAMAGED', 'INVALID_FILE')) throw cause;
    const message = `The index of ${bucket.url}/${layerFile(layer.id)} is damaged. Delete that folder, and push its snapshot again.`;
    throw new VmforkError('LAYER_DAMAGED', message, { cause });
  });
  await native().release(file, presence);
}

async function openParts(dir: string, layer: RemoteLayer): Promise<Parts> {
  const present = await readFile(join(dir, presenceFile));
  const { handle: file, id, slots } = await native().openLayer(join(dir, dataFile), true);
  try {
    if (id !== layer.id || slots !== layer.slots || present.length !== slots) {
      throw new VmforkError('LAYER_DAMAGED', `${dir} does not hold the layer ${layer.id}. Remove it.`);
    }
    return { file, present, presence: await native().openFile(join(dir, presenceFile), true) };
  } catch (error) {
    await native().release(file);
    throw error;
  }
}

function reportUnlessOver(error: unknown): undefined {
  if (!hasCode(error, 'CLOSED', 'ABORTED')) report('fetching ahead from the bucket', error);
}
