// The objects that a bucket lacks of one layer.
import { randomBytes } from 'node:crypto';
import { VmforkError } from '../../base/errors.js';
import { native } from '../../base/native.js';
import { optional } from '../../base/waiting.js';
import type { MemoryLayer } from '../../memory/index.js';
import { pageBytes } from '../../memory/options.js';
import type { Listed } from '../../remote/bucket.js';
import { layerFile } from '../layout.js';
import { pieceBytes, pieceKey, piecesOf, type RemoteLayer, slotNumberBytes, startKey } from './format.js';

export interface Upload {
  key: string;
  bytes: number;
  read(): Promise<Buffer>;
}

/** A layer keeps its start, which its descendants then share, unless a rehearsal has found this much more. */
const worthReplacing = 1.5;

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
  const sizes = new Map(stored.map(({ key, bytes }) => [key, bytes]));
  return piecesOf(layer.fileBytes).flatMap((piece) => {
    const [key, offset] = [pieceKey(layerFile(layer.id), piece), piece * pieceBytes];
    const bytes = Math.min(pieceBytes, layer.fileBytes - offset);
    const read = async (): Promise<Buffer> => {
      checking ??= optional(check());
      await checking;
      return native().readLayerFile(layer.handle, offset, bytes);
    };
    return sizes.get(key) === bytes ? [] : { key, bytes, read };
  });
}

/** Of the objects with the pages that a start touches, the one that has the most. */
export function storedStart(stored: readonly Listed[], slots: number): RemoteLayer['start'] {
  return stored
    .map(({ key, bytes }) => ({
      id: /\/start-([0-9a-f]{32})$/.exec(key)?.[1] ?? '',
      pages: bytes / (slotNumberBytes + pageBytes),
    }))
    .filter(({ id, pages }) => id && Number.isInteger(pages))
    .sort((a, b) => (b.pages || slots) - (a.pages || slots))[0];
}

/** The layer's start, and its upload if it is a new one. */
export function startOf(
  layer: MemoryLayer,
  stored: readonly Listed[],
  touched: Uint32Array = new Uint32Array(),
): { start: RemoteLayer['start']; upload?: Upload } {
  const known = storedStart(stored, layer.slots);
  if (touched.length <= (known ? worthReplacing * (known.pages || layer.slots) : 0)) return { start: known };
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
