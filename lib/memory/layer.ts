import { checkBoolean, checkOptions } from '../arguments.js';
import { native } from '../native.js';
import type { Handle, NativeLayer } from '../native-types.js';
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
  /** @internal */
  readonly handle: Handle<'layer'>;

  /** @internal */
  constructor(layer: NativeLayer) {
    this.id = layer.id;
    this.fileBytes = layer.fileBytes;
    this.storedBytes = layer.storedBytes;
    this.visibleBytes = layer.visibleBytes;
    this.handle = layer.handle;
  }

  /** Gives the file a new name: by a hard link, or else by a copy. `durable` syncs it, but not its directory. */
  async saveAs(path: string, options: { durable?: boolean } = {}): Promise<void> {
    const { durable = false } = checkOptions('options', options, ['durable']);
    await native().saveLayer(this.handle, checkPath('path', path), checkBoolean('durable', durable));
  }

  /** Reads the whole layer, and gives the ranges of the image whose pages are missing or fail their checksum. */
  async findDamage(): Promise<ByteRange[]> {
    return toRanges(await native().findDamage(this.handle));
  }

  close(): Promise<void> {
    return native().release(this.handle);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}
