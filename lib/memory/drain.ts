import { hasCode } from '../base/errors.js';
import { native } from '../base/native.js';
import type { Handle } from '../base/native-types.js';
import { abortable, optional } from '../base/waiting.js';

/** The copying of one image into its layer. Holding this does not keep the image, or its drain, alive. */
export class Drain {
  /** Resolves when the image is in files, or nobody needs it any more. */
  readonly ended: Promise<void>;
  readonly #handle: Handle<'drain'>;
  readonly #writtenBytes: Promise<number>;

  constructor(image: Handle<'image'>) {
    this.#handle = native().drainOf(image);
    this.#writtenBytes = native().imageSettled(image);
    this.ended = optional(
      this.#writtenBytes.then(
        () => undefined,
        (error) => (hasCode(error, 'CLOSED') ? undefined : Promise.reject(error)),
      ),
    );
  }

  /** Lets it go before drains that nobody waits for. Gives the bytes that it wrote. */
  async hurry(signal?: AbortSignal): Promise<number> {
    const haste = native().hurryDrain(this.#handle);
    try {
      return await abortable(this.#writtenBytes, signal);
    } finally {
      native().drop(haste);
    }
  }
}
