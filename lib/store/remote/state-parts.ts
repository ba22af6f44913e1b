import { attemptAll } from '../../base/diagnostics.js';
import { native } from '../../base/native.js';
import type { Handle } from '../../base/native-types.js';
import { allOrUndo } from '../../base/waiting.js';
import { MemoryImage } from '../../memory/index.js';
import { DiskImage } from '../disk-image.js';
import { imageBytesFor } from '../geometry.js';
import { SavedState, type SavedStateFields } from '../saved-state.js';

export interface Stacks<Layer> {
  memoryBytes: number;
  layers: readonly Layer[];
  stacks: readonly { name: string; bytes: number; layers: readonly Layer[] }[];
}

export function allLayers<Layer extends { id: string }>({ layers, stacks }: Stacks<Layer>): Layer[] {
  const all = [...layers, ...stacks.flatMap((stack) => stack.layers)];
  return [...new Map(all.map((layer) => [layer.id, layer])).values()];
}

/** Makes a state whose memory and writable drives lie in the layers that `open` gives, each once. */
export async function stateOver<Layer extends { id: string }>(
  fields: Omit<SavedStateFields, 'memory' | 'disks'>,
  parts: Stacks<Layer>,
  open: (layer: Layer) => Promise<Handle<'layer'>>,
): Promise<SavedState> {
  const opening = allLayers(parts).map(async (layer) => [layer.id, await open(layer)] as const);
  const handles = new Map(await allOrUndo(opening, ([, handle]) => native().release(handle)));
  const opened: { close(): Promise<void> }[] = [];
  const stack = async (bytes: number, layers: readonly Layer[]): Promise<MemoryImage> => {
    const list = layers.map(({ id }) => handles.get(id) as Handle<'layer'>);
    const image = MemoryImage.adopt(await native().imageOfLayers(bytes, list));
    opened.push(image);
    return image;
  };
  try {
    const memory = await stack(parts.memoryBytes, parts.layers);
    const disks = new Map<string, DiskImage>();
    for (const { name, bytes, layers } of parts.stacks) {
      const disk = DiskImage.ofLayers(bytes, await stack(imageBytesFor(bytes), layers));
      opened.push(disk);
      disks.set(name, disk);
    }
    return new SavedState({ ...fields, memory, disks: Object.fromEntries(disks) });
  } finally {
    await attemptAll('closing the parts of a snapshot', [
      ...opened.map((each) => each.close()),
      native().release(...handles.values()),
    ]);
  }
}
