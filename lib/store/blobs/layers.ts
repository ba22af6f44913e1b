import { reporting } from '../../base/diagnostics.js';
import { native } from '../../base/native.js';
import { MemoryImage, type MemoryLayer } from '../../memory/index.js';
import type { StackedLayer } from '../manifest.js';

export type Layers = readonly MemoryLayer[] & AsyncDisposable;

/** Handles of the layers that an image shows, oldest first, which are closed together. */
export async function layersOf(image: MemoryImage, signal?: AbortSignal): Promise<Layers> {
  const layers = await image.layers({ signal });
  const close = (): Promise<void> =>
    native()
      .release(...layers.map(({ handle }) => handle))
      .catch(reporting('closing layers'));
  return Object.assign(layers, { [Symbol.asyncDispose]: close });
}

export function idsOf(layers: readonly { id: string }[]): string[] {
  return layers.map(({ id }) => id);
}

export function describeStack(layers: readonly MemoryLayer[]): StackedLayer[] {
  return layers.map(({ id, neededBytes }) => ({ id, neededBytes }));
}

/** Whether an image consists of exactly these layers, in this order. */
export async function hasStack(image: MemoryImage, ids: readonly string[]): Promise<boolean> {
  await using layers = await layersOf(image);
  return idsOf(layers).join() === ids.join();
}

/** Copies an image into one checksummed layer of our own, which has no name yet. */
export async function toOwnLayer(
  image: MemoryImage,
  dir: string,
  signal: AbortSignal | undefined,
): Promise<MemoryImage> {
  await using zeros = MemoryImage.zeros(image.size);
  await using copy = zeros.overlay(image, { dir });
  await copy.waitUntilDrained({ signal });
  return copy.clone();
}
