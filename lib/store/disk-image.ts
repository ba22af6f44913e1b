import { statSync } from 'node:fs';
import { truncate } from 'node:fs/promises';
import { join } from 'node:path';
import { attemptAll, reporting } from '../base/diagnostics.js';
import { VmforkError } from '../base/errors.js';
import { newId } from '../base/ids.js';
import { native } from '../base/native.js';
import type { Handle } from '../base/native-types.js';
import { Reference } from '../base/reference.js';
import { abortable, ended, throwIfAborted } from '../base/waiting.js';
import { maxImageBytes } from '../memory/image.js';
import { MemoryImage } from '../memory/index.js';
import { type FileSource, SharedFile } from './blobs/shared-file.js';
import { imageBytesFor } from './geometry.js';

/** Where a disk's bytes are until they are in layers. */
export interface DiskSource {
  /** Layers that probably hold most of the same bytes. */
  readonly base?: MemoryImage;
  /** After a failure it may be called again. */
  toLayers(signal: AbortSignal): Promise<MemoryImage>;
  close(): Promise<unknown>;
}

interface Closable {
  close(): Promise<unknown>;
}

interface Shared {
  readonly size: number;
  /** Aborted with the last handle. */
  readonly life: AbortController;
  readonly forms: Map<unknown, Promise<Closable>>;
  source: DiskSource | undefined;
  layers?: MemoryImage;
  file?: SharedFile;
}

export function checkDiskSize(path: string, bytes: number): number {
  if (bytes <= maxImageBytes) return bytes;
  const message = `${path} has ${bytes} bytes, and a writable drive may have 4 TiB. Use a smaller one, or make it read-only.`;
  throw new VmforkError('RESOURCE_LIMIT', message, { path });
}

/**
 * A handle of a writable drive's bytes at one instant. They are kept in the same layers as memory, but go there
 * only when something needs that, so that a fork does not wait for it.
 */
export class DiskImage implements AsyncDisposable {
  /** In bytes. */
  readonly size: number;
  readonly #reference: Reference<Shared>;

  private constructor(reference: Reference<Shared>) {
    this.#reference = reference;
    this.size = reference.value.size;
  }

  /** The source is closed with the image, or once it has given its layers. */
  static of(size: number, source: DiskSource): DiskImage {
    const shared = { size, life: new AbortController(), forms: new Map(), source };
    return new DiskImage(Reference.to<Shared>('disk', shared, free));
  }

  /** Clones the layers. */
  static ofLayers(size: number, layers: MemoryImage): DiskImage {
    const base = layers.clone();
    return DiskImage.of(size, { base, toLayers: async () => base.clone(), close: () => base.close() });
  }

  /** Clones the file and `similar`, over which only the pages that differ make a new layer. */
  static ofFile(
    file: SharedFile,
    dir: string,
    similar?: MemoryImage,
    onLayers?: (layers: MemoryImage) => void,
  ): DiskImage {
    const size = checkDiskSize(file.path, statSync(file.path).size);
    const base =
      similar?.size === imageBytesFor(size) ? similar.clone() : MemoryImage.zeros(imageBytesFor(size));
    const toLayers = async (signal: AbortSignal): Promise<MemoryImage> => {
      const layers = await copyPathToLayers(file.path, base, dir, signal);
      onLayers?.(layers);
      return layers;
    };
    const image = DiskImage.of(size, { base, toLayers, close: () => base.close() });
    image.#reference.value.file = file.clone();
    return image;
  }

  /** Borrowed: its own layers if it has them yet, or else those that it will be compared with. */
  get nearestLayers(): MemoryImage | undefined {
    const { layers, source } = this.#reference.value;
    return layers ?? source?.base;
  }

  /** Borrowed. It is rounded up to whole pages. */
  layers(signal?: AbortSignal): Promise<MemoryImage> {
    const shared = this.#reference.value;
    const convert = async (life: AbortSignal): Promise<MemoryImage> => {
      const source = shared.source as DiskSource;
      shared.layers = await source.toLayers(life);
      shared.source = undefined;
      await source.close().catch(reporting("closing a disk's source"));
      return shared.layers;
    };
    return this.form('layers', convert, signal);
  }

