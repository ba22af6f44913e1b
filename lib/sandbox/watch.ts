import { report, reporting } from '../base/diagnostics.js';
import { linkSignals } from '../base/scope.js';
import { abortable, withTimeout } from '../base/waiting.js';
import { protocolError, type Reply } from './agent/protocol.js';
import type { Session } from './agent/session.js';
import type { RequestOptions } from './agent/settings.js';
import { download, linesOf } from './agent/transfers.js';

export const FilesystemEventType = {
  CHMOD: 'chmod',
  CREATE: 'create',
  REMOVE: 'remove',
  RENAME: 'rename',
  WRITE: 'write',
} as const;
export type FilesystemEventType = (typeof FilesystemEventType)[keyof typeof FilesystemEventType];

export interface FilesystemEvent {
  /** Relative to the watched directory. */
  name: string;
  /** A move is a `rename` of the old name and a `create` of the new one. */
  type: FilesystemEventType;
}

interface Watching extends RequestOptions {
  onEvent(event: FilesystemEvent): unknown;
  onExit?: (error?: Error) => unknown;
}

/** A watch on a directory. It lasts through a fork in the parent, and children do not have it. */
export class WatchHandle implements AsyncDisposable {
  readonly #stopping: AbortController & Disposable;
  #isStopped = false;

  private constructor(signal: AbortSignal | undefined) {
    this.#stopping = linkSignals(signal);
  }

  /** @internal */
  static async open(session: Session, fields: object, watching: Watching): Promise<WatchHandle> {
    const handle = new WatchHandle(watching.signal);
    const { signal } = handle.#stopping;
    const lines = linesOf(download(session, 'watch', fields, { signal, requestTimeoutMs: 0, bulk: false }));
    const { requestTimeoutMs: timeoutMs = session.limits.requestTimeoutMs } = watching;
    const late = (): string =>
      `The watch did not begin within ${timeoutMs} ms. Watch less, or raise requestTimeoutMs.`;
    try {
      await (timeoutMs > 0 ? withTimeout(lines.next(), timeoutMs, late) : lines.next());
    } catch (error) {
      await handle.stop();
      throw error;
    }
    handle.#follow(lines, watching).catch(reporting("calling a watch's onExit"));
    return handle;
  }

  /** No event is delivered afterwards. */
  async stop(): Promise<void> {
    this.#isStopped = true;
    this.#stopping.abort();
    this.#stopping[Symbol.dispose]();
  }

  close(): Promise<void> {
    return this.stop();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.stop();
  }

  async #follow(lines: AsyncIterable<Reply>, { onEvent, onExit }: Watching): Promise<void> {
    const { signal } = this.#stopping;
    let failure: Error | undefined;
    try {
      for await (const line of lines) {
        await abortable(Promise.resolve(signal.aborted || onEvent(toEvent(line))), signal);
      }
      throw protocolError('a watch ended without a cause');
    } catch (error) {
      if (!this.#isStopped) failure = error as Error;
    }
    const wasAsked = signal.aborted;
    await this.stop();
    if (onExit) await onExit(failure);
    else if (!wasAsked) report('watching a directory', failure);
  }
}

function toEvent(line: Reply): FilesystemEvent {
  const type = Object.values(FilesystemEventType).find((known) => known === line.text('type'));
  if (!type) throw protocolError('an event has an unknown type');
  return { name: line.path('name', 'relative'), type };
}
