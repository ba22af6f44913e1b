// Owns one connection, in a thread or a process of its own, so that no query, lock or fsync holds up the caller.
import { subscribe } from 'node:diagnostics_channel';
import { parentPort, workerData } from 'node:worker_threads';
import type { ErrorMessage } from '../../../base/diagnostics.js';
import { flattenError } from '../../../base/errors.js';
import type { HistoryBatch } from '../history-queue.js';
import { Connection } from './connection.js';
import { diagnose, isLocked } from './failures.js';
import { writeHistory } from './history.js';
import type { Notice, Request } from './messages.js';
import * as operationTable from './operations.js';
import { prepareDatabase } from './schema.js';

type Operation = (db: Connection, ...args: unknown[]) => unknown;

const lastLockWaitMs = 5000;

const operations = new Map(Object.entries(operationTable));
let db: Connection | undefined;
let isPrepared = false;

/** Any request can be the first, since a worker may replace one that died. */
function open(dir: string): Connection {
  db ??= new Connection(dir);
  if (!isPrepared) prepareDatabase(db);
  isPrepared = true;
  return db;
}

function close(dir: string, unwritten: HistoryBatch | undefined): void {
  try {
    if (!unwritten?.entries.length) return;
    open(dir).exec(`PRAGMA busy_timeout = ${lastLockWaitMs}`);
    writeHistory(open(dir), unwritten);
  } finally {
    db?.close();
  }
}

function perform({ dir, operation, args }: Request): unknown {
  if (operation === 'close') return close(dir, args[0] as HistoryBatch | undefined);
  if (operation === 'open') return void open(dir);
  return (operations.get(operation) as Operation)(open(dir), ...args);
}

async function serve(request: Request): Promise<void> {
  const { id, dir } = request;
  try {
    notify({ id, result: await perform(request) });
  } catch (error) {
    notify({ id, failure: flattenError(diagnose(error, dir)), isLocked: isLocked(error) });
  }
}

function notify(notice: Notice): void {
  if (parentPort) parentPort.postMessage(notice);
  // Once the caller has gone, there is nobody left to tell.
  else process.send?.(notice, (error: Error | null) => error && process.connected && process.disconnect());
}

subscribe('vmfork:error', (message) => {
  const { during, error } = message as ErrorMessage;
  notify({ during, error: flattenError(error) });
});

/** Requests are served in order, even where one has to wait for a module. */
let served = Promise.resolve();

function receive(request: Request): void {
  served = served.then(async () => {
    await serve(request);
    if (request.operation !== 'close' || !parentPort) return;
    Atomics.store(workerData as Int32Array, 0, 1);
    Atomics.notify(workerData as Int32Array, 0);
  });
}

(parentPort ?? process).on('message', receive);
