// libsql aborts the whole process if its thread is terminated in the middle of a call. Node terminates a
// worker when the process exits, and when the worker that started it ends. Each channel avoids one of those.
import { fork } from 'node:child_process';
import { fileURLToPath } from 'node:url';
import { isMainThread, Worker } from 'node:worker_threads';
import { report } from '../../../base/diagnostics.js';
import type { Notice, Request } from './messages.js';

/** The way to the code that owns the database. */
export interface Channel {
  send(request: Request): void;
  /** Whether it keeps the process alive. */
  hold(isHeld: boolean): void;
  /** Only after the reply to the last request. */
  stop(): Promise<void>;
}

export interface ChannelEvents {
  notice(notice: Notice): void;
  ended(cause: Error): void;
  /** The process is exiting. This has to send 'close' before it returns. */
  exiting(): void;
}

const script = new URL('./worker.js', import.meta.url);
const maxExitDelayMs = 10_000;
const beforeExit = new Set<() => void>();

/** A database that can crash gets a process, so that it takes no VM with it. */
export function openChannel(events: ChannelEvents, canCrash: boolean): Channel {
  const isNode = !process.versions.bun && !process.versions.deno;
  return isNode && (canCrash || !isMainThread) ? toProcess(events) : toThread(events);
}

/** An exit waits for the thread to finish what it was asked, which also saves the last of the lineage. */
function toThread(events: ChannelEvents): Channel {
  const isClosed = new Int32Array(new SharedArrayBuffer(4));
  // The process's own flags, such as --input-type or a loader, may not suit this script.
  const worker = new Worker(script, { execArgv: [], workerData: isClosed });
  const forget = atExit(() => {
    events.exiting();
    Atomics.wait(isClosed, 0, 0, maxExitDelayMs);
  });
  worker.on('message', events.notice).on('error', events.ended);
  worker.on('exit', (code) => {
    forget();
    events.ended(new Error(`it exited with code ${code}`));
  });
  return {
    send: (request) => worker.postMessage(request),
    hold: (isHeld) => (isHeld ? worker.ref() : worker.unref()),
    async stop() {
      forget();
      worker.ref();
      await worker.terminate();
    },
  };
}

/** Gives the function that takes it back. */
function atExit(finish: () => void): () => void {
  if (beforeExit.add(finish).size === 1) process.on('exit', onExit);
  return () => {
    if (beforeExit.delete(finish) && beforeExit.size === 0) process.off('exit', onExit);
  };
}

function onExit(): void {
  for (const finish of beforeExit) finish();
}

/** A worker gets no notice of its end, so its database is in a process that ends when the channel closes. */
function toProcess(events: ChannelEvents): Channel {
  const child = fork(fileURLToPath(script), {
    execArgv: [],
    env: { ...process.env, NODE_OPTIONS: '' },
    serialization: 'advanced',
    stdio: ['ignore', 'ignore', 'ignore', 'ipc'],
    // Ctrl-C must leave it running for a program that closes its host in response.
    detached: true,
  });
  const forget = atExit(events.exiting);
  const ended = new Promise<Error>((resolve) => {
    child
      .on('error', resolve)
      .on('exit', (code, signal) => resolve(new Error(`it ended with ${signal ?? code}`)));
  })
    .finally(forget)
    .then(events.ended);
  child.on('message', (notice) => events.notice(notice as Notice));
  const hold = (isHeld: boolean): void => {
    for (const handle of [child, child.channel]) handle?.[isHeld ? 'ref' : 'unref']();
  };
  return {
    send: (request) =>
      void child.send?.(request, (error) => error && report('sending to a database worker', error)),
    hold,
    async stop() {
      hold(true);
      if (child.connected) child.disconnect();
      await ended;
    },
  };
}
