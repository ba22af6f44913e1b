/** Bytes that are not what their format demands. Whoever knows their name makes the message. */
export class FormatError extends Error {}

/** Reads a stream by counts of bytes. */
export class ByteReader {
  readonly #chunks: AsyncIterator<Buffer>;
  #rest: Buffer = Buffer.alloc(0);
  #position = 0;

  constructor(chunks: AsyncIterable<Buffer>) {
    this.#chunks = chunks[Symbol.asyncIterator]();
  }

  get position(): number {
    return this.#position;
  }

  /** Gives fewer bytes only at the end. */
  async readUpTo(count: number): Promise<Buffer> {
    const parts: Buffer[] = [];
    for (const end = this.#position + count; this.#position < end; ) {
      const part = await this.#next(end - this.#position);
      if (!part) break;
      parts.push(part);
    }
    return parts.length === 1 ? (parts[0] as Buffer) : Buffer.concat(parts);
  }

  async read(count: number): Promise<Buffer> {
    const bytes = await this.readUpTo(count);
    if (bytes.length < count) throw new FormatError('It is cut short');
    return bytes;
  }

  async *stream(count: number): AsyncGenerator<Buffer, void> {
    for (const end = this.#position + count; this.#position < end; ) {
      const part = await this.#next(end - this.#position);
      if (!part) throw new FormatError('It is cut short');
      yield part;
    }
  }

  async skip(count: number): Promise<void> {
    for await (const _ of this.stream(count));
  }

  async #next(most: number): Promise<Buffer | undefined> {
    if (this.#rest.length === 0) {
      const { done, value } = await this.#chunks.next();
      if (done) return undefined;
      this.#rest = value;
    }
    const part = this.#rest.subarray(0, most);
    this.#rest = this.#rest.subarray(part.length);
    this.#position += part.length;
    return part;
  }
}
