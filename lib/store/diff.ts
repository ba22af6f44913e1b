import { VmforkError } from '../base/errors.js';
import type { ByteRange } from '../memory/index.js';
import type { DiskImage } from './disk-image.js';
import type { SavedState } from './saved-state.js';
import { sum } from './values.js';

export interface Difference {
  /** Whole pages, as offsets in Firecracker's memory file or on the disk. */
  ranges: ByteRange[];
  bytes: number;
}

/** Its own ranges are those of guest memory. */
export interface SnapshotDiff extends Difference {
  /** For each drive that the store holds for either, by its file name, such as `drive-data`. */
  disks: Record<string, Difference>;
}

export async function diffStates(
  a: SavedState,
  b: SavedState,
  dir: string,
  signal: AbortSignal,
): Promise<SnapshotDiff> {
  if (a.memory.size !== b.memory.size) {
    const message = `These snapshots have ${a.memory.size} and ${b.memory.size} bytes of memory. Compare two of one size.`;
    throw new VmforkError('INCOMPATIBLE', message);
  }
  const disks = new Map<string, Difference>();
  for (const name of Object.keys({ ...a.disks, ...a.files, ...b.disks, ...b.files })) {
    const isOneFile = a.files[name] !== undefined && a.files[name].id === b.files[name]?.id;
    disks.set(
      name,
      total(isOneFile ? [] : await diffDisks(a.diskImage(name, dir), b.diskImage(name, dir), signal)),
    );
  }
  return { ...total(await a.memory.diff(b.memory, { signal })), disks: Object.fromEntries(disks) };
}

/** A disk that one lacks, or has in another size, differs as a whole. */
async function diffDisks(
  a: DiskImage | undefined,
  b: DiskImage | undefined,
  signal: AbortSignal,
): Promise<ByteRange[]> {
  if (!a || !b || a.size !== b.size) return [{ offset: 0, length: Math.max(a?.size ?? 0, b?.size ?? 0) }];
  const ranges = await (await a.layers(signal)).diff(await b.layers(signal), { signal });
  return ranges.map(({ offset, length }) => ({ offset, length: Math.min(length, a.size - offset) }));
}

function total(ranges: ByteRange[]): Difference {
  return { ranges, bytes: sum(ranges.map(({ length }) => length)) };
}
