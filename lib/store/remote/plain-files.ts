// In a bucket, a plain drive is a layer too, whose id follows from the file, so that no host uploads it twice.
import { createHash } from 'node:crypto';
import { stat } from 'node:fs/promises';
import { native } from '../../base/native.js';
import { MemoryImage } from '../../memory/index.js';
import { MemoryLayer } from '../../memory/layer.js';
import type { Bucket, Listed } from '../../remote/bucket.js';
import { checksumOf, readChecksum } from '../blobs/file-checksums.js';
import { layersOf } from '../blobs/layers.js';
import { copyPathToLayers } from '../disk-image.js';
import { imageBytesFor } from '../geometry.js';
import { layerFile } from '../layout.js';
import { toStoredDrives } from '../linked-drives.js';
import type { SavedState } from '../saved-state.js';
import { pieceBytes, pieceKey, type RemoteLayer, readRange } from './format.js';
import { storedStart } from './uploads.js';

export interface PlainFile {
  name: string;
  id: string;
  bytes: number;
  checksum: number;
  layerId: string;
  /** Gives its path. */
  fetch(): Promise<string>;
}

/** Where a layer's footer has its number of slots, from the file's end. */
const slotCountFromEnd = 21;

/** The user's read-only drives go too. */
export async function plainFilesOf(state: SavedState, signal: AbortSignal): Promise<PlainFile[]> {
  const files: Omit<PlainFile, 'layerId'>[] = [];
  for (const [name, file] of Object.entries(state.files)) {
    const { id, path, source } = file;
    const checksum = source ? (file.checksum as number) : await checksumOf(file, signal);
    const fetch = (): Promise<string> => checksumOf(file, signal).then(() => path);
    files.push({ name, id, bytes: source?.size ?? (await stat(path)).size, checksum, fetch });
  }
  for (const [name, drive] of Object.entries(await toStoredDrives(state.linked))) {
    const checksum = await readChecksum(drive.path, signal);
    files.push({
      name,
      id: idFor(drive, checksum),
      bytes: drive.size,
      checksum,
      fetch: async () => drive.path,
    });
  }
  return files.map((file) => ({ ...file, layerId: idFor(file.id, file.bytes, file.checksum) }));
}

/** Nothing unless the bucket has all of it. Only the last piece has an odd length. */
export async function storedLayer(
  bucket: Bucket,
  id: string,
  stored: readonly Listed[],
  signal: AbortSignal,
): Promise<RemoteLayer | undefined> {
  const sizes = new Map(stored.map(({ key, bytes }) => [key, bytes]));
  let last = 0;
  while (sizes.get(pieceKey(layerFile(id), last)) === pieceBytes) last++;
  const bytes = last * pieceBytes + (sizes.get(pieceKey(layerFile(id), last)) ?? 0);
  if (bytes % 2 === 0) return undefined;
  const slots = (await readRange(bucket, layerFile(id), bytes - slotCountFromEnd, 4, signal)).readUInt32LE();
  return { id, bytes, slots, start: storedStart(stored, slots) };
}

/** The same file always gives the same bytes. One that is all zeros gives no layer. */
export async function toLayers(file: PlainFile, dir: string, signal: AbortSignal): Promise<MemoryLayer[]> {
  await using zeros = MemoryImage.zeros(imageBytesFor(file.bytes));
  await using image = await copyPathToLayers(await file.fetch(), zeros, dir, signal);
  await using layers = await layersOf(image, signal);
  const id = Buffer.from(file.layerId, 'hex');
  return await Promise.all(
    layers.map(
      async (layer) => new MemoryLayer({ ...layer, ...(await native().renameLayer(layer.handle, id)) }),
    ),
  );
}

function idFor(...facts: unknown[]): string {
  return createHash('sha256').update(JSON.stringify(facts)).digest('hex').slice(0, 32);
}
