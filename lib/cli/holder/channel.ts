import type { Socket } from 'node:net';
import { ignore } from '../../base/waiting.js';
import type { Failure } from '../failures.js';

export type StreamName = 'stdout' | 'stderr';

/**
 * A connection carries one call. The holder greets, the command calls, and the holder ends with a result or a
 * failure. Input is sent only when asked for, so that a `cancel` never waits behind it.
 */
export type Message =
  | { type: 'hello'; version: string; pid: number }
  | { type: 'call'; name: string; args: unknown }
  | { type: 'more' | 'input' | 'input-end' | 'cancel' | StreamName }
  | { type: 'resize'; cols: number; rows: number }
  | { type: 'result'; value: unknown }
  | { type: 'failure'; failure: Failure };

const prefixBytes = 8;
const noBytes = new Uint8Array();

/** Messages between a command and the holder: two lengths, a JSON header, and a body of bytes. */
export class Channel {
  readonly #socket: Socket;
  readonly #frames: AsyncGenerator<[Message, Buffer], undefined>;

  constructor(socket: Socket) {
    this.#socket = socket.on('error', ignore);
    this.#frames = readFrames(socket);
  }

  get unsentBytes(): number {
    return this.#socket.writableLength;
  }

  /** Resolves when the system has taken it, or the other end has gone. */
  send(message: Message, body: Uint8Array = noBytes): Promise<void> {
    const header = Buffer.from(JSON.stringify(message));
    const prefix = Buffer.alloc(prefixBytes);
    prefix.writeUInt32BE(header.length, 0);
    prefix.writeUInt32BE(body.length, 4);
    return new Promise((resolve) =>
      this.#socket.write(Buffer.concat([prefix, header, body]), () => resolve()),
    );
  }

  /** Gives nothing once the other end has gone, or has sent something that is no message. */
  async receive(): Promise<[Message, Buffer] | undefined> {
    return (await this.#frames.next().catch(ignore))?.value;
  }

  close(): void {
    this.#socket.destroy();
  }
}

async function* readFrames(socket: Socket): AsyncGenerator<[Message, Buffer], undefined> {
  let pending: Buffer = Buffer.alloc(0);
  for await (const chunk of socket) {
    pending = Buffer.concat([pending, chunk]);
    while (pending.length >= prefixBytes) {
      const bodyAt = prefixBytes + pending.readUInt32BE(0);
      const end = bodyAt + pending.readUInt32BE(4);
      if (pending.length < end) break;
      yield [JSON.parse(pending.toString('utf8', prefixBytes, bodyAt)), pending.subarray(bodyAt, end)];
      pending = pending.subarray(end);
    }
  }
}
