import { constants } from 'node:buffer';
import {
  checkBoolean,
  checkChoice,
  checkInteger,
  checkOptions,
  outOfRange,
  wrongType,
} from '../base/arguments.js';
import { cancellable, native } from '../base/native.js';
import type { Handle } from '../base/native-types.js';
import { Reference } from '../base/reference.js';
import { abortable, ended, throwIfAborted, type WaitOptions } from '../base/waiting.js';
import { Drain } from './drain.js';
import { FlatCopies, type FlatCopy } from './flat-copy.js';
import type { Frozen, ServedGuest } from './guest.js';
import { MemoryLayer } from './layer.js';
import {
  type ByteRange,
  checkFill,
  checkPath,
  checkTarget,
  type FillOptions,
  type LayerTarget,
  pageBytes,
  toRanges,
} from './options.js';
import { ImageServer, type ServeOptions } from './server.js';
import { MemoryView, type ViewMode } from './view.js';

export type MemoryServer = ImageServer<MemoryImage>;
export type MemoryGuest = ServedGuest<MemoryImage>;
export type MemoryCapture = Frozen<MemoryImage>;

export interface OpenImageOptions extends WaitOptions {
  /** Refuse Firecracker's own files, which have no checksums. */
  layersOnly?: boolean;
}

export interface MapOptions extends FillOptions, WaitOptions {
  /** Default: `mapped`, which no later damage to the image's files can reach, or `lazy` with its options. */
  mode?: ViewMode | 'auto';
  offset?: number;
  length?: number;
}

export interface OverlayOptions extends LayerTarget {
  /** Take the holes of the upper image as zeros, as in a Full file, and not as "unchanged". */
  everyPage?: boolean;
}

/** What all handles of one image have in common. */
interface Shared {
  handle: Handle<'image'>;
  drain: Drain;
  flatCopies: FlatCopies;
  /** Shared guests take other faults than private ones do. */
  trails: Partial<Record<'shared' | 'private', Handle<'trail'>>>;
}

export const maxImageBytes = 2 ** 42;
/** Each piece is copied on JavaScript's thread. */
const readPieceBytes = 2 ** 20;

/** A guest's memory at one instant: a stack of immutable layers, of which the top may still be draining. */
export class MemoryImage implements AsyncDisposable {
  /** In bytes. */
  readonly size: number;
  /** @internal */
  readonly drain: Drain;
  readonly #reference: Reference<Shared>;
  #latestCopy: FlatCopy | undefined;

  private constructor(source: Handle<'image'> | Reference<Shared>) {
    if (typeof source !== 'object') throw new TypeError('Use MemoryImage.open() or zeros(), not new.');
    this.#reference = source instanceof Reference ? source : share(source);
    this.size = native().imageSize(this.handle);
    this.drain = this.#reference.value.drain;
  }

  /** Opens a Full file or a layer, and the Diff files or layers on top of it, oldest first. */
  static async open(paths: string | readonly string[], options: OpenImageOptions = {}): Promise<MemoryImage> {
    const { layersOnly = false, signal } = checkOptions('options', options, ['layersOnly', 'signal']);
    const list = typeof paths === 'string' ? [paths] : paths;
    if (!Array.isArray(list) || list.length === 0) throw wrongType('paths', 'a list of files', paths);
    const files = Array.from(list, (path) => checkPath('Each of paths', path));
    throwIfAborted(signal);
    const opening = native().openImage(files, checkBoolean('layersOnly', layersOnly));
    try {
      return new MemoryImage(await abortable(opening, signal));
    } catch (error) {
      void ended(opening.then((handle) => native().release(handle)));
      throw error;
    }
  }

  static zeros(size: number): MemoryImage {
    checkInteger('size', size, pageBytes, maxImageBytes);
    if (size % pageBytes !== 0) throw outOfRange('size', `a multiple of ${pageBytes}`, size);
    return new MemoryImage(native().zeroImage(size));
  }

  /** @internal */
  static adopt(handle: Handle<'image'>): MemoryImage {
    return new MemoryImage(handle);
  }

  /** @internal */
  get handle(): Handle<'image'> {
    return this.#reference.value.handle;
  }

  /**
   * Resolves when the image no longer depends on the guest that it came from: it is in files, lower layers
   * included, or nobody needs it any more. The drain uses spare CPU time; `waitUntilDrained` hurries it.
   */
  get drained(): Promise<void> {
    return this.drain.ended;
  }

  /** @internal Whether a guest maps shared pages of this image, or of one that it came from. */
  get isShared(): boolean {
    return native().isImageShared(this.handle);
  }

  /** Lets the drain go first until it ends. Gives the bytes that it wrote. */
  async waitUntilDrained(options: WaitOptions = {}): Promise<number> {
    return this.drain.hurry(checkOptions('options', options, ['signal']).signal);
  }

