// A gzip tar as a sequence of small files, of which the last is a digest of all the others.
import { createHash, type Hash } from 'node:crypto';
import { Readable, type Writable } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import { ReadableStream } from 'node:stream/web';
import { createGunzip, createGzip } from 'node:zlib';
import { extract, pack } from 'tar-stream';
import { ignore, throwIfAborted } from '../../base/waiting.js';
import { privateFile } from '../file-system.js';
import { quoted } from '../values.js';
import { digestEntry, invalidArchive } from './manifest.js';

export interface Entry {
  name: string;
  bytes: Buffer;
}

/** Says how large the entry of this name may be, or throws if there may be none at this point. */
export type SizeLimit = (name: string) => number;

/** Guest memory is large, and higher levels take three times as long to save a tenth. */
const gzipLevel = 1;
const notGzip = 'it is not compressed with gzip (if a download unpacked it to a tar, gzip that again)';
const chunkBytes = 256 * 1024;
const digestBytes = 65;
/** For tar's own headers and padding, and for what is buffered ahead of the reader. */
const slackPerEntry = 4096;
const slackBytes = 16 * 2 ** 20;

function addToDigest(digest: Hash, { name, bytes }: Entry): void {
  digest.update(`${name}\0${bytes.length}\0`).update(bytes);
}

/** Ends the destination on success, and destroys it on failure. */
export async function writeEntries(
  entries: AsyncIterable<Entry>,
  destination: Writable,
  signal: AbortSignal,
): Promise<void> {
  const tar = pack();
  const add = ({ name, bytes }: Entry): Promise<void> =>
    new Promise((resolve, reject) => {
      const sink = tar.entry({ name, mode: privateFile }, bytes, (error) =>
        error ? reject(error) : resolve(),
      );
      sink.on('error', ignore);
    });
  const fill = async (): Promise<void> => {
    const digest = createHash('sha256');
    for await (const entry of entries) {
      addToDigest(digest, entry);
      await add(entry);
    }
    await add({ name: digestEntry, bytes: Buffer.from(`${digest.digest('hex')}\n`) });
    tar.finalize();
  };
  tar.on('error', ignore);
  const filling = fill().catch((error: Error) => tar.destroy(error));
  try {
    const plain = Readable.from(tar, { objectMode: false });
    await pipeline(plain, createGzip({ level: gzipLevel, chunkSize: chunkBytes }), destination, { signal });
  } finally {
    tar.destroy();
    await filling;
  }
}

/** Nothing that `accept` was given can be trusted to be complete until this resolves. */
export async function readEntries(
  source: AsyncIterable<Uint8Array>,
  limitOf: SizeLimit,
  accept: (entry: Entry) => Promise<void>,
  signal: AbortSignal,
): Promise<void> {
  const tar = extract();
  // Without a bound on what lies between entries, endless padding would keep an import busy for ever.
  let allowance = slackBytes;
  async function* bound(chunks: AsyncIterable<Buffer>): AsyncGenerator<Buffer> {
    for await (const chunk of chunks) {
      allowance -= chunk.length;
      if (allowance < 0) throw invalidArchive('it holds far more than its entries');
      yield chunk;
    }
  }
  // Only what the source itself reports is a failure to read. The rest is a fault of the archive.
  let sourceError: unknown;
  const input = toReadable(source).on('error', (error) => {
    if (!gunzip.destroyed) sourceError = error;
  });
  const gunzip = createGunzip({ chunkSize: chunkBytes });
  const entries = tar[Symbol.asyncIterator]();
  const feeding = pipeline(input, gunzip, bound, tar as unknown as Writable, { signal });
  feeding.catch((error: Error) => tar.destroy(error));
  const parsing = <Value>(work: Promise<Value>): Promise<Value> =>
    work.catch((error: NodeJS.ErrnoException) => {
      throwIfAborted(signal);
      const fault = error.message === 'incorrect header check' ? notGzip : error.message;
      throw sourceError ?? (error.name === 'VmforkError' ? error : invalidArchive(fault, error));
    });

  try {
    const digest = createHash('sha256');
    let isComplete = false;
    for (let next = await parsing(entries.next()); !next.done; next = await parsing(entries.next())) {
      const { name, type, size = 0 } = next.value.header;
      const shown = quoted(name.slice(0, 200));
      if (isComplete) throw invalidArchive(`${shown} comes after its end`);
      if (type !== 'file') throw invalidArchive(`${shown} is not a plain file`);
      const limit = name === digestEntry ? digestBytes : limitOf(name);
      if (!(size <= limit)) throw invalidArchive(`${shown} claims ${size} bytes, but may have ${limit}`);
      allowance += size + slackPerEntry;
      const entry = { name, bytes: await parsing(collect(next.value as AsyncIterable<Uint8Array>, size)) };
      if (name !== digestEntry) {
        addToDigest(digest, entry);
        await accept(entry);
      } else if (entry.bytes.toString() === `${digest.digest('hex')}\n`) isComplete = true;
      else throw invalidArchive('its content does not match its checksum');
    }
    await parsing(feeding);
    if (!isComplete) throw invalidArchive('it ends early');
  } finally {
    tar.destroy();
    input.destroy();
  }
}

/** Destroying a wrapper of a stream's iterator would not reach a stream that has stalled. */
function toReadable(source: AsyncIterable<Uint8Array>): Readable {
  if (source instanceof Readable) return source;
  return source instanceof ReadableStream
    ? Readable.fromWeb(source)
    : Readable.from(source, { objectMode: false });
}

async function collect(chunks: AsyncIterable<Uint8Array>, size: number): Promise<Buffer> {
  const parts: Uint8Array[] = [];
  for await (const chunk of chunks) parts.push(chunk);
  const bytes = Buffer.concat(parts);
  if (bytes.length !== size) throw invalidArchive('it ends early');
  return bytes;
}
