// Names in layers/ and disks/ change only under the database's write lock. That is all that keeps one
// process's gc from removing what another is about to commit.
import {
  closeSync,
  existsSync,
  fsyncSync,
  lstatSync,
  openSync,
  readdirSync,
  renameSync,
  unlinkSync,
} from 'node:fs';
import { basename, dirname, join } from 'node:path';
import { allocatedBytes } from '../file-system.js';
import type { Connection } from './connection.js';

export interface FileRow {
  number: number;
  name: string;
  length: number;
  bytes: number;
  uses: number;
}

export interface Garbage {
  path: string;
  bytes: number;
}

/** What a transaction did. */
export interface Change {
  /** Files that have to go afterwards unless they have a row: freed ones, or new ones after a rollback. */
  touched: string[];
  /** The ids of the states that lost their last holder. */
  dropped: string[];
  freedBytes: number;
}

export type Changed<Result> = Result & Omit<Change, 'touched'>;

const keptFile = /^(layers|disks)\/[0-9a-f]{32}$/;
const slowToFreeBytes = 16 * 2 ** 20;
const maxHeldFiles = 64;

/** Files are removed only once the records that named them are durably gone. */
export function changeFiles<Result extends object>(
  db: Connection,
  work: (change: Change) => Result,
): Changed<Result> {
  const change: Change = { touched: [], dropped: [], freedBytes: 0 };
  try {
    const result = db.write(() => work(change), { durable: true });
    return { ...result, dropped: change.dropped, freedBytes: change.freedBytes };
  } finally {
    try {
      if (change.touched.length > 0) removeUnlisted(db, () => change.touched, false);
    } catch {
      // The records are right, and gc removes the files.
    }
  }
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
  const rows = new Set(filesNamed(db, names).map(({ name }) => name));
  const lacking = [...new Set(names)].filter((name) => !rows.has(name) || !existsSync(join(db.dir, name)));
  const missing = lacking.filter((name) => !existsSync(join(staging, basename(name))));
  if (missing.length > 0) return missing;

  for (const name of lacking) {
    change.touched.push(name);
    renameSync(join(staging, basename(name)), join(db.dir, name));
    const status = lstatSync(join(db.dir, name));
    const sql = 'INSERT INTO files (name, length, bytes, uses) VALUES (?, ?, ?, 0) ON CONFLICT DO NOTHING';
    db.run(sql, name, status.size, Math.min(status.size, allocatedBytes(status)));
  }
  for (const directory of new Set(lacking.map((name) => dirname(name)))) {
    const descriptor = openSync(join(db.dir, directory), 'r');
    try {
      fsyncSync(descriptor);
    } finally {
      closeSync(descriptor);
    }
  }
  return [];
}

export function filesNamed(db: Connection, names: readonly string[]): FileRow[] {
  return db.all('SELECT * FROM files WHERE name IN (SELECT value FROM json_each(?))', JSON.stringify(names));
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
  // A process that died may have committed a removal without flushing it.
  if (!dryRun) db.exec('PRAGMA wal_checkpoint(PASSIVE)');
  const list = (directory: string): string[] =>
    readdirSync(join(db.dir, directory)).map((name) => `${directory}/${name}`);
  return removeUnlisted(db, () => [...list('layers'), ...list('disks')], dryRun);
}

function removeUnlisted(db: Connection, candidates: () => string[], dryRun: boolean): Garbage[] {
  // A large file's blocks are freed when its descriptor closes, which is after the lock is released.
  const held: number[] = [];
  try {
    return db.write(() => {
      const names = [...new Set(candidates())].filter((name) => keptFile.test(name));
      const listed = new Set(filesNamed(db, names).map(({ name }) => name));
      return names.flatMap((name) => {
        const path = join(db.dir, name);
        const status = listed.has(name) ? undefined : lstatSync(path, { throwIfNoEntry: false });
        if (!status?.isFile()) return [];
        const bytes = allocatedBytes(status);
        if (!dryRun) {
          if (bytes > slowToFreeBytes && held.length < maxHeldFiles) held.push(openSync(path, 'r'));
          unlinkSync(path);
        }
        return [{ path, bytes }];
      });
    });
  } finally {
    for (const descriptor of held) closeSync(descriptor);
  }
}
