import { statSync } from 'node:fs';
import { join } from 'node:path';
import Sqlite from 'libsql';
import { report } from '../../../base/diagnostics.js';
import { hasCode } from '../../../base/errors.js';
import { refillReserve, releaseReserve } from '../../blobs/reserve.js';
import { databaseFile } from '../../layout.js';
import { diagnose, fullDisk, isLocked, tryWriting } from './failures.js';
import { indexCanLackRoom } from './wal-index.js';

/** libsql aborts the process on any other type, booleans included. */
export type Parameter = string | number | Buffer | null;

/** Short, since the caller's signal is heard only between two attempts. */
const lockAttemptMs = 25;
const maxWalBytes = 2 ** 20;
/** Another process can take the reserve's room before this one has used it. */
const attemptsOnReserve = 3;

/** The store's SQLite database. It blocks, so only workers use it. */
export class Connection {
  readonly dir: string;
  readonly walPath: string;
  readonly #sqlite: Sqlite.Database;
  readonly #indexCanLackRoom: boolean;
  readonly #statements = new Map<string, Sqlite.Statement>();
  #lockHolder: Sqlite.Database | undefined;

  constructor(dir: string) {
    this.dir = dir;
    this.walPath = join(dir, `${databaseFile}-wal`);
    this.#indexCanLackRoom = indexCanLackRoom(dir);
    this.#sqlite = this.#connect();
  }

  exec(sql: string): void {
    this.#sqlite.exec(sql);
  }

  all<Row>(sql: string, ...parameters: Parameter[]): Row[] {
    return this.#prepare(sql).all(parameters) as Row[];
  }

  /** Steps to the end like `all`, because a statement that stops early keeps its read lock. */
  first<Row>(sql: string, ...parameters: Parameter[]): Row | undefined {
    return this.all<Row>(sql, ...parameters)[0];
  }

  /** The values of a query's one column. */
  column<Value>(sql: string, ...parameters: Parameter[]): Value[] {
    return this.all<Record<string, Value>>(sql, ...parameters).flatMap((row) => Object.values(row));
  }

  /** Gives the number of rows that changed. */
  run(sql: string, ...parameters: Parameter[]): number {
    return this.#prepare(sql).run(parameters).changes;
  }

  /** Every query inside sees one instant. */
  read<Result>(work: () => Result): Result {
    return this.#transaction('BEGIN', work);
  }

  /** Holds the lock that all processes share. The result survives a kill; with `durable`, power loss too. */
  write<Result>(work: () => Result, { durable = false } = {}): Result {
    this.exec(`PRAGMA synchronous = ${durable ? 'FULL' : 'NORMAL'}`);
    const result = this.#transaction('BEGIN IMMEDIATE', () => this.#withRoomToCommit(work));
    if ((statSync(this.walPath, { throwIfNoEntry: false })?.size ?? 0) > maxWalBytes) this.#tryCheckpoint();
    return result;
  }

  /** The first read touches new pages of the WAL's index, and any commit may. */
  requireRoomForIndex(): void {
    if (this.#indexCanLackRoom && hasCode(tryWriting(this.dir), 'DISK_FULL')) throw fullDisk(this.dir);
  }

  /** For work that frees space, or that the way there leads through. */
  withReserve<Result>(work: () => Result): Result {
    try {
      for (let attempt = 0; ; attempt++) {
        try {
          return work();
        } catch (error) {
          if (attempt === attemptsOnReserve || !hasCode(diagnose(error, this.dir), 'DISK_FULL')) throw error;
          releaseReserve(this.dir);
          // The next write then starts the WAL again, in blocks that it already has.
          if (attempt > 0) this.#tryCheckpoint();
        }
      }
    } finally {
      refillReserve(this.dir);
    }
  }

  close(): void {
    this.#statements.clear();
    this.#lockHolder?.close();
    this.#sqlite.close();
  }

  #connect(): Sqlite.Database {
    const sqlite = new Sqlite(join(this.dir, databaseFile), { timeout: lockAttemptMs });
    sqlite.exec(`PRAGMA wal_autocheckpoint = 0; PRAGMA journal_size_limit = ${maxWalBytes}`);
    return sqlite;
  }

  /** Work that only holds the lock needs no room. */
  #withRoomToCommit<Result>(work: () => Result): Result {
    const countChanges = (): number | undefined => this.column<number>('SELECT total_changes()')[0];
    const before = countChanges();
    const result = work();
    if (countChanges() !== before) this.requireRoomForIndex();
    return result;
  }

  #tryCheckpoint(): void {
    try {
      this.#checkpoint();
    } catch (error) {
      // Every commit stands, and a later write tries again.
      if (!isLocked(error)) report("checkpointing the store's records", diagnose(error, this.dir));
    }
  }

  /**
   * SQLite before 3.51.3 loses commits if a writer restarts the WAL during a checkpoint (sqlite.org/wal.html,
   * "The WAL-Reset Bug"). So a second connection holds the write lock meanwhile. The modes that take the lock
   * themselves would not do, since they go on without it when it is busy.
   */
  #checkpoint(): void {
    this.#lockHolder ??= this.#connect();
    this.#lockHolder.exec('BEGIN IMMEDIATE');
    try {
      this.all('PRAGMA wal_checkpoint(PASSIVE)');
    } finally {
      this.#lockHolder.exec('ROLLBACK');
    }
  }

  #prepare(sql: string): Sqlite.Statement {
    const statement = this.#statements.get(sql) ?? this.#sqlite.prepare(sql);
    this.#statements.set(sql, statement);
    return statement;
  }

  #transaction<Result>(begin: string, work: () => Result): Result {
    this.exec(begin);
    try {
      const result = work();
      this.exec('COMMIT');
      return result;
    } catch (error) {
      if (this.#sqlite.inTransaction) this.exec('ROLLBACK');
      throw error;
    }
  }
}
