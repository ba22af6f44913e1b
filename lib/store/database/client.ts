import { closedError, toVmforkError, VmforkError } from '../../base/errors.js';
import { type Deferred, deferred, ignore } from '../../base/waiting.js';
import { type Channel, openChannel } from './channel.js';
import type { Connection } from './connection.js';
import type { HistoryEntry } from './history.js';
import { fromFailure, type Reply, type Request } from './messages.js';
import type * as operations from './operations.js';

type Operations = typeof operations;
type ArgumentsOf<Name extends keyof Operations> = Operations[Name] extends (
  db: Connection,
  ...args: infer Arguments
) => unknown
  ? Arguments
  : never;

/** Long enough for a fork to finish first. */
const historyDelayMs = 40;
const maxHistoryBatch = 500;

/** The calling thread's side of the database. Requests are served in order. */
export class Database {
  readonly #channel: Channel;
  readonly #waiting = new Map<number, Deferred<unknown>>();
  #lastId = 0;
  #failure: Error | undefined;
  #history: HistoryEntry[] = [];
  #historyTimer: NodeJS.Timeout | undefined;

  private constructor() {
    this.#channel = openChannel({
      reply: (reply) => this.#receive(reply),
      ended: (cause) => this.#fail(workerFailure(cause)),
      exiting: () => void this.#sendClose(),
    });
  }

  static async open(dir: string): Promise<Database> {
    const database = new Database();
    try {
      await database.#send('open', [dir]);
      return database;
    } catch (error) {
      await database.#channel.stop();
      throw error;
    }
  }

  /** Sees all history that was added before it. */
  call<Name extends keyof Operations>(
    operation: Name,
    ...args: ArgumentsOf<Name>
  ): Promise<ReturnType<Operations[Name]>> {
    this.#flushHistory();
    return this.callNow(operation, ...args);
  }

  /** For a restore's path, which should not wait for history to be written. */
  callNow<Name extends keyof Operations>(
    operation: Name,
    ...args: ArgumentsOf<Name>
  ): Promise<ReturnType<Operations[Name]>> {
    return this.#send(operation, args) as Promise<ReturnType<Operations[Name]>>;
  }

  /** The timer keeps the process alive, so history is not lost when a program ends without close(). */
  addHistory(entry: HistoryEntry): void {
    if (this.#failure) return;
    if (this.#history.push(entry) >= maxHistoryBatch) this.#flushHistory();
    else this.#historyTimer ??= setTimeout(() => this.#flushHistory(), historyDelayMs);
  }

  async close(): Promise<void> {
    await this.#sendClose();
    await this.#channel.stop();
  }

  #sendClose(): Promise<unknown> {
    this.#flushHistory();
    const closed = this.#send('close', []);
    this.#failure ??= closedError('store');
    return closed.catch(ignore);
  }

  #flushHistory(): void {
    clearTimeout(this.#historyTimer);
    this.#historyTimer = undefined;
    // The worker holds on to what it cannot write, and tries again.
    if (this.#history.length > 0) this.callNow('writeHistory', this.#history.splice(0)).catch(ignore);
  }

  async #send(operation: string, args: unknown[]): Promise<unknown> {
    if (this.#failure) throw this.#failure;
    const request: Request = { id: ++this.#lastId, operation, args };
    this.#channel.send(request);
    const reply = deferred<unknown>();
    this.#waiting.set(request.id, reply);
    this.#channel.hold(true);
    return reply.promise;
  }

  #receive({ id, result, failure }: Reply): void {
    const reply = this.#waiting.get(id);
    this.#waiting.delete(id);
    if (this.#waiting.size === 0) this.#channel.hold(false);
    if (failure) reply?.reject(fromFailure(failure));
    else reply?.resolve(result);
  }

  #fail(error: Error): void {
    this.#failure ??= error;
    for (const reply of this.#waiting.values()) reply.reject(error);
    this.#waiting.clear();
  }
}

function workerFailure(cause: Error): Error {
  // A worker that could not start names the shortage only in its message.
  const [code] = /\bE(MFILE|NFILE|AGAIN|NOMEM)\b/.exec(cause.message) ?? [];
  if (code) return toVmforkError(Object.assign(cause, { code }));
  const message =
    `The store's database worker stopped: ${cause.message}. ` +
    'Check that libsql is installed with its optional dependencies, and that vmfork is not bundled.';
  return new VmforkError('SYSTEM_ERROR', message, { cause });
}