  /** Another handle, to be closed on its own. */
  clone(): MemoryImage {
    return new MemoryImage(this.#reference.clone());
  }

  async read(offset: number, length: number, options: WaitOptions = {}): Promise<Buffer> {
    const { signal } = checkOptions('options', options, ['signal']);
    this.#checkRange(offset, length, 0);
    const bytes = Buffer.allocUnsafe(length);
    let done = 0;
    do {
      throwIfAborted(signal);
      const piece = await native().readImage(
        this.handle,
        offset + done,
        Math.min(readPieceBytes, length - done),
      );
      done += piece.copy(bytes, done);
    } while (done < length);
    return bytes;
  }

  /** Writes a new, sparse memory file that Firecracker can load. It appears whole or not at all. */
  async flatten(path: string, options: WaitOptions = {}): Promise<void> {
    const target = checkPath('path', path);
    await this.#fetch(options);
    await cancellable(options.signal, (cancellation) =>
      native().flattenImage(this.handle, target, cancellation),
    );
  }

  /** The ranges, in whole pages, where two images of one size differ. */
  async diff(other: MemoryImage, options: WaitOptions = {}): Promise<ByteRange[]> {
    this.#checkPeer('other', other);
    await Promise.all([this.#fetch(options), other.#fetch(options)]);
    return toRanges(
      await cancellable(options.signal, (cancellation) =>
        native().diffImages(this.handle, other.handle, cancellation),
      ),
    );
  }

  /** A new image: this one under the pages of `top`, which must be drained. Those that differ form one new layer. */
  overlay(top: MemoryImage, options: OverlayOptions = {}): MemoryImage {
    const { everyPage = false } = checkOptions('options', options, ['path', 'dir', 'everyPage']);
    this.#checkPeer('top', top);
    checkBoolean('everyPage', everyPage);
    return new MemoryImage(native().overlayImage(this.handle, top.handle, everyPage, checkTarget(options)));
  }

  /** The layers that still show, oldest first. Close each. */
  async layers(options: WaitOptions = {}): Promise<MemoryLayer[]> {
    await this.waitUntilDrained(options);
    return native()
      .imageLayers(this.handle)
      .map((layer) => new MemoryLayer(layer));
  }

  /** Replaces some layers by one unnamed layer in `dir`, on top of the others. The bytes stay the same. */
  async compact(layers: readonly MemoryLayer[], options: { dir: string } & WaitOptions): Promise<void> {
    const { signal } = checkOptions('options', options, ['dir', 'signal']);
    const dir = checkPath('dir', options.dir);
    if (!Array.isArray(layers) || ![...layers].every((layer) => layer instanceof MemoryLayer)) {
      throw wrongType('layers', 'a list from layers()', layers);
    }
    await abortable(this.drained, signal);
    const handles = layers.map(({ handle }) => handle);
    await abortable(native().compactImage(this.handle, handles, dir), signal);
  }

  /** A private, copy-on-write copy of the image, or of a part of it, in this process. */
  async map(options: MapOptions = {}): Promise<MemoryView> {
    checkOptions('options', options, ['mode', 'offset', 'length', 'fillBytes', 'replay', 'signal']);
    const { mode = 'auto', offset = 0, fillBytes, replay, signal } = options;
    const { length = this.size - checkInteger('offset', offset, 0, this.size - 1) } = options;
    checkChoice('mode', mode, ['auto', 'lazy', 'mapped']);
    this.#checkRange(offset, length, 1);
    const fill = {
      ...checkFill(options, () => this.#trailFor('private')),
      track: false,
      protectAhead: false,
    };
    const first = Math.floor(offset / pageBytes);
    const pages = Math.ceil((offset + length) / pageBytes) - first;
    const part = { offset: offset % pageBytes, length };
    await this.waitUntilDrained({ signal });
    if (mode === 'lazy' || (mode === 'auto' && (fillBytes ?? replay) !== undefined)) {
      // A thread that touches a damaged page cannot be stopped, as a guest can.
      await cancellable(signal, (cancellation) =>
        native().checkImage(this.handle, first, pages, cancellation),
      );
      return new MemoryView(native().mapLazily(this.handle, first, pages, fill), part);
    }
    await using copy = this.#flatCopy(first, pages);
    return new MemoryView(native().mapFile(await abortable(copy.value, signal), first, pages), part, copy);
  }

  /** Listens on a new Unix socket: the `backend_path` for any number of Uffd loads. */
  async serve(socketPath: string, options: ServeOptions = {}): Promise<MemoryServer> {
    const trail = (): Handle<'trail'> => this.#trailFor(options.sharing ? 'shared' : 'private');
    const image = { handle: this.handle, drained: this.drained, trail };
    return ImageServer.start(image, MemoryImage.adopt, socketPath, options);
  }

  /** Releases this handle. Servers, guests and views of the image go on. */
  async close(): Promise<void> {
    await Promise.all([this.#reference.close(), this.#latestCopy?.close()]);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** Waits for the drain, and for all that is still in the bucket. */
  async #fetch(options: WaitOptions): Promise<void> {
    const layers = await this.layers(options);
    try {
      await Promise.all(layers.map((layer) => layer.fetch(options.signal)));
    } finally {
      await native().release(...layers.map(({ handle }) => handle));
    }
  }

  #trailFor(guests: keyof Shared['trails']): Handle<'trail'> {
    const { trails } = this.#reference.value;
    trails[guests] ??= native().newTrail();
    return trails[guests];
  }

  /** The latest copy outlives its views, so that mapping one range again and again copies it once. */
  #flatCopy(first: number, pages: number): FlatCopy {
    const copy = this.#reference.value.flatCopies.get(first, pages);
    void this.#latestCopy?.close();
    this.#latestCopy = copy.clone();
    return copy;
  }

  #checkRange(offset: number, length: number, minLength: number): void {
    checkInteger('offset', offset, 0, this.size - minLength);
    checkInteger('length', length, minLength, Math.min(this.size - offset, constants.MAX_LENGTH - pageBytes));
  }

  #checkPeer(name: string, image: MemoryImage): void {
    if (!(image instanceof MemoryImage)) throw wrongType(name, 'a MemoryImage', image);
    if (image.size !== this.size) throw outOfRange(`The size of ${name}`, `${this.size}`, image.size);
  }
}

function share(handle: Handle<'image'>): Reference<Shared> {
  const shared = { handle, drain: new Drain(handle), flatCopies: new FlatCopies(handle), trails: {} };
  return Reference.to<Shared>('image', shared, () => native().release(handle));
}
