// Owns the database, in a thread or a process of its own, so that no query, lock or fsync holds up the caller.
import { parentPort, workerData } from 'node:worker_threads';
import { ignore } from '../../base/waiting.js';
import { type Connection, diagnose } from './connection.js';
import { hasBacklog, writeHistory } from './history.js';
import { type Reply, type Request, toFailure } from './messages.js';
import * as operationTable from './operations.js';
import { openDatabase } from './schema.js';

type Operation = (db: Connection, ...args: unknown[]) => unknown;

const operations = new Map(Object.entries(operationTable));
let dir = '';
let db: Connection;

function perform({ operation, args }: Request): unknown {
  if (operation === 'open') {
    dir = args[0] as string;
    db = openDatabase(dir);
    return undefined;
  }
  if (operation !== 'writeHistory' && hasBacklog()) {
    try {
      writeHistory(db, []);
    } catch {
      // The disk is still full, which must not stop the request that would free it.
    }
  }
  if (operation === 'close') return db.close();
  return (operations.get(operation) as Operation)(db, ...args);
}

function serve(request: Request): Reply {
  try {
    return { id: request.id, result: perform(request) };
  } catch (error) {
    return { id: request.id, failure: toFailure(diagnose(error, dir)) };
  }
}

if (parentPort) {
  parentPort.on('message', (request: Request) => {
    parentPort?.postMessage(serve(request));
    if (request.operation !== 'close') return;
    Atomics.store(workerData as Int32Array, 0, 1);
    Atomics.notify(workerData as Int32Array, 0);
  });
} else {
  process.on('message', (request: Request) => process.send?.(serve(request), ignore));
}
