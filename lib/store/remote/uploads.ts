// The objects that a bucket lacks of one layer or plain drive.
import { createHash, randomBytes } from 'node:crypto';
import { open, stat } from 'node:fs/promises';
import { VmforkError } from '../../base/errors.js';
import { native } from '../../base/native.js';
import { optional } from '../../base/waiting.js';
import type { MemoryLayer } from '../../memory/index.js';
import { pageBytes } from '../../memory/options.js';
import type { Listed } from '../../remote/bucket.js';
import { checksumOf, readChecksum } from '../blobs/file-checksums.js';
import { diskFile, layerFile } from '../layout.js';
import { toStoredDrives } from '../linked-drives.js';
import type { SavedState } from '../saved-state.js';
import {
  pieceBytes,
  pieceKey,
  piecesOf,
  type RemoteFile,
  type RemoteLayer,
  slotNumberBytes,
  startKey,
} from './format.js';

export interface Upload {
  key: string;
  bytes: number;
  read(): Promise<Buffer>;
}

export type PlainFile = RemoteFile & { path: string };

/** A layer keeps its start, which its descendants then share, unless a rehearsal has found this much more. */
const worthReplacing = 1.5;

/** The user's read-only drives go too, under an id that follows from the file. */
export async function plainFilesOf(state: SavedState, signal: AbortSignal): Promise<PlainFile[]> {
  const files: PlainFile[] = [];
  for (const [name, file] of Object.entries(state.files)) {
    const { id, path } = file;
    files.push({ name, id, path, bytes: (await stat(path)).size, checksum: await checksumOf(file, signal) });
  }
  for (const [name, drive] of Object.entries(await toStoredDrives(state.linked))) {
    const checksum = await readChecksum(drive.path, signal);
    const id = createHash('sha256')
      .update(JSON.stringify([drive, checksum]))
      .digest('hex')
      .slice(0, 32);
    files.push({ name, id, path: drive.path, bytes: drive.size, checksum });
  }
  return files;
}

/** A piece that is all zeros is stored as an empty object. */
export function uploadsOfFile({ id, path, bytes }: PlainFile, stored: readonly Listed[]): Upload[] {
  return missingPieces(diskFile(id), bytes, stored, true, async (offset, length) => {
    const file = await open(path);
    const { buffer } = await file.read(Buffer.alloc(length), 0, length, offset).finally(() => file.close());
    const isZeros = buffer[0] === 0 && buffer.subarray(1).equals(buffer.subarray(0, -1));
    return isZeros ? Buffer.alloc(0) : buffer;
  });
}

export function uploadsOfLayer(layer: MemoryLayer, stored: readonly Listed[], signal: AbortSignal): Upload[] {
  const check = async (): Promise<void> => {
    await layer.fetch(signal);
    if ((await layer.findDamage({ signal })).length === 0) return;
    throw new VmforkError(
      'LAYER_DAMAGED',
      `The layer ${layer.id} is damaged, so it was not pushed. Restore it from a copy.`,
    );
  };
  let checking: Promise<void> | undefined;
  return missingPieces(layerFile(layer.id), layer.fileBytes, stored, false, async (offset, length) => {
    checking ??= optional(check());
    await checking;
    return native().readLayerFile(layer.handle, offset, length);
  });
}

/** The object with the pages that a start touches, and its upload if it is a new one. */
export function startOf(
  layer: MemoryLayer,
  stored: readonly Listed[],
  touched: Uint32Array = new Uint32Array(),
): { start: RemoteLayer['start']; upload?: Upload } {
  const covered = ({ pages }: { pages: number }): number => pages || layer.slots;
  const known = stored
    .map(({ key, bytes }) => ({
      id: /\/start-([0-9a-f]{32})$/.exec(key)?.[1] ?? '',
      pages: bytes / (slotNumberBytes + pageBytes),
    }))
    .filter(({ id, pages }) => id && Number.isInteger(pages))
    .sort((a, b) => covered(b) - covered(a))[0];
  if (touched.length <= (known ? worthReplacing * covered(known) : 0)) return { start: known };
  // Most of a layer is better fetched from the layer itself.
  const slots = 2 * touched.length >= layer.slots ? new Uint32Array() : touched;
  const start = { id: randomBytes(16).toString('hex'), pages: slots.length };
  const read = async (): Promise<Buffer> =>
    Buffer.concat([Buffer.from(slots.buffer), await native().readLayerSlots(layer.handle, slots)]);
  return {
    start,
    upload: { key: startKey(layer.id, start.id), bytes: slots.length * (slotNumberBytes + pageBytes), read },
  };
}

function missingPieces(
  folder: string,
  total: number,
  stored: readonly Listed[],
  mayBeEmpty: boolean,
  read: (offset: number, length: number) => Promise<Buffer>,
): Upload[] {
  const sizes = new Map(stored.map(({ key, bytes }) => [key, bytes]));
  return piecesOf(total).flatMap((piece) => {
    const [key, bytes] = [pieceKey(folder, piece), Math.min(pieceBytes, total - piece * pieceBytes)];
    const isStored = sizes.get(key) === bytes || (mayBeEmpty && sizes.get(key) === 0);
    return isStored ? [] : { key, bytes, read: () => read(piece * pieceBytes, bytes) };
  });
}
