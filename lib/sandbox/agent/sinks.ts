import { Readable } from 'node:stream';
import { finished } from 'node:stream/promises';
import { type Deferred, deferred, optional } from '../../base/waiting.js';
import type { Sink } from './command-reader.js';
import { noBytes } from './frames.js';

export type Listener<Data> = (data: Data) => unknown;

const isContinuation = (byte: number | undefined): boolean => ((byte ?? 0) & 0xc0) === 0x80;

/** The length of `bytes` without an unfinished UTF-8 character at its end. */
function wholeLength(bytes: Buffer): number {
  let lead = bytes.length - 1;
  while (lead > bytes.length - 3 && isContinuation(bytes[lead])) lead--;
  const leadingOnes = Math.clz32(~((bytes[lead] ?? 0) << 24));
  return leadingOnes <= 4 && leadingOnes > bytes.length - lead ? lead : bytes.length;
}

/** Decodes a stream, keeps its last `maxBytes`, and passes it on in whole characters. */
export class TextSink implements Sink {
  handedOver = 0;
  readonly #maxBytes: number;
  readonly #listener: Listener<string> | undefined;
  readonly #onExcess: (() => void) | undefined;
  /** A split character is not acknowledged, so that a fork's reader gets all of it. */
  #unfinished: Buffer = noBytes;
  #kept: Buffer = noBytes;
  #length = 0;

  constructor(maxBytes: number, listener?: Listener<string>, onExcess?: () => void) {
    this.#maxBytes = maxBytes;
    this.#listener = listener;
    this.#onExcess = onExcess;
  }

  get truncated(): boolean {
    return this.handedOver > this.#maxBytes;
  }

  get text(): string {
    let start = Math.max(this.#length - this.#maxBytes, 0);
    const firstWhole = start + 3;
    while (this.truncated && start < firstWhole && isContinuation(this.#kept[start])) start++;
    return this.#kept.toString('utf8', start, this.#length);
  }

  async write(chunk: Buffer, isLast: boolean): Promise<void> {
    const joined = this.#unfinished.length === 0 ? chunk : Buffer.concat([this.#unfinished, chunk]);
    const bytes = joined.subarray(0, isLast ? joined.length : wholeLength(joined));
    this.#unfinished = joined.subarray(bytes.length);
    if (bytes.length === 0) return;
    this.#keep(bytes);
    this.handedOver += bytes.length;
    if (this.truncated) this.#onExcess?.();
    await this.#listener?.(bytes.toString());
  }

  /** It makes as much room as it keeps, so that each byte is copied only a few times. */
  #keep(bytes: Buffer): void {
    if (this.#length + bytes.length > this.#kept.length) {
      const tail = this.#kept.subarray(Math.max(this.#length - this.#maxBytes, 0), this.#length);
      this.#kept = Buffer.allocUnsafeSlow(2 * tail.length + bytes.length);
      this.#length = tail.copy(this.#kept);
    }
    this.#length += bytes.copy(this.#kept, this.#length);
  }
}

/** Passes bytes on, and keeps none. */
export class ByteSink implements Sink {
  handedOver = 0;
  readonly #listener: Listener<Uint8Array>;

  constructor(listener: Listener<Uint8Array>) {
    this.#listener = listener;
  }

  async write(bytes: Buffer): Promise<void> {
    this.handedOver += bytes.length;
    if (bytes.length > 0) await this.#listener(bytes);
  }
}

/** Feeds a Readable no faster than it is read. Once that is destroyed, the rest is discarded. */
export class StreamSink implements Sink {
  readonly stream: Readable;
  #pushed = 0;
  #wanted: Deferred<void> | undefined;

  constructor() {
    const wake = (): void => this.#wanted?.resolve();
    this.stream = new Readable({ read: wake }).on('close', wake);
    // The same failure rejects the command's wait(), so it need not end the process here.
    optional(finished(this.stream));
  }

  get handedOver(): number {
    // With an encoding, the length counts characters and says nothing of bytes.
    const { destroyed, readableEncoding, readableLength } = this.stream;
    return Math.max(this.#pushed - (destroyed || readableEncoding ? 0 : readableLength), 0);
  }

  async write(bytes: Buffer, isLast: boolean): Promise<void> {
    this.#pushed += bytes.length;
    if (this.stream.destroyed) return;
    this.#wanted = deferred();
    const hasRoom = this.stream.push(bytes);
    if (isLast) this.stream.push(null);
    else if (!hasRoom) await this.#wanted.promise;
  }
}
