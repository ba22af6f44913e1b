// Writes the lineage.
import { VmforkError } from '../../../base/errors.js';
import { checkMetadata, type Metadata, quoted } from '../../values.js';
import type { HistoryEntry } from '../history.js';
import type { HistoryBatch } from '../history-queue.js';
import type { Connection } from './connection.js';

const latestRun = (vm: string): string =>
  `(SELECT id FROM nodes WHERE vm = ${vm} AND kind = 'run' ORDER BY number DESC LIMIT 1)`;
const idOrLatestRun = (id: string): string =>
  `coalesce((SELECT id FROM nodes WHERE id = ${id}), ${latestRun(id)}, ${id})`;

// A snapshot that was kept before it was recorded already has a row.
const recordSql = `
  INSERT INTO nodes (id, kind, parent, vm, name, created_at, owner, metadata, timings, details)
  VALUES (?1, ?2, ${idOrLatestRun('?3')}, ?4, ?5, ?6, ?7, ?8, ?9, ?10)
  ON CONFLICT (id) DO UPDATE SET parent = coalesce(parent, excluded.parent), vm = coalesce(vm, ?4),
    metadata = coalesce(metadata, ?8), timings = coalesce(?9, timings), details = coalesce(?10, details)`;

// Objects are merged with what is there; anything else replaces it.
const amendSql = `
  UPDATE nodes SET timings = coalesce(json_patch(timings, ?2), ?2, timings),
    details = coalesce(json_patch(details, ?3), ?3, details),
    ended = coalesce(?4, ended), ended_at = iif(?4 IS NULL, ended_at, ?5), owner = iif(?4 IS NULL, owner, NULL)
  WHERE id = ${idOrLatestRun('?1')}`;

/** An exit sends everything that it has no reply for, so a batch may begin with entries that are written. */
let writtenUpTo = 0;

export function writeHistory(db: Connection, { first, entries }: HistoryBatch): void {
  const fresh = entries.slice(Math.max(0, writtenUpTo - first));
  if (fresh.length === 0) return;
  db.write(() => {
    for (const entry of fresh) writeEntry(db, entry);
  });
  writtenUpTo = first + entries.length;
}

function writeEntry(db: Connection, entry: HistoryEntry): void {
  if (entry.type === 'amend') {
    db.run(amendSql, entry.id, entry.timings, entry.details, entry.ended, entry.at);
  } else {
    const { id, kind, parent, vm, name, at, owner, timings, details } = entry;
    const metadata =
      kind === 'run' && vm !== null
        ? withInherited(db, entry.metadataFrom ?? vm, entry.metadata)
        : entry.metadata;
    db.run(recordSql, id, kind, parent, vm, name, at, owner, metadata, timings, details);
  }
}

/** Metadata belongs to the VM, so the run after a wake or a rollback starts with that of the one before. */
function withInherited(db: Connection, vm: string, own: string | null): string | null {
  const [inherited] = db.column<string | null>(`SELECT metadata FROM nodes WHERE id = ${latestRun('?')}`, vm);
  if (!inherited || !own) return inherited ?? own;
  return JSON.stringify({ ...JSON.parse(inherited), ...JSON.parse(own) });
}

/** The leases of the processes that have runs without an ending. */
export function runOwners(db: Connection): string[] {
  return db.column('SELECT DISTINCT owner FROM nodes WHERE owner IS NOT NULL');
}

export function markLost(db: Connection, owners: readonly string[]): void {
  const sql = `UPDATE nodes SET ended = '{"reason":"lost"}', ended_at = ?, owner = NULL WHERE owner = ?`;
  const mark = (): void => {
    for (const owner of owners) db.run(sql, Date.now(), owner);
  };
  db.withReserve(() => db.write(mark));
}

/** Gives the id of the record that a VM's id, a record's id or a kept snapshot's name stands for. */
export function resolveNode(db: Connection, reference: string): string {
  const sql = `SELECT coalesce(${latestRun('?1')}, (SELECT id FROM nodes WHERE id = ?1),
    (SELECT state FROM snapshots WHERE name = ?1)) AS id`;
  const [id] = db.column<string | null>(sql, reference);
  if (id) return id;
  const message = `The lineage has no run, VM or snapshot ${quoted(reference)}. It may have been pruned.`;
  throw new VmforkError('NOT_FOUND', message, { id: reference });
}

export function mergeMetadata(db: Connection, id: string, metadata: Metadata, replace: boolean): void {
  const [old] = replace ? [] : db.column<string | null>('SELECT metadata FROM nodes WHERE id = ?', id);
  const merged = checkMetadata(
    { ...(JSON.parse(old ?? '{}') as Metadata), ...metadata },
    'The merged metadata',
  );
  db.run('UPDATE nodes SET metadata = ? WHERE id = ?', JSON.stringify(merged), id);
}
