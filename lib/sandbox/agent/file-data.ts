import { Readable } from 'node:stream';
import { finished } from 'node:stream/promises';
import { isAnyArrayBuffer } from 'node:util/types';
import { wrongType } from '../../base/arguments.js';
import { reporting } from '../../base/diagnostics.js';
import { optional } from '../../base/waiting.js';

type Chunk = string | ArrayBufferLike | ArrayBufferView;

/** Text, bytes, a Blob, a web or Node stream, or any other async iterable of text and bytes. */
export type FileData = Chunk | Blob | ReadableStream | AsyncIterable<Chunk>;

function isChunk(data: unknown): data is Chunk {
  return typeof data === 'string' || isAnyArrayBuffer(data) || ArrayBuffer.isView(data);
}

export function checkFileData(name: string, data: FileData): FileData {
  // A stream that fails while it waits its turn throws when it is read, instead of ending the process.
  if (data instanceof Readable) optional(finished(data));
  if (isChunk(data) || data instanceof Blob || Symbol.asyncIterator in Object(data)) return data;
  throw wrongType(name, 'a string, bytes, a Blob or a stream', data);
}

export async function* chunksOf(data: FileData): AsyncGenerator<Uint8Array> {
  const source = isChunk(data) ? [data] : data instanceof Blob ? data.stream() : data;
  for await (const chunk of source as AsyncIterable<unknown>) {
    if (!isChunk(chunk)) throw wrongType('Each chunk of data', 'a string or bytes', chunk);
    if (typeof chunk === 'string') yield Buffer.from(chunk);
    else if (ArrayBuffer.isView(chunk))
      yield new Uint8Array(chunk.buffer, chunk.byteOffset, chunk.byteLength);
    else yield new Uint8Array(chunk);
  }
}

/** Frees what a stream holds when it will not be read to its end. */
export function discard(data: FileData): void {
  if (data instanceof Readable) data.destroy();
  else if (data instanceof ReadableStream && !data.locked)
    data.cancel().catch(reporting('cancelling a stream'));
}
