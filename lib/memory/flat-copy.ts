import { native } from '../base/native.js';
import type { Handle } from '../base/native-types.js';
import { ignore, optional } from '../base/waiting.js';

/** The copies of one image, by range. Held weakly, so that those of views that nobody closes are collected. */
export type FlatCopies = Map<string, WeakRef<FlatCopy>>;

/**
 * A range of an image in an in-memory file. Views map this checked copy and not the layers, so that a
 * truncated layer cannot send SIGBUS to this process.
 */
export class FlatCopy {
  readonly file: Promise<Handle<'file'>>;
  readonly #forget: () => void;
  #users = 0;

  private constructor(file: Promise<Handle<'file'>>, forget: () => void) {
    this.file = optional(file);
    this.#forget = forget;
    file.catch(forget);
  }

  /** Finds or starts the copy. The caller must `retain` it. */
  static of(copies: FlatCopies, image: Handle<'image'>, firstPage: number, pages: number): FlatCopy {
    const key = `${firstPage}+${pages}`;
    const known = copies.get(key)?.deref();
    if (known) return known;
    const copy: FlatCopy = new FlatCopy(native().flatCopy(image, firstPage, pages), () => {
      if (copies.get(key)?.deref() === copy) copies.delete(key);
    });
    copies.set(key, new WeakRef(copy));
    return copy;
  }

  /** Keeps the copy until the result is called, which may be done more than once. */
  retain(): () => Promise<void> {
    this.#users++;
    let released: Promise<void> | undefined;
    return () => {
      released ??= this.#release();
      return released;
    };
  }

  async #release(): Promise<void> {
    if (--this.#users > 0) return;
    this.#forget();
    await this.file.then((file) => native().release(file), ignore);
  }
}
