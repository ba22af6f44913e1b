// Two big-endian 32-bit lengths, a JSON header and a body of bytes.

export interface Frame {
  header: Buffer;
  body: Buffer;
}

export interface FrameLimits {
  maxHeaderBytes: number;
  maxBodyBytes: number;
  /** Makes the error for a frame that is beyond them. */
  refuse(problem: string): Error;
}

const prefixBytes = 8;

export const noBytes: Buffer = Buffer.alloc(0);

export function encodeFrame(fields: object, body: Uint8Array = noBytes): Buffer {
  const header = JSON.stringify(fields);
  const headerBytes = Buffer.byteLength(header);
  const frame = Buffer.allocUnsafe(prefixBytes + headerBytes + body.length);
  frame.writeUInt32BE(headerBytes, 0);
  frame.writeUInt32BE(body.length, 4);
  frame.write(header, prefixBytes);
  frame.set(body, prefixBytes + headerBytes);
  return frame;
}

/** Cuts a byte stream into frames. It never holds more than one. */
export class FrameReader {
  readonly #limits: FrameLimits;
  readonly #prefix = Buffer.alloc(prefixBytes);
  #target: Buffer = this.#prefix;
  #filled = 0;

  constructor(limits: FrameLimits) {
    this.#limits = limits;
  }

  *push(chunk: Buffer): Generator<Frame> {
    const { maxHeaderBytes, maxBodyBytes, refuse } = this.#limits;
    for (let taken = 0; taken < chunk.length; ) {
      const count = chunk.copy(this.#target, this.#filled, taken);
      taken += count;
      this.#filled += count;
      if (this.#filled < this.#target.length) return;
      this.#filled = 0;

      const headerBytes = this.#prefix.readUInt32BE(0);
      if (this.#target === this.#prefix) {
        const bodyBytes = this.#prefix.readUInt32BE(4);
        if (headerBytes === 0 || headerBytes > maxHeaderBytes || bodyBytes > maxBodyBytes) {
          throw refuse(`a frame claims a header of ${headerBytes} bytes and a body of ${bodyBytes}`);
        }
        // Not from the shared pool, since callers are handed views of it.
        this.#target = Buffer.alloc(headerBytes + bodyBytes);
      } else {
        const frame = this.#target;
        this.#target = this.#prefix;
        yield { header: frame.subarray(0, headerBytes), body: frame.subarray(headerBytes) };
      }
    }
  }
}
