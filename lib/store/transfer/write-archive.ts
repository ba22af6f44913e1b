import { createWriteStream } from 'node:fs';
import { link, lstat, open, rename, stat } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import type { Writable } from 'node:stream';
import { hasCode } from '../../base/errors.js';
import { throwIfAborted } from '../../base/waiting.js';
import { MemoryImage } from '../../memory/index.js';
import { privateFile, syncPath, unlessMissing, withDirectory } from '../file-system.js';
import type { SavedState } from '../saved-state.js';
import { withImage } from '../stacks.js';
import { type Entry, writeEntries } from './entries.js';
import { destinationTaken, drivesOf } from './firecracker-files.js';
import {
  archiveFormat,
  checkManifest,
  driveFolder,
  type Manifest,
  manifestEntry,
  memoryFolder,
  pieceBytes,
  pieceEntry,
  vmstateEntry,
} from './manifest.js';

type Label = Pick<Manifest, 'name' | 'metadata'>;

/** A file appears complete and flushed, or not at all. */
export async function writeArchive(
  state: SavedState,
  label: Label,
  destination: string | Writable,
  signal: AbortSignal,
): Promise<void> {
  const entries = entriesOf(state, label, signal);
  if (typeof destination !== 'string') return writeEntries(entries, destination, signal);

  if (await lstat(destination).catch(unlessMissing)) throw destinationTaken(destination);
  await withDirectory(dirname(destination), async (staging) => {
    const path = join(staging, 'archive');
    await writeEntries(entries, createWriteStream(path, { mode: privateFile }), signal);
    await syncPath(path);
    // A link never replaces a file that has appeared meanwhile, but not every file system has links.
    await link(path, destination).catch((error: unknown) => {
      if (!hasCode(error, 'EPERM', 'ENOTSUP', 'ENOSYS')) throw error;
      return rename(path, destination);
    });
  });
  await syncPath(dirname(destination));
}

/** Only the pages that the snapshot shows are written, never those that its layers hide. */
async function* entriesOf(state: SavedState, label: Label, signal: AbortSignal): AsyncGenerator<Entry> {
  const { id, origin, machine, memory } = state;
  const drives = await Promise.all(
    drivesOf(state).map(async ([name, path]) => ({ name, path, bytes: (await stat(path)).size })),
  );
  const manifest = checkManifest({
    vmforkArchive: archiveFormat,
    id,
    ...label,
    origin,
    machine,
    memoryBytes: memory.size,
    drives,
  });
  yield { name: manifestEntry, bytes: Buffer.from(`${JSON.stringify(manifest)}\n`) };
  yield { name: vmstateEntry, bytes: Buffer.from(state.vmstate) };
  yield* memoryPieces(memory, signal);
  for (const drive of drives) yield* drivePieces(drive, signal);
}

async function* memoryPieces(memory: MemoryImage, signal: AbortSignal): AsyncGenerator<Entry> {
  const used = await withImage(MemoryImage.zeros(memory.size), (zeros) => zeros.diff(memory, { signal }));
  let offset = 0;
  for (const range of used) {
    offset = Math.max(offset, range.offset - (range.offset % pieceBytes));
    for (; offset < range.offset + range.length; offset += pieceBytes) {
      const bytes = await memory.read(offset, Math.min(pieceBytes, memory.size - offset), { signal });
      yield { name: pieceEntry(memoryFolder, offset), bytes };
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
