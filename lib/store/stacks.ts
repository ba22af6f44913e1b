import { join } from 'node:path';
import { MemoryImage, type MemoryLayer } from '../memory/index.js';
import type { StackedLayer } from './database/states.js';
import { layerFile } from './layout.js';

/** Opens kept layers, oldest first. An image that is all zeros has none. */
export async function openStack(
  dir: string,
  ids: readonly string[],
  memoryBytes: number,
): Promise<MemoryImage> {
  if (ids.length === 0) return MemoryImage.zeros(memoryBytes);
  const paths = ids.map((id) => join(dir, layerFile(id)));
  return MemoryImage.open(paths, { layersOnly: true });
}

export async function withImage<Result>(
  opening: MemoryImage | Promise<MemoryImage>,
  use: (image: MemoryImage) => Promise<Result>,
): Promise<Result> {
  const image = await opening;
  try {
    return await use(image);
  } finally {
    await image.close();
  }
}

export async function withLayers<Result>(
  image: MemoryImage,
  use: (layers: MemoryLayer[]) => Promise<Result> | Result,
): Promise<Result> {
  const layers = await image.layers();
  try {
    return await use(layers);
  } finally {
    await Promise.all(layers.map((layer) => layer.close()));
  }
}

export function describeStack(layers: readonly MemoryLayer[]): StackedLayer[] {
  return layers.map(({ id, visibleBytes }) => ({ id, visibleBytes }));
}

/** Whether an image consists of exactly these layers, in this order. */
export function hasStack(image: MemoryImage, ids: readonly string[]): Promise<boolean> {
  return withLayers(image, (layers) => layers.map(({ id }) => id).join() === ids.join());
}

/** Copies an image into one checksummed layer of our own, which has no name yet. */
export function toOwnLayer(
  image: MemoryImage,
  dir: string,
  signal: AbortSignal | undefined,
): Promise<MemoryImage> {
  return withImage(MemoryImage.zeros(image.size), (zeros) =>
    withImage(zeros.overlay(image, { dir }), async (copy) => {
      await copy.waitUntilDrained({ signal });
      return copy.clone();
    }),
  );
}
