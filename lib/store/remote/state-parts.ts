import { attemptAll } from '../../base/diagnostics.js';
import { native } from '../../base/native.js';
import type { Handle } from '../../base/native-types.js';
import { allOrUndo } from '../../base/waiting.js';
import { MemoryImage } from '../../memory/index.js';
import type { Scratch } from '../blobs/scratch.js';
import { SharedFile } from '../blobs/shared-file.js';
import { DiskImage, LayeredSource } from '../disk-image.js';
import { imageBytesFor } from '../geometry.js';
import { SavedState, type SavedStateFields } from '../saved-state.js';

export interface Stack<Layer> {
  name: string;
  bytes: number;
  layers: readonly Layer[];
}

/** A state's memory, writable drives and plain files, all as layers. */
export interface Stacks<Layer> {
  memoryBytes: number;
  layers: readonly Layer[];
  stacks: readonly Stack<Layer>[];
  files: readonly (Stack<Layer> & { id: string; checksum: number })[];
}

export function allLayers<Layer extends { id: string }>({ layers, stacks, files }: Stacks<Layer>): Layer[] {
  const all = [...layers, ...[...stacks, ...files].flatMap((stack) => stack.layers)];
  return [...new Map(all.map((layer) => [layer.id, layer])).values()];
}

/** Makes a state over the layers that `open` gives, each once. The files of `fields` stay, unless `parts` has others. */
export async function stateOver<Layer extends { id: string }>(
  fields: Omit<SavedStateFields, 'memory' | 'disks'>,
  parts: Stacks<Layer>,
  scratch: Scratch,
  open: (layer: Layer) => Promise<Handle<'layer'>>,
): Promise<SavedState> {
  const opening = allLayers(parts).map(async (layer) => [layer.id, await open(layer)] as const);
  const handles = new Map(await allOrUndo(opening, ([, handle]) => native().release(handle)));
  const opened: { close(): Promise<void> }[] = [];
  const hold = <Part extends (typeof opened)[number]>(part: Part): Part => {
    opened.push(part);
    return part;
  };
  const imageOf = async (bytes: number, layers: readonly Layer[]): Promise<MemoryImage> => {
    const list = layers.map(({ id }) => handles.get(id) as Handle<'layer'>);
    return hold(MemoryImage.adopt(await native().imageOfLayers(bytes, list)));
  };
  const diskOf = async ({ bytes, layers }: Stack<Layer>): Promise<DiskImage> =>
    hold(DiskImage.ofLayers(bytes, await imageOf(imageBytesFor(bytes), layers)));
  try {
    const memory = await imageOf(parts.memoryBytes, parts.layers);
    const [disks, files] = [new Map<string, DiskImage>(), new Map(Object.entries(fields.files))];
    for (const stack of parts.stacks) disks.set(stack.name, await diskOf(stack));
    for (const file of parts.files) {
      const source = new LayeredSource(await diskOf(file));
      files.set(file.name, hold(new SharedFile(scratch.newPath('disk'), file.id, file.checksum, source)));
    }
    return new SavedState({
      ...fields,
      memory,
      disks: Object.fromEntries(disks),
      files: Object.fromEntries(files),
    });
  } finally {
    await attemptAll('closing the parts of a snapshot', [
      ...opened.map((part) => part.close()),
      native().release(...handles.values()),
    ]);
  }
}
