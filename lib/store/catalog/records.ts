// What goes into the catalogue and what comes out, whichever database holds it.
import type { StackedLayer, StoredManifest } from '../manifest.js';
import type { Origin } from '../origin.js';
import type { Json, Metadata } from '../values.js';
import type { Ending } from './history.js';

export interface SnapshotInfo {
  id: string;
  /** Null unless it is kept. One that was kept without a name has its id for a name. */
  name: string | null;
  /** The run that it was taken from. */
  parent: string | null;
  createdAt: string | null;
  keptAt: string | null;
  metadata: Metadata;
  origin: Origin;
  memoryBytes: number;
  /** Bytes on disk that no other kept snapshot or suspended VM uses. */
  ownBytes: number;
  sharedBytes: number;
  layers: number;
}

export interface KeepRequest {
  name: string | undefined;
  metadata: Metadata | undefined;
  replace: boolean;
}

export interface Named {
  id: string;
  name: string;
}

/** What holds a state in the store. */
export type Holder = { name: string } | { vm: string };

export interface StateEntry {
  manifest: StoredManifest;
  isVmstateIntact: boolean;
  /** The length that each blob should have, by its path in the store. */
  lengths: Map<string, number>;
}

export interface Sizes {
  ownBytes: number;
  sharedBytes: number;
}

export interface Totals {
  bytes: number;
  snapshots: number;
  suspendedVms: number;
}

/** The result of a write that may have freed states. */
export type Changed<Result> = Result & {
  /** The ids of the states that lost their last holder. */
  dropped: string[];
  freedBytes: number;
};

export interface Page<Item> {
  items: Item[];
  /** Where the next page starts, if there may be one. */
  next: number | undefined;
}

export interface SuspendedVm extends Sizes {
  vm: string;
  name: string | null;
  /** The id of the state that it wakes from. */
  snapshot: string;
  info: Json;
  suspendedAt: string;
  memoryBytes: number;
}

export interface Suspension {
  vm: string;
  state: string;
  info: Json;
  /** The lease of the process that is waking it, or has woken it. */
  claim: string | null;
  isWoken: boolean;
}

export interface Stack {
  /** The state's id. */
  id: string;
  /** The name of the disk, unless it is the memory. */
  disk: string | undefined;
  layers: string[];
}

export interface MergeCandidate extends Stack {
  /** Names it among the stacks to skip. */
  key: string;
  /** Of its image. */
  bytes: number;
  /** Its layers that no older state uses. */
  owned: string[];
  /** The other stacks that use any of those. */
  users: Stack[];
}

export interface Restacking extends Stack {
  next: StackedLayer[];
}

/** A run of a VM, or a snapshot. It is plain JSON; times are ISO 8601. */
export interface LineageRecord {
  id: string;
  kind: 'run' | 'snapshot';
  /** For a snapshot, the run that it was taken from. For a run, the snapshot that it started from. */
  parent: string | null;
  vm: string | null;
  name: string | null;
  createdAt: string;
  /** Null for a snapshot, and for a run that goes on. The reason is 'lost' if its process died. */
  ended: (Ending & { at: string }) | null;
  /** Whether this is a snapshot that the store has now. */
  kept: boolean;
  metadata: Metadata;
  timings: Record<string, number>;
  details: Json;
}
