import { constants } from 'node:os';
import { hasCode, VmforkError } from '../../base/errors.js';
import { abortError, deferred } from '../../base/waiting.js';
import { nameOf } from './guest-error.js';
import { protocolError, type Reply } from './protocol.js';
import type { Dependent, Session } from './session.js';
import type { RequestOptions, StreamPositions } from './settings.js';

export interface CommandExit {
  /** After a signal, 128 plus its number, as in a shell. */
  exitCode: number;
  /** The signal that ended the command, such as `SIGKILL`. */
  signal?: string;
  /** Set if the guest's kernel killed processes for lack of memory while it ran: how many, in the whole guest. */
  oomKills?: number;
  /** Set if that is what ended the command. */
  outOfMemory?: true;
}

/** Where one of a command's streams goes. */
export interface Sink {
  /** How many bytes its user has been given. Only these are acknowledged. */
  readonly handedOver: number;
  /** The next bytes are fetched once this has settled. */
  write(bytes: Buffer, isLast: boolean): Promise<void> | void;
}

/** `start` has the fields of a new command, and `attach` the pid of an existing one. */
export interface Opening extends RequestOptions {
  op: 'start' | 'attach';
  fields: object;
  timeoutMs: number;
}

interface Stream {
  readonly start: number;
  received: number;
  sink?: Sink;
}

/** How long a command that has run out of time gets to die and hand over its last output. */
const lastOutputMs = 2000;

/** Follows the output of one command to its exit. */
export class CommandReader implements Dependent {
  readonly session: Session;
  readonly pid: number;
  readonly skippedBytes: number;
  /** Whether it started the command, and so kills it when it gives up. */
  readonly isOwner: boolean;
  /** Known once the guest has told of the command's end, also after a time-out. */
  exit: CommandExit | undefined;
  readonly #opening: Opening;
  readonly #reader: number;
  readonly #command: number;
  readonly #streams: readonly [Stream, Stream];
  readonly #outcome = deferred<CommandExit>();
  readonly #stopping = new AbortController();
  #finalPosition: StreamPositions[number] | undefined;
  #detached: Promise<void> | undefined;
  #timer: NodeJS.Timeout | undefined;
  #hasExpired = false;

  static async open(session: Session, opening: Opening): Promise<CommandReader> {
    const { op, fields, timeoutMs, signal, requestTimeoutMs } = opening;
    const reader = session.newNumber();
    try {
      const reply = await session.request(op, { reader, timeoutMs, ...fields }, { signal, requestTimeoutMs });
      return new CommandReader(session, opening, reader, reply);
    } catch (error) {
      const mayHaveRun = hasCode(error, 'ABORTED', 'TIMEOUT', 'GUEST_PROTOCOL');
      if (mayHaveRun) void session.notify('detach', { reader, stdout: 0, stderr: 0, kill: op === 'start' });
      throw error;
    }
  }

  private constructor(session: Session, opening: Opening, reader: number, reply: Reply) {
    this.session = session;
    this.pid = reply.integer('pid', 1, 2 ** 31 - 1);
    this.skippedBytes = reply.integer('dropped');
    this.isOwner = opening.op === 'start';
    this.#opening = opening;
    this.#reader = reader;
    this.#command = reply.integer('command');
    const stream = (name: string): Stream => ({ start: reply.integer(name, 0, 2 ** 52), received: 0 });
    this.#streams = [stream('stdout'), stream('stderr')];
  }

