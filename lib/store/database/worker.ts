// The thread that owns the database, so that no query, lock or fsync holds up the caller's event loop.
import { type MessagePort, parentPort } from 'node:worker_threads';
import { type Connection, diagnose } from './connection.js';
import { hasBacklog, writeHistory } from './history.js';
import { type Reply, type Request, toFailure } from './messages.js';
import * as operationTable from './operations.js';
import { openDatabase } from './schema.js';

type Operation = (db: Connection, ...args: unknown[]) => unknown;

const operations = new Map(Object.entries(operationTable));
const port = parentPort as MessagePort;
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

port.on('message', (request: Request) => {
  const reply: Reply = { id: request.id };
  try {
    reply.result = perform(request);
  } catch (error) {
    reply.failure = toFailure(diagnose(error, dir));
  }
  port.postMessage(reply);
});
