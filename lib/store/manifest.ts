import { isDeepStrictEqual } from 'node:util';
import type { LinkedDrive } from './linked-drives.js';
import type { Origin } from './origin.js';
import type { Json } from './values.js';

/** What a saved state is, apart from its memory and disks. It never changes. */
export interface Manifest {
  readonly id: string;
  readonly vmstate: Uint8Array;
  /** The VM's description, which the store does not read. Null for imported files of Firecracker's. */
  readonly machine: Json;
  readonly origin: Origin;
  /** The user's read-only drives as they were at the capture, by the name under which the vmstate opens each. */
  readonly linked: Readonly<Record<string, LinkedDrive>>;
}

export interface StackedLayer {
  readonly id: string;
  readonly neededBytes: number;
}

/** A writable drive. */
export interface StoredStack {
  readonly name: string;
  readonly bytes: number;
  readonly layers: readonly StackedLayer[];
}

/** A drive that is kept as a plain file. One from format 1 has no checksum. */
export interface StoredFile {
  readonly name: string;
  readonly id: string;
  readonly checksum: number | undefined;
}

/** A manifest with the blobs that hold its memory and disks. Compaction may swap its layers for equal ones. */
export interface StoredManifest extends Manifest {
  readonly memoryBytes: number;
  /** The whole stack, oldest first. */
  readonly layers: readonly StackedLayer[];
  readonly stacks: readonly StoredStack[];
  readonly disks: readonly StoredFile[];
}

export function hasSameLayers(a: StoredManifest, b: StoredManifest): boolean {
  return isDeepStrictEqual([a.layers, a.stacks], [b.layers, b.stacks]);
}
