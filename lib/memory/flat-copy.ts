import { native } from '../base/native.js';
import type { Handle } from '../base/native-types.js';
import { Reference } from '../base/reference.js';
import { ended } from '../base/waiting.js';

/**
 * A range of an image in an in-memory file. Views map this checked copy and not the layers, so that a
 * truncated layer cannot send SIGBUS to this process.
 */
export type FlatCopy = Reference<Promise<Handle<'file'>>>;

/** The copies of one image, by range. */
export class FlatCopies {
  readonly #image: Handle<'image'>;
  /** Held weakly, so that the copies of views that nobody closes are collected. */
  readonly #byRange = new Map<string, WeakRef<FlatCopy>>();

  constructor(image: Handle<'image'>) {
    this.#image = image;
  }

  /** Finds or starts the copy. */
  get(firstPage: number, pages: number): FlatCopy {
    const key = `${firstPage}+${pages}`;
    const known = this.#byRange.get(key)?.deref()?.tryClone();
    if (known) return known;
    const file = native().flatCopy(this.#image, firstPage, pages);
    const forget = (): unknown => this.#byRange.get(key)?.deref() === copy && this.#byRange.delete(key);
    // Every clone can reach this first handle through the closure, which keeps it from being collected.
    const copy: FlatCopy = Reference.to('copy', file, () => {
      forget();
      return ended(file.then((handle) => native().release(handle)));
    });
    file.catch(forget);
    this.#byRange.set(key, new WeakRef(copy));
    return copy;
  }
}
