// Passes a command's output from the guest to a client, without a stream in between.
import { closedError } from '../../base/errors.js';
import { ended } from '../../base/waiting.js';
import type { CommandReader, Sink } from '../../sandbox/agent/command-reader.js';
import type { ResultOf } from '../api/schemas.js';
import type { Outlet } from './call.js';

type Event = ResultOf<'startCommand'>;

/** One for all, since making an error for each command takes time. */
const left = closedError('command handle');

/** Unless it `kills`, a client that goes leaves the command running, and its unsent output to a later reader. */
export async function relay(
  reader: CommandReader,
  events: Outlet<Event>,
  signal: AbortSignal,
  kills = false,
): Promise<void> {
  const leave = (): Promise<void> => reader.stop(left, kills);
  // In the same tick, so that no more output counts as handed over.
  signal.addEventListener('abort', leave);
  try {
    await events.send({ pid: reader.pid, skippedBytes: reader.skippedBytes });
    signal.throwIfAborted();
    const exit = await reader.follow(
      new EventSink((stdout) => events.send({ stdout })),
      new EventSink((stderr) => events.send({ stderr })),
    );
    await events.send({ exit });
  } finally {
    signal.removeEventListener('abort', leave);
    const told = leave();
    if (kills) await told;
  }
}

/** The next piece is fetched while the client takes this one. It never fails, which would kill the command. */
class EventSink implements Sink {
  handedOver = 0;
  readonly #send: (base64: string) => Promise<void>;
  #sending: Promise<void> | undefined;

  constructor(send: (base64: string) => Promise<void>) {
    this.#send = send;
  }

  async write(bytes: Buffer, isLast: boolean): Promise<void> {
    if (bytes.length === 0) return;
    // A command that has ended must not run out of time while its client is slow.
    if (this.#sending && !isLast) await this.#sending;
    this.handedOver += bytes.length;
    this.#sending = ended(this.#send(bytes.toString('base64')));
  }
}