  /** Settles once both sinks have had their last bytes, or the reader is stopped. */
  follow(stdout: Sink, stderr: Sink): Promise<CommandExit> {
    const { signal, timeoutMs } = this.#opening;
    this.#streams[0].sink = stdout;
    this.#streams[1].sink = stderr;
    if (timeoutMs > 0) this.#timer = setTimeout(() => this.#expire(), timeoutMs);
    signal?.addEventListener('abort', this.#abort);
    this.session.adopt(this);
    if (signal?.aborted) this.#abort();
    Promise.all(this.session.inOneWrite(() => [this.#pump(0, stdout), this.#pump(1, stderr)] as const))
      .then(([last]) => this.#finish(last))
      .catch((error: Error) => this.fail(error));
    return this.#outcome.promise;
  }

  position(): StreamPositions[number] {
    return this.#finalPosition ?? this.#positionAfter(({ sink }) => sink?.handedOver ?? 0);
  }

  fail(error: Error): void {
    void this.stop(error, this.isOwner);
  }

  /** Resolves once the guest knows, or cannot be told. */
  stop(error: Error, kill: boolean): Promise<void> {
    this.#outcome.reject(error);
    return this.#detach(this.position(), kill);
  }

  readonly #abort = (): void => this.fail(abortError(this.#opening.signal as AbortSignal));

  #expire(): void {
    const fail = (): void => this.fail(this.#timeoutError(true));
    if (this.isOwner) {
      this.#hasExpired = true;
      this.#timer = setTimeout(fail, lastOutputMs);
      void this.session.notify('signal', { pid: this.pid, signal: constants.signals.SIGKILL });
    } else fail();
  }

  #positionAfter(count: (stream: Stream) => number): StreamPositions[number] {
    const [stdout, stderr] = this.#streams;
    return [this.#command, stdout.start + count(stdout), stderr.start + count(stderr)];
  }

  async #pump(index: 0 | 1, sink: Sink): Promise<Reply> {
    const stream = this.#streams[index];
    const { signal } = this.#stopping;
    for (;;) {
      const [from, ack] = [stream.start + stream.received, stream.start + sink.handedOver];
      const fields = { reader: this.#reader, stream: index, from, ack };
      const reply = await this.session.request('output', fields, { signal, requestTimeoutMs: 0 });
      const isLast = reply.flag('end');
      if (!isLast && reply.body.length === 0) throw protocolError('it sent empty output');
      signal.throwIfAborted();
      stream.received += reply.body.length;
      await sink.write(reply.body, isLast);
      if (isLast) return reply;
    }
  }

  #finish(last: Reply): void {
    const exit = exitOf(last);
    this.exit = exit;
    if (last.flag('timedOut') || (this.#hasExpired && exit.signal === 'SIGKILL'))
      this.#outcome.reject(this.#timeoutError(false));
    else this.#outcome.resolve(exit);
    const end = this.#positionAfter(({ received }) => received);
    void this.#detach(end, false);
  }

  /** Its position counts for captures until the guest has it. */
  #detach(position: StreamPositions[number], kill: boolean): Promise<void> {
    if (this.#detached) return this.#detached;
    clearTimeout(this.#timer);
    this.#opening.signal?.removeEventListener('abort', this.#abort);
    // Without a reason, each command would pay for an error with its stack.
    this.#stopping.abort('detached');
    this.#finalPosition = position;
    const [, stdout, stderr] = position;
    this.#detached = this.session
      .notify('detach', { reader: this.#reader, stdout, stderr, kill })
      .then(() => void this.session.dependents.delete(this));
    return this.#detached;
  }

  #timeoutError(isOwnLimit: boolean): VmforkError {
    const { pid, isOwner } = this;
    if (!isOwner && !isOwnLimit) {
      const message = `Command ${pid} was killed at the end of the timeoutMs that it was started with.`;
      return new VmforkError('TIMEOUT', message, { pid });
    }
    const { timeoutMs } = this.#opening;
    const message = `Command ${pid} did not finish within ${timeoutMs} ms, and ${isOwner ? 'was killed' : 'runs on'}. Raise timeoutMs, or set it to 0 for no limit.`;
    return new VmforkError('TIMEOUT', message, { pid, timeoutMs });
  }
}

export function exitOf(reply: Reply): CommandExit {
  const exitCode = reply.integer('exitCode', 0, 255);
  const number = reply.integer('signal', 0, 127);
  const oomKills = reply.has('oomKills') ? reply.integer('oomKills') : 0;
  return {
    exitCode,
    ...(number !== 0 && { signal: nameOf(constants.signals, number) ?? `SIG${number}` }),
    ...(oomKills > 0 && { oomKills }),
    ...(reply.flag('outOfMemory') && { outOfMemory: true }),
  };
}
