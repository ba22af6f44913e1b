import { setMaxListeners } from 'node:events';
import { flattenError } from '../../base/errors.js';
import { abortable, type Deferred, deferred, throwIfAborted } from '../../base/waiting.js';
import type { PtySize } from '../../sandbox/index.js';
import type { Channel, Message, StreamName } from './channel.js';
import type { VmManager } from './vm-manager.js';

/** The holder's side of one command's request. */
export class Call {
  readonly manager: VmManager;
  /** Aborted when the command is interrupted or dies, or the holder leaves. */
  readonly signal: AbortSignal;
  onResize: ((size: PtySize) => void) | undefined;
  readonly #channel: Channel;
  readonly #stop = new AbortController();
  #wanted: Deferred<Buffer | undefined> | undefined;
  #whyCancelled: Error | undefined;

  constructor(manager: VmManager, channel: Channel) {
    this.manager = manager;
    this.#channel = channel;
    this.signal = this.#stop.signal;
    setMaxListeners(0, this.signal);
  }

  get unsentBytes(): number {
    return this.#channel.unsentBytes;
  }

  /** Resolves when the command has room for more. */
  emit(stream: StreamName, bytes: Uint8Array): Promise<void> {
    return abortable(this.#channel.send({ type: stream }, bytes), this.signal);
  }

  async *input(): AsyncGenerator<Buffer, void> {
    for (;;) {
      this.#wanted = deferred();
      void this.#channel.send({ type: 'more' });
      const chunk = await abortable(this.#wanted.promise, this.signal);
      if (!chunk) return;
      yield chunk;
    }
  }

  cancel(why?: Error): void {
    this.#whyCancelled ??= why;
    this.#stop.abort();
  }

  /** Gives the last message of the call. */
  async perform(work: () => Promise<unknown>): Promise<Message> {
    try {
      throwIfAborted(this.signal);
      return { type: 'result', value: await work() };
    } catch (error) {
      return { type: 'failure', error: flattenError(this.#whyCancelled ?? error) };
    } finally {
      // So that the next command, which may read the store itself, sees what this one did.
      await this.manager.flush();
    }
  }

  /** Resolves when the command has hung up. */
  async listen(): Promise<void> {
    for (let frame = await this.#channel.receive(); frame; frame = await this.#channel.receive()) {
      const [message, body] = frame;
      if (message.type === 'input') this.#wanted?.resolve(body);
      else if (message.type === 'input-end') this.#wanted?.resolve(undefined);
      else if (message.type === 'resize') this.onResize?.({ cols: message.cols, rows: message.rows });
      else if (message.type === 'cancel') this.cancel();
    }
    this.cancel();
  }
}
