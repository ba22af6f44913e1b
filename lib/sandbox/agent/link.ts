import type { Socket } from 'node:net';
import { setTimeout } from 'node:timers/promises';
import { toVmforkError } from '../../base/errors.js';
import type { Dial } from './dial.js';
import { encodeFrame, FrameReader } from './frames.js';
import { protocolError, Reply, replyLimits } from './protocol.js';

export interface LinkEvents {
  opened(): void;
  replied(id: number, reply: Reply): void;
  /** With an error if dialling again would be of no use. */
  lost(error?: Error): void;
}

/** One connection to the agent, from dialling on. It allows exactly one reply to each frame sent. */
export class Link {
  readonly #events: LinkEvents;
  readonly #closing = new AbortController();
  readonly #unanswered = new Set<number>();
  #socket: Socket | undefined;

  constructor(dial: Dial, delayMs: number, events: LinkEvents) {
    this.#events = events;
    this.#open(dial, delayMs).catch((error: unknown) => this.#lose(toVmforkError(error)));
  }

  get isOpen(): boolean {
    return this.#socket !== undefined && !this.#closing.signal.aborted;
  }

  send(header: { id: number; [field: string]: unknown }, body?: Uint8Array): void {
    this.#unanswered.add(header.id);
    this.#socket?.write(encodeFrame(header, body));
  }

  inOneWrite<Result>(sendAll: () => Result): Result {
    const socket = this.#socket;
    socket?.cork();
    try {
      return sendAll();
    } finally {
      socket?.uncork();
    }
  }

  /** Nothing is sent or reported afterwards, but the guest still has the connection. */
  mute(): void {
    this.#closing.abort();
  }

  close(): void {
    this.mute();
    this.#socket?.destroy();
  }

  async #open(dial: Dial, delayMs: number): Promise<void> {
    const { signal } = this.#closing;
    if (delayMs > 0) await setTimeout(delayMs, undefined, { signal });
    const socket = await dial(signal);
    for (const event of ['error', 'end', 'close']) socket.on(event, () => this.#lose());
    if (signal.aborted) return void socket.destroy();
    if (socket.destroyed) return this.#lose();
    const frames = new FrameReader(replyLimits);
    socket.on('data', (chunk: Buffer) => this.#receive(frames, chunk));
    // The session's timers hold the process for as long as a reply is due.
    this.#socket = socket.unref().resume();
    this.#events.opened();
  }

  #receive(frames: FrameReader, chunk: Buffer): void {
    try {
      for (const frame of frames.push(chunk)) {
        if (!this.isOpen) return;
        const reply = new Reply(frame);
        const id = reply.integer('id');
        if (!this.#unanswered.delete(id)) throw protocolError('it sent a reply to no request');
        this.#events.replied(id, reply);
      }
    } catch (error) {
      this.#lose(toVmforkError(error));
    }
  }

  #lose(error?: Error): void {
    if (this.#closing.signal.aborted) return;
    this.close();
    this.#events.lost(error);
  }
}
