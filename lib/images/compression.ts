import { createReadStream } from 'node:fs';
import { open, stat } from 'node:fs/promises';
import { Readable } from 'node:stream';
import { setImmediate } from 'node:timers/promises';
import { hasCode, VmforkError } from '../base/errors.js';
import { streamTool, type Tool } from '../base/run-tool.js';
import type { Content } from './tree.js';

export interface Compression extends Tool {
  magic: Buffer;
}

export const compressions: readonly Compression[] = [
  { program: 'gzip', debianPackage: 'gzip', magic: Buffer.from('1f8b08', 'hex') },
  { program: 'xz', debianPackage: 'xz-utils', magic: Buffer.from('fd377a585a00', 'hex') },
  { program: 'zstd', debianPackage: 'zstd', magic: Buffer.from('28b52ffd', 'hex') },
  // Parallel zstd starts with a frame that decoders skip.
  { program: 'zstd', debianPackage: 'zstd', magic: Buffer.from('502a4d18', 'hex') },
  { program: 'bzip2', debianPackage: 'bzip2', magic: Buffer.from('BZh') },
  { program: 'lz4', debianPackage: 'lz4', magic: Buffer.from('04224d18', 'hex') },
  // The kernel uses lz4's legacy format.
  { program: 'lz4', debianPackage: 'lz4', magic: Buffer.from('02214c18', 'hex') },
];

const tarMagic = { offset: 257, end: 262, text: 'ustar' };

export function compressionOf(head: Buffer): Compression | undefined {
  // A plain tar starts with a file's name, which may look like anything.
  if (head.toString('latin1', tarMagic.offset, tarMagic.end) === tarMagic.text) return undefined;
  return compressions.find(({ magic }) => head.subarray(0, magic.length).equals(magic));
}

export async function readHead(path: string | Buffer, length: number, position = 0): Promise<Buffer> {
  const file = await open(path);
  try {
    const { buffer, bytesRead } = await file.read(Buffer.alloc(length), 0, length, position);
    return buffer.subarray(0, bytesRead);
  } finally {
    await file.close();
  }
}

export interface Input extends Content {
  /** What to call it in errors. */
  label: string;
}

export async function wholeFile(source: string | Buffer): Promise<Content> {
  return { source, offset: 0, size: (await stat(source)).size };
}

export function readStart({ source, offset, size }: Content, length: number): Promise<Buffer> {
  return readHead(source, Math.min(length, size), offset);
}

export function streamOf({ source, offset, size }: Content): Readable {
  if (size === 0) return Readable.from([]);
  return createReadStream(source, { highWaterMark: 2 ** 20, start: offset, end: offset + size - 1 });
}

export async function findCompression(content: Content): Promise<Compression | undefined> {
  return compressionOf(await readStart(content, tarMagic.end));
}

/** Hands `read` the plain bytes of a file, whether it is compressed or not. */
export async function readDecompressed<Result>(
  file: Input,
  signal: AbortSignal | undefined,
  read: (plain: Readable) => Promise<Result>,
): Promise<Result> {
  const compression = await findCompression(file);
  const input = streamOf(file);
  try {
    return await (compression ? streamTool(compression, ['-dc'], { input, signal }, read) : read(input));
  } catch (error) {
    if (!hasCode(error, 'TOOL_FAILED')) throw error;
    const message = `${file.label} is damaged or cut short (${(error as Error).message}). Get a new copy of it.`;
    throw new VmforkError('INVALID_FILE', message, { cause: error });
  } finally {
    input.destroy();
  }
}

const maxWholeFileBytes = 2 ** 30;

/** For kernels and their modules, which fit in memory. */
export function readWhole(input: Input, signal: AbortSignal | undefined): Promise<Buffer> {
  return readDecompressed(input, signal, async (plain) => {
    const chunks: Buffer[] = [];
    let size = 0;
    for await (const chunk of plain as AsyncIterable<Buffer>) {
      size += chunk.length;
      if (size > maxWholeFileBytes) {
        throw new VmforkError('INVALID_FILE', `${input.label} is larger than 1 GiB. Use a stripped build.`);
      }
      chunks.push(chunk);
    }
    return joinGently(chunks, size);
  });
}

/** Buffer.concat would hold the event loop for as long as it takes to fault in a whole kernel. */
async function joinGently(chunks: readonly Buffer[], size: number): Promise<Buffer> {
  const whole = Buffer.allocUnsafe(size);
  let offset = 0;
  for (const chunk of chunks) {
    offset += chunk.copy(whole, offset);
    await setImmediate();
  }
  return whole;
}
