import { createReadStream } from 'node:fs';
import { Readable } from 'node:stream';
import { ReadableStream } from 'node:stream/web';

/** The bytes of an archive. */
export class ArchiveSource implements Disposable {
  readonly stream: Readable;
  /** What the stream itself has reported. Any other failure is a fault of the archive. */
  error: unknown;

  constructor(archive: string | AsyncIterable<Uint8Array>) {
    this.stream = toReadable(archive).on('error', (error) => {
      this.error ??= error;
    });
    this.error = this.stream.errored ?? undefined;
  }

  [Symbol.dispose](): void {
    this.stream.destroy();
  }
}

/** Destroying a wrapper of a stream's iterator would not reach a stream that has stalled. */
function toReadable(archive: string | AsyncIterable<Uint8Array>): Readable {
  if (typeof archive === 'string') return createReadStream(archive, { highWaterMark: 2 ** 20 });
  if (archive instanceof Readable) return archive;
  return archive instanceof ReadableStream
    ? Readable.fromWeb(archive)
    : Readable.from(archive, { objectMode: false });
}
