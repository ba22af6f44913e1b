// The objects in a bucket, which docs/store-format.md describes.

import { createHash } from 'node:crypto';
import { promisify } from 'node:util';
import { gunzip, gzip } from 'node:zlib';
import { z } from 'zod/v3';
import { VmforkError } from '../../base/errors.js';
import { isId } from '../../base/ids.js';
import { pageBytes } from '../../memory/options.js';
import type { Bucket } from '../../remote/bucket.js';
import { layerFile } from '../layout.js';
import { describedState, driveName, maxDrives, maxFileBytes } from '../transfer/archive-manifest.js';

export const remoteFormat = 1;
/** A layer is a folder of pieces of this size. */
export const pieceBytes = 8 * 2 ** 20;
export const maxStartPages = 2 ** 16;
export const slotNumberBytes = 4;

const maxManifestBytes = 32 * 2 ** 20;
const maxLayers = 4096;

export const pieceKey = (folder: string, piece: number): string => `${folder}/${piece}`;
export const piecesOf = (bytes: number): number[] => [...Array(Math.ceil(bytes / pieceBytes)).keys()];
export const startKey = (layer: string, start: string): string => `${layerFile(layer)}/start-${start}`;
export const isSnapshotId = (text: string): boolean => isId('snap', text);
export const idKey = (id: string): string => `snapshots/${id}`;
/** A name may have any characters, and be longer than a key. */
export const nameKey = (name: string): string => `names/${createHash('sha256').update(name).digest('hex')}`;

const hex = z.string().regex(/^[0-9a-f]{32}$/);
const size = z.number().int().min(0).max(maxFileBytes);
const layer = z
  .object({
    id: hex,
    bytes: z
      .number()
      .int()
      .min(1)
      .max(2 * maxFileBytes),
    slots: size.max(maxFileBytes / pageBytes),
    /** With no pages, it stands for the whole layer. */
    start: z.object({ id: hex, pages: size.max(maxStartPages) }).optional(),
  })
  .refine(
    ({ bytes, slots }) => bytes > slots * pageBytes && bytes <= slots * pageBytes + 2 ** 30,
    'Expected an index',
  );
const layers = z.array(layer).max(maxLayers);

const manifest = describedState.extend({
  vmforkRemote: z.literal(remoteFormat),
  id: z.string().refine(isSnapshotId, 'Expected the id of a snapshot'),
  pushedAt: z.string().datetime(),
  vmstate: z.string().base64(),
  layers,
  stacks: z.array(z.object({ name: driveName, bytes: size, layers })).max(maxDrives),
  files: z.array(z.object({ name: driveName, bytes: size, layers, id: hex, checksum: size })).max(maxDrives),
});

export type RemoteManifest = z.output<typeof manifest>;
export type RemoteLayer = z.output<typeof layer>;

/** The checksum of gzip covers it. */
export function encodeManifest(value: RemoteManifest): Promise<Buffer> {
  return promisify(gzip)(JSON.stringify(manifest.parse(value)));
}

/** Nothing if it is missing. Fields that a later release adds are ignored. */
export async function readManifest(
  bucket: Bucket,
  key: string,
  signal: AbortSignal,
): Promise<RemoteManifest | undefined> {
  const bytes = await bucket.get(key, maxManifestBytes, signal);
  return bytes && decodeManifest(bytes, `${bucket.url}/${key}`);
}

export async function decodeManifest(bytes: Buffer, where: string): Promise<RemoteManifest> {
  const damaged = (why: string): VmforkError =>
    new VmforkError(
      'LAYER_DAMAGED',
      `${where} is damaged: ${why}. Push the snapshot again with replace, or delete it.`,
    );
  const value = await promisify(gunzip)(bytes, { maxOutputLength: maxManifestBytes })
    .then((text) => JSON.parse(text.toString()))
    .catch(() => Promise.reject(damaged('it is not JSON in gzip')));
  const format: unknown = value?.vmforkRemote;
  if (Number.isInteger(format) && (format as number) > remoteFormat) {
    const message = `${where} has format ${format}, and this vmfork reads format ${remoteFormat}. Upgrade vmfork.`;
    throw new VmforkError('UNSUPPORTED_VERSION', message, { format });
  }
  const { data, error } = manifest.safeParse(value);
  if (data) return data;
  throw damaged(
    error.issues
      .slice(0, 3)
      .map(({ path, message }) => `${path.join('.')}: ${message}`)
      .join('; '),
  );
}

/** Reads a range of a layer's file, from as many pieces as it touches. */
export async function readRange(
  bucket: Bucket,
  folder: string,
  offset: number,
  length: number,
  signal: AbortSignal,
): Promise<Buffer> {
  const parts: Promise<Buffer>[] = [];
  for (let at = offset; at < offset + length; at += pieceBytes - (at % pieceBytes)) {
    const bytes = Math.min(pieceBytes - (at % pieceBytes), offset + length - at);
    parts.push(
      bucket.getRange(pieceKey(folder, Math.floor(at / pieceBytes)), at % pieceBytes, bytes, signal),
    );
  }
  return parts.length === 1 ? (parts[0] as Promise<Buffer>) : Buffer.concat(await Promise.all(parts));
}
