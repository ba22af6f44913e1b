import { report } from '../../base/diagnostics.js';
import { hasCode, VmforkError } from '../../base/errors.js';
import { linkSignals } from '../../base/scope.js';
import { abortable, allOrUndo, isolated, Semaphore, throwIfAborted } from '../../base/waiting.js';
import type { MemoryImage, MemoryLayer } from '../../memory/index.js';
import type { Bucket, Listed } from '../../remote/bucket.js';
import { Marker } from '../../remote/marker.js';
import { idsOf, type Layers, layersOf, toOwnLayer } from '../blobs/layers.js';
import type { Scratch } from '../blobs/scratch.js';
import { layerFile } from '../layout.js';
import { checkLinkedDrives } from '../linked-drives.js';
import type { SavedState } from '../saved-state.js';
import { type Metadata, quoted, sum } from '../values.js';
import { inTurns } from './downloads.js';
import { encodeManifest, idKey, nameKey, type RemoteLayer, readManifest, remoteFormat } from './format.js';
import { holdsFolder, waitForSweeps } from './gc.js';
import { type PlainFile, plainFilesOf, storedLayer, toLayers } from './plain-files.js';
import type { Pushed, PushProgress } from './push-options.js';
import { type Rehearse, recordTouches } from './rehearsal.js';
import { allLayers, type Stacks } from './state-parts.js';
import { startOf, type Upload, uploadsOfLayer } from './uploads.js';

export interface PushPlan {
  name: string;
  metadata: Metadata;
  replace: boolean;
  /** The caller's, whose failure is the push's. */
  rehearse: Rehearse | undefined;
  /** Otherwise, and only if there is a new layer. */
  runBriefly: Rehearse | undefined;
  onProgress: ((progress: PushProgress) => void) | undefined;
}

const holdSeconds = 600;
const uploadsAtOnce = 6;

/** The manifest goes last, so that a push that is cut short leaves only pieces, which the next one uses. */
export async function push(
  bucket: Bucket,
  scratch: Scratch,
  state: SavedState,
  plan: PushPlan,
  signal: AbortSignal,
): Promise<Pushed> {
  const { id, origin, machine } = state;
  const { name, metadata, replace } = plan;
  if (!replace) await checkNameFree(bucket, name, id, signal);
  await using own = await stacksOf(state, scratch.dir, signal);
  const files = await plainFilesOf(state, signal);
  const ids = [...idsOf(allLayers(own)), ...files.map(({ layerId }) => layerId)];

  await using hold = new Marker(bucket, holdsFolder, holdSeconds, () => [idKey(id), ...ids.map(layerFile)]);
  await abortable(hold.write(), signal);
  await waitForSweeps(bucket, signal);
  const listings = new Map(
    await inTurns(ids, async (each) => [each, await bucket.list(layerFile(each), signal)] as const),
  );
  const stored = (layer: string): Listed[] => listings.get(layer) ?? [];
  const known = await inTurns(files, ({ layerId }) => storedLayer(bucket, layerId, stored(layerId), signal));
  await using copies = await copiesOf(
    files.filter((_, index) => !known[index]),
    scratch.dir,
    signal,
  );
  const parts = { ...own, files: copies };
  const layers = allLayers(parts);
  const newPieces = layers.flatMap((layer) => uploadsOfLayer(layer, stored(layer.id), signal));

  const rehearse = plan.rehearse ?? (newPieces.length > 0 ? plan.runBriefly : undefined);
  const touched = await (rehearse && recordTouches(state, parts, scratch, rehearse, signal))?.catch(
    (error) => {
      throwIfAborted(signal);
      if (plan.rehearse) throw error;
      if (!hasCode(error, 'INCOMPATIBLE')) report('rehearsing the start of a snapshot', error);
    },
  );
  const starts = new Map(
    layers.map((layer) => [layer.id, startOf(layer, stored(layer.id), touched?.get(layer.id))]),
  );
  const uploads = [...newPieces, ...[...starts.values()].flatMap(({ upload }) => upload ?? [])];
  const uploadedBytes = await uploadAll(bucket, uploads, plan, signal);
  await checkLinkedDrives(state.linked);

  const describe = ({ id, fileBytes, slots }: MemoryLayer): RemoteLayer => ({
    id,
    bytes: fileBytes,
    slots,
    start: starts.get(id)?.start,
  });
  const manifest = await encodeManifest({
    ...{ vmforkRemote: remoteFormat, id, name, metadata, origin, machine },
    pushedAt: new Date().toISOString(),
    vmstate: Buffer.from(state.vmstate).toString('base64'),
    memoryBytes: parts.memoryBytes,
    layers: parts.layers.map(describe),
    stacks: parts.stacks.map((stack) => ({ ...stack, layers: stack.layers.map(describe) })),
    files: [
      ...files.flatMap((file, index) => (known[index] ? { ...file, layers: [known[index]] } : [])),
      ...copies.map((file) => ({ ...file, layers: file.layers.map(describe) })),
    ],
  });
  using stop = linkSignals(signal, hold.guard());
  await bucket.put(idKey(id), manifest, stop.signal);
  // A name that is taken by now may be so by this very snapshot.
  if (!(await bucket.put(nameKey(name), manifest, stop.signal, !replace))) {
    await checkNameFree(bucket, name, id, stop.signal);
    await bucket.put(nameKey(name), manifest, stop.signal);
  }
  return { id, name, uploadedBytes: uploadedBytes + 2 * manifest.length };
}

