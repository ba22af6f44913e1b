import { randomBytes } from 'node:crypto';
import { unlink } from 'node:fs/promises';
import { reporting } from '../../base/diagnostics.js';
import { unless } from '../../base/errors.js';
import { Reference } from '../../base/reference.js';

/** A handle of an immutable file in the store's scratch directory, which is removed with the last. */
export class SharedFile implements AsyncDisposable {
  readonly path: string;
  /** What the store calls these bytes once they are kept. */
  readonly id: string;
  /** What the store has on record for them. */
  readonly checksum: number | undefined;
  readonly #reference: Reference<string>;

  constructor(
    source: string | Reference<string>,
    id: string = randomBytes(16).toString('hex'),
    checksum?: number,
  ) {
    this.#reference = typeof source === 'string' ? Reference.to('file', source, remove) : source.clone();
    this.path = this.#reference.value;
    this.id = id;
    this.checksum = checksum;
  }

  clone(): SharedFile {
    return new SharedFile(this.#reference, this.id, this.checksum);
  }

  close(): Promise<void> {
    return this.#reference.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}

/** Whatever stays goes with the scratch directory. */
function remove(path: string): Promise<void> {
  return unlink(path).catch(unless('ENOENT')).catch(reporting('removing a scratch file'));
}
