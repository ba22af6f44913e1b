// The names in layers/ and disks/. These calls block, because they are made under the catalogue's write lock.
import {
  closeSync,
  existsSync,
  fsyncSync,
  lstatSync,
  openSync,
  readdirSync,
  renameSync,
  unlinkSync,
} from 'node:fs';
import { basename, dirname, join } from 'node:path';
import { allocatedBytes, type Garbage } from '../file-system.js';

export interface PublishedBlob {
  name: string;
  length: number;
  /** On disk. */
  bytes: number;
}

const blobName = /^(layers|disks)\/[0-9a-f]{32}$/;
const slowToFreeBytes = 16 * 2 ** 20;
const maxHeldFiles = 64;

export const stagedPath = (staging: string, name: string): string => join(staging, basename(name));
export const isStaged = (staging: string, name: string): boolean => existsSync(stagedPath(staging, name));
export const hasBlob = (dir: string, name: string): boolean => existsSync(join(dir, name));

export function listBlobs(dir: string): string[] {
  return ['layers', 'disks'].flatMap((kind) => readdirSync(join(dir, kind)).map((name) => `${kind}/${name}`));
}

/** Moves flushed files into place, durably. */
export function publishBlobs(dir: string, staging: string, names: readonly string[]): PublishedBlob[] {
  const published = names.map((name) => {
    renameSync(stagedPath(staging, name), join(dir, name));
    const status = lstatSync(join(dir, name));
    return { name, length: status.size, bytes: Math.min(status.size, allocatedBytes(status)) };
  });
  for (const kind of new Set(names.map((name) => dirname(name)))) syncNow(join(dir, kind));
  return published;
}

export function syncNow(path: string): void {
  const descriptor = openSync(path, 'r');
  try {
    fsyncSync(descriptor);
  } finally {
    closeSync(descriptor);
  }
}

/** Keeps large files open until it is disposed of, so that their blocks are freed after the lock is released. */
export class BlobRemover implements Disposable {
  readonly #dir: string;
  readonly #dryRun: boolean;
  readonly #held: number[] = [];

  constructor(dir: string, dryRun: boolean) {
    this.#dir = dir;
    this.#dryRun = dryRun;
  }

  /** Leaves alone whatever is not a blob. */
  remove(names: readonly string[]): Garbage[] {
    return names.flatMap((name) => {
      const path = join(this.#dir, name);
      const status = blobName.test(name) ? lstatSync(path, { throwIfNoEntry: false }) : undefined;
      if (!status?.isFile()) return [];
      const bytes = allocatedBytes(status);
      if (!this.#dryRun) {
        if (bytes > slowToFreeBytes && this.#held.length < maxHeldFiles) this.#held.push(openSync(path, 'r'));
        unlinkSync(path);
      }
      return [{ path, bytes }];
    });
  }

  [Symbol.dispose](): void {
    for (const descriptor of this.#held.splice(0)) closeSync(descriptor);
  }
}
