import type { Socket } from 'node:net';
import { report } from '../../base/diagnostics.js';
import { type FlatError, hasCode, VmforkError } from '../../base/errors.js';
import { encodeFrame, type FrameLimits, FrameReader } from '../../sandbox/agent/frames.js';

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
  | { type: 'failure'; error: FlatError };

const limits: FrameLimits = {
  // The longest header is the listing of a guest's tree.
  maxHeaderBytes: 2 ** 27,
  maxBodyBytes: 2 ** 24,
  refuse: (problem) => new VmforkError('RESOURCE_LIMIT', `On the holder's socket, ${problem}.`),
};

/** Messages between a command and the holder, one to a frame. */
export class Channel {
  readonly #socket: Socket;
  readonly #frames: AsyncGenerator<[Message, Buffer], undefined>;

  constructor(socket: Socket) {
    this.#socket = socket.on('error', reportUnlessHangUp);
    this.#frames = readFrames(socket);
  }

  get unsentBytes(): number {
    return this.#socket.writableLength;
  }

  /** Resolves when the system has taken it, or the other end has gone. */
  send(message: Message, body?: Uint8Array): Promise<void> {
    return new Promise((resolve) => this.#socket.write(encodeFrame(message, body), () => resolve()));
  }

  /** Gives nothing once the other end has gone, or has sent something that is no message. */
  async receive(): Promise<[Message, Buffer] | undefined> {
    return (await this.#frames.next().catch(reportUnlessHangUp))?.value;
  }

  close(): void {
    this.#socket.destroy();
  }
}

async function* readFrames(socket: Socket): AsyncGenerator<[Message, Buffer], undefined> {
  const frames = new FrameReader(limits);
  for await (const chunk of socket) {
    for (const { header, body } of frames.push(chunk)) yield [JSON.parse(header.toString()), body];
  }
}

function reportUnlessHangUp(error: unknown): undefined {
  if (hasCode(error, 'EPIPE', 'ECONNRESET', 'ERR_STREAM_PREMATURE_CLOSE', 'ABORT_ERR')) return;
  report("using the holder's socket", error);
}
