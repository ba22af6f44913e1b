import { randomBytes } from 'node:crypto';
import { unlink } from 'node:fs/promises';
import { reporting } from '../../base/diagnostics.js';
import { unless } from '../../base/errors.js';
import { Reference } from '../../base/reference.js';

/** Where the bytes of a file from a bucket are, until something needs them at its path. */
export interface FileSource {
  readonly size: number;
  /** It writes once, however often it is called. */
  write(path: string, signal: AbortSignal | undefined): Promise<void>;
  close(): Promise<void>;
}

interface Content {
  readonly path: string;
  readonly source: FileSource | undefined;
  isWritten: boolean;
}

/** A handle of an immutable file in the store's scratch directory, which is removed with the last. */
export class SharedFile implements AsyncDisposable {
  readonly path: string;
  /** What the store calls these bytes once they are kept. */
  readonly id: string;
  /** What the store has on record for them. */
  readonly checksum: number | undefined;
  readonly #reference: Reference<Content>;

  /** It takes over the source. */
  constructor(
    path: string | Reference<Content>,
    id: string = randomBytes(16).toString('hex'),
    checksum?: number,
    source?: FileSource,
  ) {
    this.#reference =
      typeof path === 'string'
        ? Reference.to<Content>('file', { path, source, isWritten: !source }, remove)
        : path.clone();
    this.path = this.#reference.value.path;
    this.id = id;
    this.checksum = checksum;
  }

  /** Set for as long as nothing is at `path`. */
  get source(): FileSource | undefined {
    const { source, isWritten } = this.#reference.value;
    return isWritten ? undefined : source;
  }

  /** Resolves once the file is at `path`. */
  async fetch(signal: AbortSignal | undefined): Promise<void> {
    const content = this.#reference.value;
    await this.source?.write(this.path, signal);
    content.isWritten = true;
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
async function remove({ path, source }: Content): Promise<void> {
  if (source) await source.close();
  await unlink(path).catch(unless('ENOENT')).catch(reporting('removing a scratch file'));
}
