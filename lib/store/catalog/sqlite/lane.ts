import { setTimeout as sleep } from 'node:timers/promises';
import { report, reporting } from '../../../base/diagnostics.js';
import { closedError, reviveError, toVmforkError, VmforkError } from '../../../base/errors.js';
import {
  abortable,
  type Deferred,
  deferred,
  Semaphore,
  throwIfAborted,
  type WaitOptions,
} from '../../../base/waiting.js';
import type { HistoryBatch } from '../history-queue.js';
import { type Channel, type ChannelEvents, openChannel } from './channel.js';
import type { Connection } from './connection.js';
import { fullDisk } from './failures.js';
import { lockTimeoutMs, type Notice, type Reply } from './messages.js';
import type * as operations from './operations.js';
import { indexCanLackRoom } from './wal-index.js';

type Operations = typeof operations & { open(db: Connection): void };
export type OperationName = keyof Operations;
export type ResultOf<Name extends OperationName> = Awaited<ReturnType<Operations[Name]>>;
export type ArgumentsOf<Name extends OperationName> = Operations[Name] extends (
  db: Connection,
  ...args: infer Arguments
) => unknown
  ? Arguments
  : never;

export interface LaneOptions {
  /** A read is given up at once when its signal fires, and repeated if the worker dies. A write is neither. */
  isReadOnly: boolean;
  /** How many requests the worker is given at once. The others can still be aborted. */
  depth: number;
  /** History that has to be written when the lane closes, or the process exits. */
  unwritten?(): HistoryBatch;
}

export interface CallOptions extends WaitOptions {
  /** When to stop waiting for another process's lock, on the clock of `performance.now()`. */
  deadline?: number;
}

/** A queue of requests to one worker, which is started on demand, and again after it has died. */
export class Lane {
  readonly #dir: string;
  readonly #options: LaneOptions;
  readonly #canCrash: boolean;
  readonly #turns: Semaphore;
  readonly #waiting = new Map<number, Deferred<Reply>>();
  #channel: Channel | undefined;
  #lastId = 0;
  #isClosed = false;

  constructor(dir: string, options: LaneOptions) {
    this.#dir = dir;
    this.#options = options;
    this.#canCrash = indexCanLackRoom(dir);
    this.#turns = new Semaphore(options.depth);
  }

  /** Starts the worker ahead of its first request. */
  start(): Channel {
    if (this.#channel) return this.#channel;
    const events: ChannelEvents = {
      notice: (notice) => this.#receive(notice),
      ended: (cause) => this.#channel === channel && this.#lose(cause),
      exiting: () => void this.#sendClose(),
    };
    const channel = openChannel(events, this.#canCrash);
    this.#channel = channel;
    return channel;
  }

  call<Name extends OperationName>(
    operation: Name,
    args: ArgumentsOf<Name>,
    { signal, deadline = performance.now() + lockTimeoutMs }: CallOptions = {},
  ): Promise<ResultOf<Name>> {
    const calling = this.#turns.run(async (): Promise<ResultOf<Name>> => {
      for (;;) {
        throwIfAborted(signal);
        const reply = await this.#ask(operation, args);
        if ('result' in reply) return reply.result as ResultOf<Name>;
        if (!reply.isLocked || performance.now() > deadline) throw reviveError(reply.failure);
        // SQLite refuses some locks without waiting, and rivals must not ask again in step.
        await sleep(1 + Math.random() * 4);
      }
    }, signal);
    return this.#options.isReadOnly ? abortable(calling, signal) : calling;
  }

  async close(): Promise<void> {
    await this.#sendClose();
    const channel = this.#channel;
    this.#channel = undefined;
    await channel?.stop();
  }

  async #sendClose(): Promise<void> {
    const unwritten = this.#options.unwritten?.();
    const isNeeded = !this.#isClosed && (this.#channel || unwritten?.entries.length);
    const closing = isNeeded ? this.#send('close', [unwritten]) : undefined;
    this.#isClosed = true;
    const failed = reporting("closing the store's records");
    const reply = await closing?.catch(failed);
    if (reply && 'failure' in reply) failed(reviveError(reply.failure));
  }

  #ask(operation: string, args: unknown[]): Promise<Reply> {
    const asking = this.#send(operation, args);
    // A worker's death has been reported already.
    return this.#options.isReadOnly ? asking.catch(() => this.#send(operation, args)) : asking;
  }

  async #send(operation: string, args: unknown[]): Promise<Reply> {
    if (this.#isClosed) throw closedError('store');
    const channel = this.start();
    const id = ++this.#lastId;
    channel.send({ id, dir: this.#dir, operation, args });
    const reply = deferred<Reply>();
    this.#waiting.set(id, reply);
    channel.hold(true);
    return reply.promise;
  }

  #receive(notice: Notice): void {
    if ('during' in notice) {
      report(notice.during, reviveError(notice.error));
      return;
    }
    this.#waiting.get(notice.id)?.resolve(notice);
    this.#waiting.delete(notice.id);
    if (this.#waiting.size === 0) this.#channel?.hold(false);
  }

  #lose(cause: Error): void {
    const error = cause.message.endsWith('SIGBUS') ? fullDisk(this.#dir, { cause }) : workerFailure(cause);
    report("running the store's database worker", error);
    this.#channel = undefined;
    for (const reply of this.#waiting.values()) reply.reject(error);
    this.#waiting.clear();
  }
}

function workerFailure(cause: Error): Error {
  // A worker that could not start names the shortage only in its message.
  const [code] = /\bE(MFILE|NFILE|AGAIN|NOMEM)\b/.exec(cause.message) ?? [];
  if (code) return toVmforkError(Object.assign(cause, { code }));
  const message =
    `The store's database worker stopped: ${cause.message}. The next call starts another. If that stops too, ` +
    'check that libsql is installed with its optional dependencies, and that vmfork is not bundled.';
  return new VmforkError('SYSTEM_ERROR', message, { cause });
}
