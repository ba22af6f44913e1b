import { createHash } from 'node:crypto';
import { type FileHandle, open } from 'node:fs/promises';
import { attemptAll } from '../../base/diagnostics.js';
import { VmforkError } from '../../base/errors.js';
import { throwIfAborted } from '../../base/waiting.js';
import type { Scratch } from '../blobs/scratch.js';
import { SharedFile } from '../blobs/shared-file.js';
import { DiskImage } from '../disk-image.js';
import { finishAll, privateFile } from '../file-system.js';
import { SavedState } from '../saved-state.js';
import { quoted, sum } from '../values.js';
import {
  type ArchiveManifest,
  addToDigest,
  digestEntry,
  driveFolder,
  type Entry,
  invalidArchive,
  manifestEntry,
  maxDrives,
  maxFileBytes,
  maxManifestBytes,
  memoryFolder,
  parseManifest,
  pieceBytes,
  pieceEntry,
  vmstateEntry,
} from './archive-manifest.js';
import type { ArchiveSource } from './archive-source.js';
import { readMemoryFiles } from './firecracker-files.js';
import { readEntries } from './read-entries.js';
import { maxVmstateBytes } from './vmstate.js';

export interface ReadOptions {
  /** Of the new state. */
  id: string;
  scratch: Scratch;
  /** The most that the memory and the drives may add up to. */
  maxBytes: number;
  /** A chance to refuse the archive before the rest is read. */
  onManifest(manifest: ArchiveManifest): Promise<void>;
  signal: AbortSignal;
}

/** The memory or a drive, as it is being filled. Nothing in the archive has a say in its path. */
interface Target {
  file: SharedFile;
  handle: FileHandle;
  /** The lengths of the pieces so far, by offset. */
  pieces: Map<number, number>;
}

const smallEntryLimits = new Map([
  [manifestEntry, maxManifestBytes],
  [vmstateEntry, maxVmstateBytes],
  [digestEntry, 65],
]);
/** The shortest prefix that leaves a known name is the folder into which the archive was once unpacked. */
const entryPath = /^((?:[^/]*\/)*?)(manifest\.json|vmstate|sha256|(?:memory|drives\/[\w.-]+)\/\d{7})$/;
const zeroPage = Buffer.alloc(4096);

export async function readArchive(
  source: ArchiveSource,
  options: ReadOptions,
): Promise<{ state: SavedState; sourceId: string }> {
  await using unpacker = new Unpacker(options);
  await readEntries(source, unpacker, options.signal);
  return await unpacker.finish();
}

/** Takes the entries in any order, since tar packs a directory in the order of its file system. */
class Unpacker implements AsyncDisposable {
  readonly #options: ReadOptions;
  readonly #smallEntries = new Map<string, Buffer>();
  readonly #targets = new Map<string, Target>();
  readonly #disks = new Map<string, DiskImage>();
  #prefix: string | undefined;
  #manifest: ArchiveManifest | undefined;
  #unpackedBytes = 0;

  constructor(options: ReadOptions) {
    this.#options = options;
  }

