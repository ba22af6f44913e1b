import { VmforkError } from '../../../base/errors.js';
import type { StoredManifest } from '../../manifest.js';
import type { Origin } from '../../origin.js';
import { type Metadata, quoted } from '../../values.js';
import type { KeepRequest, Named, Page, SnapshotInfo } from '../records.js';
import type { Connection } from './connection.js';
import type { EncodedStack, FileColumns } from './file-columns.js';
import { changeFiles, type FilesChanged } from './files.js';
import { mergeMetadata } from './history.js';
import { addState, dropIfUnheld, rowsPerPage, sizesOf } from './states.js';

interface InfoRow extends Named, FileColumns {
  number: number;
  parent: string | null;
  created_at: number | null;
  kept_at: number;
  metadata: string | null;
  origin: string;
  memory_bytes: number;
  vmstateBytes: number;
}

const infoQuery = `
  SELECT snapshots.number, states.id, snapshots.name, parent, created_at, kept_at, metadata, origin, memory_bytes, layers,
    stacks, disks, length(vmstate) AS vmstateBytes
  FROM snapshots JOIN states ON states.id = snapshots.state LEFT JOIN nodes ON nodes.id = states.id`;

/** An id comes before a name, so that no name can stand in for another snapshot. */
export function findSnapshot(db: Connection, nameOrId: string): Named | undefined {
  const sql = `SELECT state AS id, name FROM snapshots WHERE state = ?1 OR name = ?1
    ORDER BY state = ?1 DESC, number DESC LIMIT 1`;
  return db.first<Named>(sql, nameOrId);
}

/** Gives the state that has the name now, if it may be replaced. */
export function checkNameFree(
  db: Connection,
  name: string,
  id: string,
  replace: boolean,
): string | undefined {
  const [holder] = db.column<string>('SELECT state FROM snapshots WHERE name = ?', name);
  if (holder === undefined || holder === id || replace) return holder;
  const message = `There is already a snapshot named ${quoted(name)}. Delete it, or pass { replace: true }.`;
  throw new VmforkError('ALREADY_EXISTS', message, { snapshot: name });
}

export function keepSnapshot(
  db: Connection,
  state: StoredManifest,
  staging: string,
  request: KeepRequest,
): FilesChanged<{ missing: string[]; name: string }> {
  return changeFiles(db, (change) => {
    const name = request.name ?? findSnapshot(db, state.id)?.name ?? state.id;
    const previous = checkNameFree(db, name, state.id, request.replace);
    const missing = addState(db, state, staging, change);
    if (missing.length > 0) return { missing, name };

    const now = Date.now();
    if (previous !== state.id) {
      db.run('INSERT OR REPLACE INTO snapshots (name, state, kept_at) VALUES (?, ?, ?)', name, state.id, now);
    }
    const sql = `INSERT INTO nodes (id, kind, name, created_at) VALUES (?1, 'snapshot', ?2, ?3)
      ON CONFLICT (id) DO UPDATE SET name = ?2`;
    db.run(sql, state.id, name, now);
    if (request.metadata) mergeMetadata(db, state.id, request.metadata, false);
    if (previous !== undefined) dropIfUnheld(db, previous, change);
    return { missing, name };
  });
}

/** A name goes alone; an id takes all its names with it. */
export function deleteSnapshot(db: Connection, nameOrId: string): FilesChanged<{ found: boolean }> {
  return db.withReserve(() =>
    changeFiles(db, (change) => {
      const found = findSnapshot(db, nameOrId);
      if (!found) return { found: false };
      db.run(`DELETE FROM snapshots WHERE ${found.id === nameOrId ? 'state' : 'name'} = ?`, nameOrId);
      dropIfUnheld(db, found.id, change);
      return { found: true };
    }),
  );
}

/** A page of the kept snapshots, oldest first. */
export function listSnapshots(db: Connection, after: number): Page<SnapshotInfo> {
  return db.read(() => {
    const where = `WHERE snapshots.number > ? ORDER BY snapshots.number LIMIT ${rowsPerPage}`;
    const rows = db.all<InfoRow>(`${infoQuery} ${where}`, after);
    return { items: rows.map((row) => toInfo(db, row)), next: rows[rowsPerPage - 1]?.number };
  });
}

export function describeSnapshot(db: Connection, id: string, name: string | null): SnapshotInfo | undefined {
  return db.read(() => {
    const where =
      'WHERE snapshots.state = ? ORDER BY snapshots.name IS ? DESC, snapshots.number DESC LIMIT 1';
    const row = db.first<InfoRow>(`${infoQuery} ${where}`, id, name);
    return row && toInfo(db, row);
  });
}

function toInfo(db: Connection, row: InfoRow): SnapshotInfo {
  return {
    id: row.id,
    name: row.name,
    parent: row.parent,
    createdAt: new Date(row.created_at ?? row.kept_at).toISOString(),
    keptAt: new Date(row.kept_at).toISOString(),
    metadata: JSON.parse(row.metadata ?? '{}') as Metadata,
    origin: JSON.parse(row.origin) as Origin,
    memoryBytes: row.memory_bytes,
    ...sizesOf(db, row),
    layers: (JSON.parse(row.layers) as EncodedStack).length,
  };
}
