// Firecracker reads a plain drive itself, so one is fetched whole before it is used.
import { open } from 'node:fs/promises';
import { join } from 'node:path';
import { VmforkError } from '../../base/errors.js';
import { readChecksum } from '../blobs/file-checksums.js';
import { privateFile } from '../file-system.js';
import { diskFile } from '../layout.js';
import { type CacheEntry, dataFile } from './cache.js';
import { againIfDamaged, type Downloads, inTurns } from './downloads.js';
import { pieceBytes, pieceKey, piecesOf, type RemoteFile } from './format.js';

const zeros = Buffer.alloc(256 * 1024);

export function holdFile(downloads: Downloads, file: RemoteFile, signal: AbortSignal): Promise<CacheEntry> {
  return downloads.cache.hold(file.id, async (dir) => {
    await downloads.cache.makeRoom(file.bytes);
    await againIfDamaged(() => download(downloads, file, join(dir, dataFile), signal));
  });
}

async function download(
  { bucket, wanted }: Downloads,
  file: RemoteFile,
  path: string,
  signal: AbortSignal,
): Promise<void> {
  const folder = diskFile(file.id);
  const handle = await open(path, 'w', privateFile);
  const fetchPiece = async (piece: number): Promise<void> => {
    const [key, offset] = [pieceKey(folder, piece), piece * pieceBytes];
    const bytes = await bucket.get(key, Math.min(pieceBytes, file.bytes - offset), signal);
    if (!bytes) throw bucket.lacks(key);
    for (let at = 0; at < bytes.length; at += zeros.length) {
      const part = bytes.subarray(at, at + zeros.length);
      if (!part.equals(zeros)) await handle.write(part, 0, part.length, offset + at);
    }
  };
  try {
    await inTurns(piecesOf(file.bytes), fetchPiece, wanted, signal);
    await handle.truncate(file.bytes);
  } finally {
    await handle.close();
  }
  if ((await readChecksum(path, signal)) === file.checksum) return;
  throw new VmforkError(
    'LAYER_DAMAGED',
    `${bucket.url}/${folder} fails its checksum. Delete it, and push its snapshot again.`,
  );
}
