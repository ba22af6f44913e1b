import { unlink } from 'node:fs/promises';
import { closedError } from '../base/errors.js';
import { ignore } from '../base/waiting.js';

/** An immutable file in the store's scratch directory, which goes with its last reference. */
export class SharedFile {
  readonly path: string;
  /** @internal Its id among the store's disks, once it has been kept or loaded. */
  diskId: string | undefined;
  #references = 1;

  constructor(path: string) {
    this.path = path;
  }

  retain(): SharedFile {
    if (this.#references === 0) throw closedError('file');
    this.#references++;
    return this;
  }

  async release(): Promise<void> {
    if (this.#references === 0 || --this.#references > 0) return;
    // Whatever stays goes with the scratch directory.
    await unlink(this.path).catch(ignore);
  }
}
