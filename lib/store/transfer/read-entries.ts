// A tar, plain or compressed, as a sequence of small files.
import { Readable, type Writable } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import { createGunzip } from 'node:zlib';
import { extract } from 'tar-stream';
import { hasCode, VmforkError } from '../../base/errors.js';
import { streamTool } from '../../base/run-tool.js';
import { abortable, optional, throwIfAborted } from '../../base/waiting.js';
import { compressionOf } from '../../images/compression.js';
import { quoted } from '../values.js';
import { type Entry, invalidArchive } from './archive-manifest.js';
import type { ArchiveSource } from './archive-source.js';

export interface EntrySink {
  /** Says how large the file of this name may be, or throws if there may be none. */
  limitOf(name: string): number;
  accept(entry: Entry): Promise<void>;
}

const chunkBytes = 256 * 1024;
const tarBlockBytes = 512;
/** For tar's own headers and padding, for entries that are skipped, and for what is buffered ahead of the reader. */
const slackPerEntry = 8192;
const slackBytes = 16 * 2 ** 20;
const maxNameLength = 4096;
/** What macOS adds to a folder that it shows or packs. */
const clutter = /(^|\/)(\.DS_Store|\._[^/]*)$/;

/** Nothing that the sink was given can be trusted to be complete until this resolves. */
export async function readEntries(
  source: ArchiveSource,
  sink: EntrySink,
  signal: AbortSignal,
): Promise<void> {
  try {
    const { head, input } = await abortable(peek(source.stream), signal);
    if (head.subarray(0, 4).equals(Buffer.from('PK\x03\x04')))
      throw invalidArchive('it is a zip file, not a tar');
    const compression = compressionOf(head);
    const read = (plain: Readable): Promise<void> => readTar(plain, sink, signal);
    if (!compression) await read(input);
    else if (compression.program !== 'gzip') await streamTool(compression, ['-dc'], { input, signal }, read);
    else {
      const gunzip = createGunzip({ chunkSize: chunkBytes });
      // The reader hears of every failure through gunzip.
      optional(pipeline(input, gunzip));
      await read(gunzip);
    }
  } catch (error) {
    throwIfAborted(signal);
    throw (
      source.error ??
      (hasCode(error, 'TOOL_FAILED') ? invalidArchive((error as Error).message, error) : error)
    );
  }
}

/** Gives the first bytes, and a stream that still has them. A failure of its reader never reaches `source`. */
async function peek(source: Readable): Promise<{ head: Buffer; input: Readable }> {
  const chunks: AsyncIterator<Uint8Array> = source[Symbol.asyncIterator]();
  let head = Buffer.alloc(0);
  while (head.length < tarBlockBytes) {
    const next = await chunks.next();
    if (next.done) break;
    head = Buffer.concat([head, next.value]);
  }
  async function* all(): AsyncGenerator<Uint8Array> {
    yield head;
    for (let next = await chunks.next(); !next.done; next = await chunks.next()) yield next.value;
  }
  return { head, input: Readable.from(all(), { objectMode: false }) };
}

async function readTar(plain: Readable, sink: EntrySink, signal: AbortSignal): Promise<void> {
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
  const entries = tar[Symbol.asyncIterator]();
  const feeding = pipeline(plain, bound, tar as unknown as Writable, { signal });
  feeding.catch((error: Error) => tar.destroy(error));
  const parsing = <Value>(work: Promise<Value>): Promise<Value> =>
    work.catch((error: Error) => {
      throw error instanceof VmforkError ? error : invalidArchive(error.message, error);
    });

  try {
    for (let next = await parsing(entries.next()); !next.done; next = await parsing(entries.next())) {
      const { name, type, size = 0 } = next.value.header;
      const shown = quoted(name.slice(0, 200));
      if (type === 'directory' || clutter.test(name)) {
        next.value.resume();
        continue;
      }
      if (type !== 'file' || name.length > maxNameLength)
        throw invalidArchive(`${shown} is not a plain file`);
      const limit = sink.limitOf(name);
      if (!(size <= limit)) throw invalidArchive(`${shown} claims ${size} bytes, but may have ${limit}`);
      allowance += size + slackPerEntry;
      await sink.accept({
        name,
        bytes: await parsing(collect(next.value as AsyncIterable<Uint8Array>, size)),
      });
    }
    await parsing(feeding);
  } finally {
    tar.destroy();
  }
}

async function collect(chunks: AsyncIterable<Uint8Array>, size: number): Promise<Buffer> {
  const parts: Uint8Array[] = [];
  for await (const chunk of chunks) parts.push(chunk);
  const bytes = Buffer.concat(parts);
  if (bytes.length !== size) throw invalidArchive('it ends early');
  return bytes;
}
