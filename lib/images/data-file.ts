import { createHash, type Hash } from 'node:crypto';
import { type FileHandle, open } from 'node:fs/promises';
import { VmforkError } from '../base/errors.js';
import { throwIfAborted } from '../base/waiting.js';
import type { Content } from './tree.js';

export type Chunks = AsyncIterable<Buffer> | Iterable<Buffer>;

/** DAX needs blocks of the page's size. */
export const blockBytes = 4096;
const bufferBytes = 2 ** 20;
/** The least that is worth a hole. */
const zeros = Buffer.alloc(64 * 1024);

/** A new file that is written front to back. Each part starts at a block, and runs of zeros become holes. */
export class DataFile implements AsyncDisposable {
  readonly path: string;
  /** Takes in each run of bytes that is written, with its place. */
  readonly hash: Hash = createHash('sha256');
  readonly #file: FileHandle;
  readonly #signal: AbortSignal | undefined;
  readonly #buffer = Buffer.alloc(bufferBytes);
  #buffered = 0;
  #written: number;
  /** Most files in a row come from one source. */
  #source: { path: Content['source']; file: FileHandle } | undefined;

  private constructor(path: string, file: FileHandle, start: number, signal: AbortSignal | undefined) {
    this.path = path;
    this.#file = file;
    this.#written = start;
    this.#signal = signal;
  }

  /** The bytes before `start` are left for `finish`. */
  static async create(path: string, start: number, signal: AbortSignal | undefined): Promise<DataFile> {
    return new DataFile(path, await open(path, 'wx'), start, signal);
  }

  /** Where the next part starts. */
  get end(): number {
    return this.#written + this.#buffered;
  }

  async append(chunks: Chunks): Promise<Content> {
    const offset = this.end;
    for await (const chunk of chunks) {
      for (let done = 0; done < chunk.length; ) {
        const count = chunk.copy(this.#buffer, this.#buffered, done);
        done += count;
        await this.#advance(count);
      }
    }
    return this.#endPart(offset);
  }

  async copy({ source, offset: from, size }: Content): Promise<Content> {
    const offset = this.end;
    for (let done = 0; done < size; ) {
      const file = await this.#open(source);
      const length = Math.min(size - done, bufferBytes - this.#buffered);
      const { bytesRead } = await file.read(this.#buffer, this.#buffered, length, from + done);
      if (bytesRead === 0) {
        const message = `${source} shrank while it was being read. Build again once nothing writes to it.`;
        throw new VmforkError('INVALID_FILE', message, { path: source.toString() });
      }
      done += bytesRead;
      await this.#advance(bytesRead);
    }
    return this.#endPart(offset);
  }

  async flush(): Promise<void> {
    throwIfAborted(this.#signal);
    const bytes = this.#buffer.subarray(0, this.#buffered);
    let start = 0;
    for (let at = 0; at < bytes.length; at += zeros.length) {
      if (!zeros.equals(bytes.subarray(at, at + zeros.length))) continue;
      await this.#write(bytes.subarray(start, at), this.#written + start);
      start = at + zeros.length;
    }
    await this.#write(bytes.subarray(start), this.#written + start);
    this.#written += bytes.length;
    this.#buffered = 0;
  }

  /** Sets the file's first bytes and its length. Nothing can be read back before this. */
  async finish(head: Buffer = Buffer.alloc(0), length: number = this.end): Promise<void> {
    await this.flush();
    await this.#write(head, 0);
    await this.#file.truncate(length);
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await Promise.all([this.#file.close(), this.#source?.file.close()]);
  }

  async #advance(count: number): Promise<void> {
    this.#buffered += count;
    if (this.#buffered === bufferBytes) await this.flush();
  }

  async #endPart(offset: number): Promise<Content> {
    const size = this.end - offset;
    const padding = -this.#buffered & (blockBytes - 1);
    this.#buffer.fill(0, this.#buffered, this.#buffered + padding);
    await this.#advance(padding);
    return { source: this.path, offset, size };
  }

  async #write(bytes: Buffer, position: number): Promise<void> {
    if (bytes.length > 0) this.hash.update(`${position}+${bytes.length}:`).update(bytes);
    for (let done = 0; done < bytes.length; ) {
      done += (await this.#file.write(bytes, done, bytes.length - done, position + done)).bytesWritten;
    }
  }

  async #open(path: Content['source']): Promise<FileHandle> {
    if (this.#source?.path === path) return this.#source.file;
    await this.#source?.file.close();
    this.#source = { path, file: await open(path) };
    return this.#source.file;
  }
}
