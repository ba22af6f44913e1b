import { readdirSync } from 'node:fs';
import { join } from 'node:path';
import { newerFormatError, storeFormat } from '../../layout.js';
import type { Connection } from './connection.js';
import { damagedStore } from './failures.js';

/** "vmfk" */
const applicationId = 0x766d666b;

// docs/store-format.md explains each column.
const tables = `
  CREATE TABLE files (
    number INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    length INTEGER NOT NULL,
    bytes INTEGER NOT NULL,
    uses INTEGER NOT NULL
  );
  CREATE TABLE states (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    memory_bytes INTEGER NOT NULL,
    origin TEXT NOT NULL,
    layers TEXT NOT NULL,
    disks TEXT NOT NULL,
    linked TEXT NOT NULL,
    machine TEXT NOT NULL,
    vmstate_sha256 TEXT NOT NULL,
    vmstate BLOB NOT NULL
  );
  CREATE TABLE snapshots (
    number INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    state TEXT NOT NULL,
    kept_at INTEGER NOT NULL
  );
  CREATE INDEX snapshots_by_state ON snapshots (state);
  CREATE TABLE suspended (
    vm TEXT PRIMARY KEY,
    name TEXT,
    state TEXT NOT NULL,
    info TEXT NOT NULL,
    suspended_at INTEGER NOT NULL,
    claim TEXT,
    woken INTEGER NOT NULL DEFAULT 0
  );
  CREATE TABLE nodes (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    kind TEXT NOT NULL,
    parent TEXT,
    vm TEXT,
    name TEXT,
    created_at INTEGER NOT NULL,
    owner TEXT,
    ended_at INTEGER,
    ended TEXT,
    metadata TEXT,
    timings TEXT,
    details TEXT
  );
  CREATE INDEX nodes_by_parent ON nodes (parent);
  CREATE INDEX runs_by_vm ON nodes (vm) WHERE kind = 'run';
  CREATE INDEX runs_by_owner ON nodes (owner) WHERE owner IS NOT NULL;
  PRAGMA application_id = ${applicationId};
  PRAGMA user_version = 1;
`;

/** Each leads from one format to the next. A new store goes through them all. */
const migrations: readonly string[] = [
  `ALTER TABLE states ADD COLUMN stacks TEXT NOT NULL DEFAULT '[]';
   ALTER TABLE files ADD COLUMN checksum INTEGER;`,
];

/** Checks that the database is a store's of today's format, or makes it one. */
export function prepareDatabase(db: Connection): void {
  const format = db.withReserve(() => {
    db.requireRoomForIndex();
    return db.read(() => formatOf(db));
  });
  if (format === storeFormat) return;
  if (format === 0) {
    // With empty records, gc would take every layer for garbage. The second look is for a store that
    // another process has only just created.
    if (readdirSync(join(db.dir, 'layers')).length > 0 && db.read(() => formatOf(db)) === 0) {
      throw damagedStore(db.dir, 'there are layers, but records/store.db is missing or empty');
    }
    db.exec('PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL');
  }
  // One transaction, so a kill leaves either format whole. A full store must open, to be emptied.
  db.withReserve(() => db.write(() => migrate(db), { durable: true }));
}

function migrate(db: Connection): void {
  if (formatOf(db) === 0) db.exec(tables);
  for (const migration of migrations.slice(formatOf(db) - 1)) db.exec(migration);
  db.exec(`PRAGMA user_version = ${storeFormat}`);
}

/** 0 for an empty database. */
function formatOf(db: Connection): number {
  const [application] = db.column<number>('PRAGMA application_id');
  const [format = 0] = db.column<number>('PRAGMA user_version');
  if (application === applicationId && format > storeFormat) throw newerFormatError(db.dir, format);
  if (application === applicationId && format > 0) return format;
  if (db.first('SELECT 1 FROM sqlite_schema LIMIT 1')) throw damagedStore(db.dir, "they are not vmfork's");
  return 0;
}
