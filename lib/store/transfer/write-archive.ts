import { createWriteStream } from 'node:fs';
import { link, lstat, open, rename, stat } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import type { Writable } from 'node:stream';
import { hasCode, unless } from '../../base/errors.js';
import { throwIfAborted } from '../../base/waiting.js';
import { MemoryImage } from '../../memory/index.js';
import { privateFile, syncPath, temporaryDirectory } from '../file-system.js';
import { checkLinkedDrives } from '../linked-drives.js';
import type { SavedState } from '../saved-state.js';
import {
  type ArchiveLabel,
  archiveFormat,
  checkManifest,
  driveFolder,
  type Entry,
  manifestEntry,
  memoryFolder,
  pieceBytes,
  pieceEntry,
  vmstateEntry,
} from './archive-manifest.js';
import { destinationTaken, drivesOf } from './firecracker-files.js';
import { writeEntries } from './write-entries.js';

/** A file appears complete and flushed, or not at all. */
export async function writeArchive(
  state: SavedState,
  label: ArchiveLabel,
  destination: string | Writable,
  signal: AbortSignal,
): Promise<void> {
  const entries = entriesOf(state, label, signal);
  if (typeof destination !== 'string') return writeEntries(entries, destination, signal);

  if (await lstat(destination).catch(unless('ENOENT'))) throw destinationTaken(destination);
  await using staging = await temporaryDirectory(dirname(destination));
  const path = join(staging.path, 'archive');
  await writeEntries(entries, createWriteStream(path, { mode: privateFile }), signal);
  await syncPath(path);
  // A link never replaces a file that has appeared meanwhile, but not every file system has links.
  await link(path, destination).catch((error: unknown) => {
    if (!hasCode(error, 'EPERM', 'ENOTSUP', 'ENOSYS')) throw error;
    return rename(path, destination);
  });
  await syncPath(dirname(destination));
}

/** Only the pages that the snapshot shows are written, never those that its layers hide. */
async function* entriesOf(
  state: SavedState,
  label: ArchiveLabel,
  signal: AbortSignal,
): AsyncGenerator<Entry> {
  const { id, origin, machine, memory } = state;
  const drives = await Promise.all(
    drivesOf(state).map(async ([name, path]) => ({ name, path, bytes: (await stat(path)).size })),
  );
  const disks = Object.entries(state.disks);
  const manifest = checkManifest({
    vmforkArchive: archiveFormat,
    id,
    ...label,
    origin,
    machine,
    memoryBytes: memory.size,
    drives: [...drives, ...disks.map(([name, { size }]) => ({ name, bytes: size, writable: true }))],
  });
  yield { name: manifestEntry, bytes: Buffer.from(`${JSON.stringify(manifest)}\n`) };
  yield { name: vmstateEntry, bytes: Buffer.from(state.vmstate) };
  yield* imagePieces(memoryFolder, memory, memory.size, signal);
  for (const drive of drives) yield* drivePieces(drive, signal);
  for (const [name, disk] of disks)
    yield* imagePieces(driveFolder(name), await disk.layers(signal), disk.size, signal);
  // The digest is written only after this, so no reader accepts a drive that changed while it was read.
  await checkLinkedDrives(state.linked);
}

async function* imagePieces(
  folder: string,
  image: MemoryImage,
  size: number,
  signal: AbortSignal,
): AsyncGenerator<Entry> {
  await using zeros = MemoryImage.zeros(image.size);
  const used = await zeros.diff(image, { signal });
  let offset = 0;
  for (const range of used) {
    offset = Math.max(offset, range.offset - (range.offset % pieceBytes));
    for (; offset < range.offset + range.length; offset += pieceBytes) {
      const bytes = await image.read(offset, Math.min(pieceBytes, size - offset), { signal });
      yield { name: pieceEntry(folder, offset), bytes };
    }
  }
}

async function* drivePieces(
  { name, path, bytes }: { name: string; path: string; bytes: number },
  signal: AbortSignal,
): AsyncGenerator<Entry> {
  const file = await open(path);
  try {
    const zeros = Buffer.alloc(pieceBytes);
    const buffer = Buffer.alloc(pieceBytes);
    for (let offset = 0; offset < bytes; offset += pieceBytes) {
      throwIfAborted(signal);
      const { bytesRead } = await file.read(buffer, 0, Math.min(pieceBytes, bytes - offset), offset);
      const piece = buffer.subarray(0, bytesRead);
      if (piece.equals(zeros.subarray(0, bytesRead))) continue;
      yield { name: pieceEntry(driveFolder(name), offset), bytes: Buffer.from(piece) };
    }
  } finally {
    await file.close();
  }
}
