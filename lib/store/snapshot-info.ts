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
  await using held = state.clone();
  const kept = await catalog.describeSnapshot(held.id, name ?? null, signal);
  if (kept) return kept;

  await using layers = await layersOf(held.memory, signal);
  const sizes = new Map(layers.map(({ id, fileBytes }) => [layerFile(id), fileBytes]));
  for (const disk of Object.values(held.disks)) {
    await using stack = await layersOf(await disk.layers(signal), signal);
    for (const { id, fileBytes } of stack) sizes.set(layerFile(id), fileBytes);
  }
  for (const { id, path, source } of Object.values(held.files))
    sizes.set(diskFile(id), source?.size ?? allocatedBytes(await stat(path)));
  const stored = await catalog.storedBlobs([...sizes.keys()], signal);
  const sharedBytes = sum(Array.from(stored, (blob) => sizes.get(blob) ?? 0));
  await catalog.flushHistory(signal);
  const [record] = (await catalog.getRecord(held.id, signal).catch(unless('NOT_FOUND'))) ?? [];
  return {
    id: held.id,
    name: null,
    parent: record?.parent ?? null,
    createdAt: record?.createdAt ?? null,
    keptAt: null,
    metadata: record?.metadata ?? {},
    origin: { ...held.origin },
    memoryBytes: held.memory.size,
    ownBytes: sum(sizes.values()) - sharedBytes + held.vmstate.length,
    sharedBytes,
    layers: layers.length,
  };
}
