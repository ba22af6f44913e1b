import { checkBoolean, checkOptions } from '../base/arguments.js';
import { native } from '../base/native.js';
import type { Handle, NativeLayer } from '../base/native-types.js';
import { abortable, throwIfAborted, type WaitOptions } from '../base/waiting.js';
import { type ByteRange, checkPath, toRanges } from './options.js';

/** One immutable file of an image. The handle keeps it open. */
export class MemoryLayer implements AsyncDisposable {
  /** 32 hex digits that stay with the file. Empty for a file of Firecracker's. */
  readonly id: string;
  readonly fileBytes: number;
  /** The pages in the file. */
  readonly storedBytes: number;
  /** The pages of the image that this layer decides, zeros included. */
  readonly visibleBytes: number;
  /** @internal Those of them that are stored, which a merge would copy. */
  readonly neededBytes: number;
  /** @internal */
  readonly slots: number;
  /** @internal */
  readonly handle: Handle<'layer'>;

  /** @internal */
  constructor(layer: NativeLayer) {
    this.id = layer.id;
    this.fileBytes = layer.fileBytes;
    this.storedBytes = layer.storedBytes;
    this.visibleBytes = layer.visibleBytes;
    this.neededBytes = layer.neededBytes;
    this.slots = layer.slots;
    this.handle = layer.handle;
  }

  /** @internal Makes a layer of the bucket whole. */
  fetch(signal: AbortSignal | undefined): Promise<void> {
    return abortable(native().fetchSlots(this.handle, 0, this.slots), signal);
  }

  /**
   * Gives the file a new name: by a hard link, or else by a copy. `durable` syncs it, but not its directory.
   * The signal counts only at the start, so that no file appears after a rejection.
   */
  async saveAs(path: string, options: { durable?: boolean } & WaitOptions = {}): Promise<void> {
    const { durable = false, signal } = checkOptions('options', options, ['durable', 'signal']);
    throwIfAborted(signal);
    await native().saveLayer(this.handle, checkPath('path', path), checkBoolean('durable', durable));
  }

  /** Reads the whole layer, and gives the ranges of the image whose pages are missing or fail their checksum. */
  async findDamage(options: WaitOptions = {}): Promise<ByteRange[]> {
    const { signal } = checkOptions('options', options, ['signal']);
    throwIfAborted(signal);
    return toRanges(await abortable(native().findDamage(this.handle), signal));
  }

  close(): Promise<void> {
    return native().release(this.handle);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}
