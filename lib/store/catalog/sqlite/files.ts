// Names in layers/ and disks/ change only under the database's write lock. That is all that keeps one
// process's gc from removing what another is about to commit.
import { report } from '../../../base/diagnostics.js';
import { BlobRemover, hasBlob, isStaged, listBlobs, publishBlobs, syncNow } from '../../blobs/published.js';
import type { Garbage } from '../../file-system.js';
import type { Changed } from '../records.js';
import type { Connection } from './connection.js';
import { diagnose, isLocked } from './failures.js';

export interface FileRow {
  number: number;
  name: string;
  length: number;
  bytes: number;
  uses: number;
  checksum: number | null;
}

/** What a transaction did. */
export type Change = Changed<{
  /** Files that have to go afterwards unless they have a row: freed ones, or new ones after a rollback. */
  touched: string[];
}>;

/** `unremoved` are freed files that still wait for the lock. */
export type FilesChanged<Result> = Changed<Result & { unremoved: string[] }>;

/** Files are removed only once the records that named them are durably gone. */
export function changeFiles<Result extends object>(
  db: Connection,
  work: (change: Change) => Result,
): FilesChanged<Result> {
  const change: Change = { touched: [], dropped: [], freedBytes: 0 };
  let result: Result;
  let unremoved: string[] = [];
  try {
    result = db.write(() => work(change), { durable: true });
  } finally {
    try {
      if (change.touched.length > 0) removeUnlisted(db, change.touched);
    } catch (error) {
      if (isLocked(error)) unremoved = change.touched;
      else report('removing freed files, which are left to gc', diagnose(error, db.dir));
    }
  }
  return { ...result, dropped: change.dropped, freedBytes: change.freedBytes, unremoved };
}

/**
 * Moves files that the store lacks in from `staging`, where they have been flushed. If some are not there
 * either, nothing happens and their names are returned.
 */
export function adoptFiles(
  db: Connection,
  names: readonly string[],
  staging: string,
  change: Change,
): string[] {
  const rows = numbersByName(db, names);
  const lacking = [...new Set(names)].filter((name) => !rows.has(name) || !hasBlob(db.dir, name));
  const missing = lacking.filter((name) => !isStaged(staging, name));
  if (missing.length > 0) return missing;

  change.touched.push(...lacking);
  const sql = 'INSERT INTO files (name, length, bytes, uses) VALUES (?, ?, ?, 0) ON CONFLICT DO NOTHING';
  for (const { name, length, bytes } of publishBlobs(db.dir, staging, lacking))
    db.run(sql, name, length, bytes);
  return [];
}

export function filesNamed(db: Connection, names: readonly string[]): FileRow[] {
  return db.all('SELECT * FROM files WHERE name IN (SELECT value FROM json_each(?))', JSON.stringify(names));
}

/** Of those that have a row. They come as one value, since the driver is slow to hand over many rows. */
export function numbersByName(db: Connection, names: readonly string[]): Map<string, number> {
  const sql = `SELECT json_group_array(json_array(name, number)) FROM files
    WHERE name IN (SELECT value FROM json_each(?))`;
  const [pairs] = db.column<string>(sql, JSON.stringify(names));
  return new Map(JSON.parse(pairs as string));
}

export function filesNumbered(db: Connection, numbers: readonly number[]): FileRow[] {
  return db.all(
    'SELECT * FROM files WHERE number IN (SELECT value FROM json_each(?))',
    JSON.stringify(numbers),
  );
}

/** Counts one more use of each file, or one fewer. */
export function countUses(db: Connection, numbers: readonly number[], step: 1 | -1, change: Change): void {
  const among = 'number IN (SELECT value FROM json_each(?))';
  const list = JSON.stringify(numbers);
  db.run(`UPDATE files SET uses = uses + ? WHERE ${among}`, step, list);
  if (step > 0) return;
  for (const file of db.all<FileRow>(`DELETE FROM files WHERE uses = 0 AND ${among} RETURNING *`, list)) {
    change.touched.push(file.name);
    change.freedBytes += file.bytes;
  }
}

/** Removes the layers and disks that no record names, which a process that died can leave. */
export function removeOrphans(db: Connection, dryRun: boolean): Garbage[] {
  using remover = new BlobRemover(db.dir, dryRun);
  return db.write(() => {
    // A process that died may have committed a removal without flushing it.
    if (!dryRun) syncNow(db.walPath);
    return remover.remove(unlisted(db, listBlobs(db.dir)));
  });
}

export function removeUnlisted(db: Connection, names: readonly string[]): void {
  using remover = new BlobRemover(db.dir, false);
  db.write(() => remover.remove(unlisted(db, names)));
}

function unlisted(db: Connection, names: readonly string[]): string[] {
  const listed = numbersByName(db, names);
  return [...new Set(names)].filter((name) => !listed.has(name));
}
