// A disk image as the disk server holds it. The image's layers decide, and the server's stack follows them.
import { report } from '../base/diagnostics.js';
import { hasCode, VmforkError } from '../base/errors.js';
import { native } from '../base/native.js';
import type { Handle } from '../base/native-types.js';
import { ended } from '../base/waiting.js';
import { MemoryImage } from '../memory/index.js';
import { copyToLayers, DiskImage, imageBytesFor, layersOf, tidyLayers } from '../store/index.js';
import type { DiskServer } from './server.js';

/** A message takes 64 files, and a partial layer has two. */
const maxLayersInRequest = 32;
/** Settling reads and writes an index, which can wait until a fork's children have started. */
const settleDelayMs = 200;

export class ServedStack {
  readonly id: number;
  readonly #server: DiskServer;
  /** The stack under its sealed top, until it has settled. */
  #below: ServedStack | undefined;
  #layerIds = new Set<string>();

  constructor(server: DiskServer, id: number, below?: ServedStack) {
    this.#server = server;
    this.id = id;
    this.#below = below;
  }

  /** How many sealed tops a read may have to look through. */
  get unsettled(): number {
    return this.#below ? 1 + this.#below.unsettled : 0;
  }

  /** Gives the server the image's layers, apart from those that it has in the stack below. */
  async settle(image: MemoryImage, signal: AbortSignal): Promise<void> {
    await using layers = await layersOf(image, signal);
    let base = this.#below ?? this;
    const lacking = layers.filter(({ id }) => !base.#layerIds.has(id)).map(({ handle }) => handle);
    do {
      const batch = lacking.splice(0, maxLayersInRequest);
      await this.#server.inTime(this.#server.settle(this.id, base.id, batch), signal);
      base = this;
    } while (lacking.length > 0);
    this.#layerIds = new Set(layers.map(({ id }) => id));
    this.#below = undefined;
  }

  close(): Promise<void> {
    return this.#server.free('release', this.id);
  }
}

export async function emptyStack(
  server: DiskServer,
  size: number,
  signal?: AbortSignal,
): Promise<ServedStack> {
  const stack = new ServedStack(server, server.newId());
  const asking = server.ask('zeros', [stack.id, size]);
  await server.inTime(asking, signal).catch((error) => {
    void ended(asking).then(() => stack.close());
    throw error;
  });
  return stack;
}

/** Borrowed from the image. */
export function stackOf(image: DiskImage, server: DiskServer, signal?: AbortSignal): Promise<ServedStack> {
  const serve = async (life: AbortSignal): Promise<ServedStack> => {
    const layers = await image.layers(life);
    const stack = await emptyStack(server, image.size, life);
    await stack.settle(layers, life).catch(async (error) => {
      await stack.close();
      throw error;
    });
    return stack;
  };
  return image.form(server, serve, signal);
}

/** The image of a stack that a drive has just sealed. It takes over the stack and `below`. */
export function sealedImage(server: DiskServer, stack: ServedStack, below: DiskImage): DiskImage {
  let layers: MemoryImage | undefined;
  const toLayers = async (signal: AbortSignal): Promise<MemoryImage> => {
    layers ??= await finishTop(server, stack, await below.layers(signal), signal);
    // The layers are whole without the server.
    await stack.settle(layers, signal).catch((error) => error === server.end || Promise.reject(error));
    return layers.clone();
  };
  const close = (): Promise<unknown> => {
    clearTimeout(timer);
    return Promise.all([layers?.close(), below.close()]);
  };
  const image = imageOfStack(server, stack, DiskImage.of(below.size, { toLayers, close }));
  const timer = setTimeout(() => settleInBackground(image), settleDelayMs).unref();
  return image;
}

/** The image that a mirrored drive starts over, into which the file is copied. It takes over the stack. */
export function mirrorImage(
  server: DiskServer,
  stack: ServedStack,
  file: Handle<'file'>,
  size: number,
): DiskImage {
  const toLayers = async (signal: AbortSignal): Promise<MemoryImage> => {
    await using zeros = MemoryImage.zeros(imageBytesFor(size));
    await using layers = await copyToLayers(file, zeros, server.scratchDir, signal);
    await stack.settle(layers, signal);
    return layers.clone();
  };
  const image = imageOfStack(server, stack, DiskImage.of(size, { toLayers, close: async () => {} }));
  settleInBackground(image);
  return image;
}

function imageOfStack(server: DiskServer, stack: ServedStack, image: DiskImage): DiskImage {
  void image.form(server, async () => stack);
  return image;
}

/** It does not keep the image. Whoever needs the layers after a failure tries again. */
function settleInBackground(image: DiskImage): void {
  const held = image.tryClone();
  held?.layers().catch((error) => hasCode(error, 'ABORTED', 'CLOSED') || report('settling a disk', error));
  void held?.close();
}

async function finishTop(
  server: DiskServer,
  stack: ServedStack,
  below: MemoryImage,
  signal: AbortSignal,
): Promise<MemoryImage> {
  const { file } = await server.inTime(server.ask('finish', [stack.id]), signal);
  if (!file) {
    throw new VmforkError(
      'RESOURCE_LIMIT',
      'There is no descriptor for a layer. Close some VMs, or raise the limit (ulimit -n).',
    );
  }
  const stacking = native().stackLayer(below.handle, file);
  await using image = MemoryImage.adopt(await stacking.finally(() => native().release(file)));
  await tidyLayers(image, server.scratchDir, signal);
  return image.clone();
}
