import { stat } from 'node:fs/promises';
import { unless } from '../base/errors.js';
import { layersOf } from './blobs/layers.js';
import type { Catalog } from './catalog/catalog.js';
import type { SnapshotInfo } from './catalog/records.js';
import { allocatedBytes } from './file-system.js';
import { diskFile, layerFile } from './layout.js';
import type { SavedState } from './saved-state.js';
import { sum } from './values.js';

/** For a state that is not kept, the sizes are those that it would have. */
export async function describeState(
  catalog: Catalog,
  state: SavedState,
  name: string | undefined,
  signal: AbortSignal,
): Promise<SnapshotInfo> {
  const kept = await catalog.describeSnapshot(state.id, name ?? null, signal);
  if (kept) return kept;

  await using layers = await layersOf(state.memory, signal);
  const sizes = new Map(layers.map(({ id, fileBytes }) => [layerFile(id), fileBytes]));
  for (const disk of Object.values(state.disks)) {
    await using stack = await layersOf(await disk.layers(signal), signal);
    for (const { id, fileBytes } of stack) sizes.set(layerFile(id), fileBytes);
  }
  for (const { id, path, source } of Object.values(state.files))
    sizes.set(diskFile(id), source?.size ?? allocatedBytes(await stat(path)));
  const stored = await catalog.storedBlobs([...sizes.keys()], signal);
  const sharedBytes = sum(Array.from(stored, (blob) => sizes.get(blob) ?? 0));
  await catalog.flushHistory(signal);
  const [record] = (await catalog.getRecord(state.id, signal).catch(unless('NOT_FOUND'))) ?? [];
  return {
    id: state.id,
    name: null,
    parent: record?.parent ?? null,
    createdAt: record?.createdAt ?? null,
    keptAt: null,
    metadata: record?.metadata ?? {},
    origin: { ...state.origin },
    memoryBytes: state.memory.size,
    ownBytes: sum(sizes.values()) - sharedBytes + state.vmstate.length,
    sharedBytes,
    layers: layers.length,
  };
}