  limitOf(path: string): number {
    return smallEntryLimits.get(this.#nameOf(path)) ?? pieceBytes;
  }

  async accept({ name: path, bytes }: Entry): Promise<void> {
    const name = this.#nameOf(path);
    if (!smallEntryLimits.has(name)) return this.#acceptPiece(name, bytes);
    if (this.#smallEntries.has(name)) throw invalidArchive(`it has ${name} twice`);
    this.#smallEntries.set(name, bytes);
    if (name !== manifestEntry) return;
    this.#manifest = parseManifest(bytes);
    this.#checkTotal(sum(sizesIn(this.#manifest).values()));
    for (const [folder, { pieces }] of this.#targets)
      for (const [offset, length] of pieces) this.#checkPiece(folder, offset, length);
    await this.#options.onManifest(this.#manifest);
  }

  async finish(): Promise<{ state: SavedState; sourceId: string }> {
    const { id, scratch, signal } = this.#options;
    const manifest = this.#manifest;
    if (!manifest) throw invalidArchive(`it has no ${manifestEntry}`);
    const vmstate = this.#required(vmstateEntry);
    if (this.#required(digestEntry).toString() !== `${await this.#digest(manifest)}\n`)
      throw invalidArchive('its content does not match its checksum');

    const fileOf = async (folder: string, bytes: number): Promise<SharedFile> => {
      const { file, handle } = await this.#targetOf(folder);
      await handle.truncate(bytes);
      return file;
    };
    const files = new Map<string, SharedFile>();
    for (const { name, bytes, writable } of manifest.drives) {
      const file = await fileOf(driveFolder(name), bytes);
      if (writable && manifest.machine !== null) {
        await using plain = DiskImage.ofFile(file, scratch.dir);
        this.#disks.set(name, DiskImage.ofLayers(bytes, await plain.layers(signal)));
      } else files.set(name, file);
    }
    const flat = await fileOf(memoryFolder, manifest.memoryBytes);
    await using memory = await readMemoryFiles([flat.path], scratch.dir, signal);
    const { machine, origin } = manifest;
    const drives = { files: Object.fromEntries(files), disks: Object.fromEntries(this.#disks), linked: {} };
    const state = new SavedState({ id, memory, vmstate, machine, origin, ...drives });
    return { state, sourceId: manifest.id };
  }

  [Symbol.asyncDispose](): Promise<void> {
    const closing = [...this.#targets.values()].flatMap(({ handle, file }) => [handle.close(), file.close()]);
    return attemptAll('closing the files of an import', [
      ...closing,
      ...Array.from(this.#disks.values(), (disk) => disk.close()),
    ]);
  }

  #nameOf(path: string): string {
    const [, prefix, name] = entryPath.exec(path) ?? [];
    this.#prefix ??= prefix;
    if (!name || prefix !== this.#prefix) throw foreignEntry(path);
    return name;
  }

  #required(name: string): Buffer {
    const bytes = this.#smallEntries.get(name);
    if (!bytes?.length) throw invalidArchive(`its ${name} is ${bytes ? 'empty' : 'missing'}`);
    return bytes;
  }

  async #acceptPiece(name: string, bytes: Buffer): Promise<void> {
    const slash = name.lastIndexOf('/');
    const [folder, offset] = [name.slice(0, slash), Number(name.slice(slash + 1)) * pieceBytes];
    this.#checkPiece(folder, offset, bytes.length);
    const { handle, pieces } = await this.#targetOf(folder);
    if (pieces.has(offset)) throw invalidArchive(`it has ${quoted(name)} twice`);
    // Only the last piece of a file is short, and a piece takes some memory however short it is.
    const isSecondShort = bytes.length < pieceBytes && [...pieces.values()].some((each) => each < pieceBytes);
    if (isSecondShort) throw invalidArchive(`a piece of ${quoted(folder)} is cut short`);
    this.#unpackedBytes += bytes.length;
    this.#checkTotal(this.#unpackedBytes);
    pieces.set(offset, bytes.length);
    await writeSparsely(handle, bytes, offset);
  }

  /** Until the manifest has come, only the format's limits apply. */
  #checkPiece(folder: string, offset: number, length: number): void {
    const name = pieceEntry(folder, offset);
    const size = this.#manifest ? (sizesIn(this.#manifest).get(folder) ?? 0) : maxFileBytes;
    if (offset >= size) throw foreignEntry(name);
    if (this.#manifest && length !== Math.min(pieceBytes, size - offset))
      throw invalidArchive(`${quoted(name)} has the wrong length`);
  }

  #checkTotal(bytes: number): void {
    const { maxBytes } = this.#options;
    if (bytes <= maxBytes) return;
    const message = `This archive unpacks to at least ${bytes} bytes, and the limit is ${maxBytes}. Raise maxBytes if you trust it.`;
    throw new VmforkError('RESOURCE_LIMIT', message, { bytes, maxBytes });
  }

  async #targetOf(folder: string): Promise<Target> {
    const known = this.#targets.get(folder);
    if (known) return known;
    if (this.#targets.size > maxDrives) throw invalidArchive(`it has more than ${maxDrives} drives`);
    await using file = new SharedFile(this.#options.scratch.newPath('import'));
    const handle = await open(file.path, 'wx+', privateFile);
    const target = { file: file.clone(), handle, pieces: new Map() };
    this.#targets.set(folder, target);
    return target;
  }

  /** Of the entries in the order of an export, as they now lie on the disk. */
  async #digest(manifest: ArchiveManifest): Promise<string> {
    const digest = createHash('sha256');
    for (const name of [manifestEntry, vmstateEntry])
      addToDigest(digest, { name, bytes: this.#required(name) });
    const buffer = Buffer.alloc(pieceBytes);
    for (const folder of sizesIn(manifest).keys()) {
      const { handle, pieces } = await this.#targetOf(folder);
      for (const [offset, length] of [...pieces].sort(([a], [b]) => a - b)) {
        throwIfAborted(this.#options.signal);
        // The file ends with its last page that is not zeros.
        const { bytesRead } = await handle.read(buffer, 0, length, offset);
        const bytes = buffer.fill(0, bytesRead).subarray(0, length);
        addToDigest(digest, { name: pieceEntry(folder, offset), bytes });
      }
    }
    return digest.digest('hex');
  }
}

/** By folder, in the order of an export. */
function sizesIn({ memoryBytes, drives }: ArchiveManifest): Map<string, number> {
  return new Map([
    [memoryFolder, memoryBytes],
    ...drives.map(({ name, bytes }): [string, number] => [driveFolder(name), bytes]),
  ]);
}

function foreignEntry(path: string): VmforkError {
  return invalidArchive(`${quoted(path.slice(0, 200))} does not belong in it`);
}

async function writeSparsely(handle: FileHandle, bytes: Buffer, position: number): Promise<void> {
  const isHole = (start: number): boolean => zeroPage.equals(bytes.subarray(start, start + zeroPage.length));
  const writeRun = async (start: number, end: number): Promise<void> => {
    for (let done = start; done < end; ) {
      done += (await handle.write(bytes, done, end - done, position + done)).bytesWritten;
    }
  };
  const writes: Promise<void>[] = [];
  for (let end = 0; end < bytes.length; end += zeroPage.length) {
    const start = end;
    while (end < bytes.length && !isHole(end)) end += zeroPage.length;
    if (end > start) writes.push(writeRun(start, Math.min(end, bytes.length)));
  }
  await finishAll(writes);
}