  /** Borrowed: the bytes as a plain file, to make clones of. */
  async file(dir: string, signal?: AbortSignal): Promise<SharedFile> {
    const flatten = async (life: AbortSignal): Promise<SharedFile> => {
      const layers = await this.layers(life);
      await using file = new SharedFile(join(dir, newId('disk')));
      await writeDiskFile(layers, this.size, file.path, life);
      return file.clone();
    };
    return this.#reference.value.file ?? this.form('file', flatten, signal);
  }

  /** Another form of the same bytes, which is made once and closed with the last handle. A failure is not kept. */
  form<Form extends Closable>(
    key: unknown,
    make: (life: AbortSignal) => Promise<Form>,
    signal?: AbortSignal,
  ): Promise<Form> {
    const { forms, life } = this.#reference.value;
    let making = forms.get(key) as Promise<Form> | undefined;
    if (!making) {
      making = make(life.signal);
      forms.set(key, making);
      making.catch(() => forms.delete(key));
    }
    return abortable(making, signal);
  }

  clone(): DiskImage {
    return new DiskImage(this.#reference.clone());
  }

  /** Works on a closed handle too, for as long as another is open. */
  tryClone(): DiskImage | undefined {
    const reference = this.#reference.tryClone();
    return reference && new DiskImage(reference);
  }

  close(): Promise<void> {
    return this.#reference.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}

/** A plain file whose bytes are in layers, from which the disk server can show them before they are all here. */
export class LayeredSource implements FileSource {
  readonly size: number;
  readonly image: DiskImage;

  /** Clones the image. */
  constructor(image: DiskImage) {
    this.size = image.size;
    this.image = image.clone();
  }

  /** Borrowed. Nothing for a file that is at its path. */
  static imageOf({ source }: SharedFile): DiskImage | undefined {
    return source instanceof LayeredSource ? source.image : undefined;
  }

  async write(path: string, signal: AbortSignal | undefined): Promise<void> {
    const write = async (life: AbortSignal): Promise<Closable> => {
      await writeDiskFile(await this.image.layers(life), this.size, path, life);
      return { close: async () => undefined };
    };
    await this.image.form(path, write, signal);
  }

  close(): Promise<void> {
    return this.image.close();
  }
}

/** An image with the file's bytes: `base`, under one unnamed layer of the pages that differ. */
export async function copyToLayers(
  file: Handle<'file'>,
  base: MemoryImage,
  dir: string,
  signal: AbortSignal,
): Promise<MemoryImage> {
  throwIfAborted(signal);
  await using image = MemoryImage.adopt(await native().overlayFile(base.handle, file, dir));
  await image.waitUntilDrained({ signal });
  return image.clone();
}

export async function copyPathToLayers(
  path: string,
  base: MemoryImage,
  dir: string,
  signal: AbortSignal,
): Promise<MemoryImage> {
  const file = await native().openFile(path, false);
  return copyToLayers(file, base, dir, signal).finally(() => native().release(file));
}

/** Merges the unnamed layers that are small or mostly hidden. A failure leaves the image as it is. */
export async function tidyLayers(
  image: MemoryImage,
  dir: string,
  signal: AbortSignal | undefined,
): Promise<MemoryImage> {
  await abortable(native().tidyImage(image.handle, dir).catch(reporting('merging layers')), signal);
  return image;
}

export async function writeDiskFile(
  layers: MemoryImage,
  size: number,
  path: string,
  signal: AbortSignal,
): Promise<void> {
  await layers.flatten(path, { signal });
  await truncate(path, size);
}

async function free(shared: Shared): Promise<void> {
  shared.life.abort();
  await Promise.all(Array.from(shared.forms.values(), ended));
  const forms = await Promise.all(shared.forms.values());
  await attemptAll(
    'freeing a disk',
    [...forms, shared.source, shared.file].map((each) => each?.close()),
  );
}
