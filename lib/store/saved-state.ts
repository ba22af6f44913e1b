import { attemptAll } from '../base/diagnostics.js';
import { Reference } from '../base/reference.js';
import type { MemoryImage } from '../memory/index.js';
import { checkFiles } from './blobs/file-checksums.js';
import type { SharedFile } from './blobs/shared-file.js';
import { DiskImage, LayeredSource } from './disk-image.js';
import { checkLinkedDrives, type LinkedDrive } from './linked-drives.js';
import type { Manifest } from './manifest.js';
import type { Origin } from './origin.js';
import type { Json } from './values.js';

export interface SavedStateFields extends Manifest {
  readonly memory: MemoryImage;
  /** Writable drives, by the relative name under which the vmstate opens them. */
  readonly disks?: Readonly<Record<string, DiskImage>>;
  /** The other drives that the store owns: read-only ones, and any that came as plain files. */
  readonly files: Readonly<Record<string, SharedFile>>;
}

interface Content extends SavedStateFields {
  readonly disks: Readonly<Record<string, DiskImage>>;
  /** Of those files that have been used as writable drives. */
  readonly fileImages: Map<string, DiskImage>;
  readonly cleanups: Set<() => unknown>;
}

/** A handle of everything that a restore needs. Its memory, disks and files are borrowed: clone one to keep it. */
export class SavedState implements SavedStateFields, AsyncDisposable {
  readonly id: string;
  readonly vmstate: Uint8Array;
  readonly machine: Json;
  readonly origin: Origin;
  readonly linked: Readonly<Record<string, LinkedDrive>>;
  readonly memory: MemoryImage;
  readonly files: Readonly<Record<string, SharedFile>>;
  readonly disks: Readonly<Record<string, DiskImage>>;
  readonly #reference: Reference<Content>;

  /** Clones the memory, the disks and the files. */
  constructor(source: SavedStateFields | Reference<Content>) {
    this.#reference =
      source instanceof Reference ? source : Reference.to('snapshot', contentOf(source), free);
    const content = this.#reference.value;
    this.id = content.id;
    this.vmstate = content.vmstate;
    this.machine = content.machine;
    this.origin = content.origin;
    this.linked = content.linked;
    this.memory = content.memory;
    this.files = content.files;
    this.disks = content.disks;
  }

  /** Borrowed: a drive that the store owns, in either form, as an image. `dir` is for its layers. */
  diskImage(name: string, dir: string): DiskImage | undefined {
    const { fileImages } = this.#reference.value;
    const file = this.files[name];
    const layered = file && LayeredSource.imageOf(file);
    if (layered) return layered;
    if (file && !fileImages.has(name)) fileImages.set(name, DiskImage.ofFile(file, dir));
    return this.disks[name] ?? fileImages.get(name);
  }

  /** Throws if a drive that Firecracker would read by itself has changed or is damaged. */
  async checkPlainDrives(signal: AbortSignal): Promise<void> {
    await checkLinkedDrives(this.linked);
    await checkFiles(this.files, signal);
  }

  /** For whoever reads the files by their paths. */
  async fetchFiles(signal: AbortSignal | undefined): Promise<void> {
    await Promise.all(Object.values(this.files).map((file) => file.fetch(signal)));
  }

  clone(): SavedState {
    return new SavedState(this.#reference.clone());
  }

  /** Works on a closed handle too, for as long as another is open. */
  tryClone(): SavedState | undefined {
    const reference = this.#reference.tryClone();
    return reference && new SavedState(reference);
  }

  /** `cleanup` is called in the same tick as the last handle's close, which waits for it. */
  onFreed(cleanup: () => unknown): void {
    this.#reference.value.cleanups.add(cleanup);
  }

  close(): Promise<void> {
    return this.#reference.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}

function contentOf({
  id,
  vmstate,
  machine,
  origin,
  linked,
  memory,
  files,
  disks = {},
}: SavedStateFields): Content {
  return {
    id,
    vmstate,
    machine,
    origin,
    linked,
    memory: memory.clone(),
    files: Object.fromEntries(Object.entries(files).map(([name, file]) => [name, file.clone()])),
    disks: Object.fromEntries(Object.entries(disks).map(([name, disk]) => [name, disk.clone()])),
    fileImages: new Map(),
    cleanups: new Set(),
  };
}

function free({ cleanups, memory, files, disks, fileImages }: Content): Promise<void> {
  return attemptAll('freeing a snapshot', [
    ...Array.from(cleanups, (cleanup) => cleanup()),
    memory.close(),
    ...[...Object.values(files), ...Object.values(disks), ...fileImages.values()].map((each) => each.close()),
  ]);
}