async function checkNameFree(bucket: Bucket, name: string, id: string, signal: AbortSignal): Promise<void> {
  const other = await readManifest(bucket, nameKey(name), signal);
  if (!other || other.id === id) return;
  const message = `${bucket.url} already has a snapshot named ${quoted(name)}. Use another name, or replace it.`;
  throw new VmforkError('ALREADY_EXISTS', message, { snapshot: name });
}

async function stacksOf(
  state: SavedState,
  dir: string,
  signal: AbortSignal,
): Promise<Stacks<MemoryLayer> & AsyncDisposable> {
  const ownLayers = async (image: MemoryImage): Promise<Layers> => {
    const layers = await layersOf(image, signal);
    if (!idsOf(layers).includes('')) return layers;
    await layers[Symbol.asyncDispose]();
    await using copy = await toOwnLayer(image, dir, signal);
    return await layersOf(copy);
  };
  const disks = Object.entries(state.disks);
  const close = (layers: Layers): PromiseLike<void> => layers[Symbol.asyncDispose]();
  const all = await allOrUndo(
    [ownLayers(state.memory), ...disks.map(([, disk]) => disk.layers(signal).then(ownLayers))],
    close,
  );
  return {
    memoryBytes: state.memory.size,
    layers: all[0] as Layers,
    stacks: disks.map(([name, { size }], index) => ({ name, bytes: size, layers: all[index + 1] as Layers })),
    files: [],
    [Symbol.asyncDispose]: async () => void (await Promise.all(all.map(close))),
  };
}

async function copiesOf(
  files: readonly PlainFile[],
  dir: string,
  signal: AbortSignal,
): Promise<Stacks<MemoryLayer>['files'] & AsyncDisposable> {
  const close = ({ layers }: { layers: MemoryLayer[] }): Promise<unknown> =>
    Promise.all(layers.map((layer) => layer.close()));
  const copies = await allOrUndo(
    files.map(async (file) => ({ ...file, layers: await toLayers(file, dir, signal) })),
    close,
  );
  return Object.assign(copies, {
    [Symbol.asyncDispose]: async () => void (await Promise.all(copies.map(close))),
  });
}

async function uploadAll(
  bucket: Bucket,
  uploads: readonly Upload[],
  { onProgress }: PushPlan,
  signal: AbortSignal,
): Promise<number> {
  const totalBytes = sum(uploads.map(({ bytes }) => bytes));
  let uploadedBytes = 0;
  const tell = (): void => isolated(() => onProgress?.({ uploadedBytes, totalBytes }));
  const upload = async ({ key, bytes, read }: Upload): Promise<void> => {
    await bucket.put(key, await read(), signal);
    uploadedBytes += bytes;
    tell();
  };
  tell();
  await inTurns(uploads, upload, new Semaphore(uploadsAtOnce), signal);
  return uploadedBytes;
}
