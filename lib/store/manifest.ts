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
  readonly visibleBytes: number;
}

/** A manifest with the blobs that hold its memory and disks. Compaction may swap its layers for equal ones. */
export interface StoredManifest extends Manifest {
  readonly memoryBytes: number;
  /** The whole stack, oldest first. */
  readonly layers: readonly StackedLayer[];
  readonly disks: readonly { name: string; id: string }[];
}
