import { randomUUID } from 'node:crypto';
import { createReadStream } from 'node:fs';
import { type FileHandle, open } from 'node:fs/promises';
import { join } from 'node:path';
import { VmforkError } from '../../base/errors.js';
import { finishAll, privateFile } from '../file-system.js';
import type { SavedStateFields } from '../saved-state.js';
import { SharedFile } from '../shared-file.js';
import { quoted, sum } from '../values.js';
import { type Entry, readEntries } from './entries.js';
import { readMemoryFiles } from './firecracker-files.js';
import {
  driveFolder,
  invalidArchive,
  type Manifest,
  manifestEntry,
  maxManifestBytes,
  memoryFolder,
  parseManifest,
  pieceBytes,
  vmstateEntry,
} from './manifest.js';
import { maxVmstateBytes } from './vmstate.js';

export interface ReadOptions {
  scratchDir: string;
  /** The most that the memory and the drives may add up to. */
  maxBytes: number;
  /** A chance to refuse the archive before its bulk is read. */
  onManifest(manifest: Manifest): Promise<void>;
  signal: AbortSignal;
}

export interface Unpacked extends Pick<SavedStateFields, 'memory' | 'vmstate' | 'files'> {
  manifest: Manifest;
}

/** The memory or a drive, as it is being filled. Nothing in the archive has a say in its path. */
interface Target {
  file: SharedFile;
  handle: FileHandle;
  bytes: number;
  filledTo: number;
}

const zeroPage = Buffer.alloc(4096);

export async function readArchive(
  source: string | AsyncIterable<Uint8Array>,
  options: ReadOptions,
): Promise<Unpacked> {
  const unpacker = new Unpacker(options);
  try {
    const input =
      typeof source === 'string' ? createReadStream(source, { highWaterMark: pieceBytes }) : source;
    await readEntries(
      input,
      (name) => unpacker.limitOf(name),
      (entry) => unpacker.accept(entry),
      options.signal,
    );
    return await unpacker.finish();
  } finally {
    await unpacker.close();
  }
}

class Unpacker {
  readonly #options: ReadOptions;
  readonly #targets = new Map<string, Target>();
  #manifest: Manifest | undefined;
  #vmstate: Buffer | undefined;

  constructor(options: ReadOptions) {
    this.#options = options;
  }

  limitOf(name: string): number {
    if (this.#manifest && this.#vmstate) return this.#locate(name).length;
    const [expected, limit] = this.#manifest
      ? [vmstateEntry, maxVmstateBytes]
      : [manifestEntry, maxManifestBytes];
    if (name !== expected)
      throw invalidArchive(`it has ${quoted(name.slice(0, 200))} in place of ${expected}`);
    return limit;
  }

  async accept({ name, bytes }: Entry): Promise<void> {
    if (!this.#manifest) return this.#start(parseManifest(bytes));
    if (!this.#vmstate) {
      if (bytes.length === 0) throw invalidArchive('its vmstate is empty');
      this.#vmstate = bytes;
      return;
    }
    const { target, offset, length } = this.#locate(name);
    if (bytes.length !== length) throw invalidArchive(`${quoted(name)} is cut short`);
    target.filledTo = offset + length;
    await writeSparsely(target.handle, bytes, offset);
  }

  async finish(): Promise<Unpacked> {
    const [manifest, vmstate] = [this.#manifest, this.#vmstate];
    if (!manifest || !vmstate) throw invalidArchive('it holds no snapshot');
    const fileOf = (folder: string): SharedFile => (this.#targets.get(folder) as Target).file;
    const memory = await readMemoryFiles(
      [fileOf(memoryFolder).path],
      this.#options.scratchDir,
      this.#options.signal,
    );
    const files = Object.fromEntries(
      manifest.drives.map(({ name }) => [name, fileOf(driveFolder(name)).clone()]),
    );
    return { manifest, vmstate, memory, files };
  }

  async close(): Promise<void> {
    await Promise.allSettled(
      [...this.#targets.values()].flatMap(({ handle, file }) => [handle.close(), file.close()]),
    );
  }

  async #start(manifest: Manifest): Promise<void> {
    const { scratchDir, maxBytes, onManifest } = this.#options;
    const sizes = new Map(manifest.drives.map(({ name, bytes }) => [driveFolder(name), bytes]));
    sizes.set(memoryFolder, manifest.memoryBytes);
    const total = sum(sizes.values());
    if (total > maxBytes) {
      const message = `This archive unpacks to ${total} bytes, and the limit is ${maxBytes}. Raise maxBytes if you trust it.`;
      throw new VmforkError('RESOURCE_LIMIT', message, { bytes: total, maxBytes });
    }
    await onManifest(manifest);
    for (const [folder, bytes] of sizes) {
      const file = new SharedFile(join(scratchDir, `import-${randomUUID()}`));
      const handle = await open(file.path, 'wx', privateFile);
      this.#targets.set(folder, { file, handle, bytes, filledTo: 0 });
      await handle.truncate(bytes);
    }
    this.#manifest = manifest;
  }

  /** Pieces must ascend, so an archive can write no more than its manifest declares. */
  #locate(name: string): { target: Target; offset: number; length: number } {
    const [, folder = '', index] = /^(.*)\/(\d{7})$/.exec(name) ?? [];
    const target = this.#targets.get(folder);
    const offset = Number(index) * pieceBytes;
    if (!target || offset < target.filledTo || offset >= target.bytes) {
      throw invalidArchive(`${quoted(name.slice(0, 200))} does not belong where it is`);
    }
    return { target, offset, length: Math.min(pieceBytes, target.bytes - offset) };
  }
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
