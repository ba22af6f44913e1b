import { rmSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import Sqlite from 'libsql';
import { hasCode, toVmforkError, VmforkError } from '../../base/errors.js';
import { privateFile } from '../file-system.js';

/** libsql aborts the process on any other type, booleans included. */
export type Parameter = string | number | Buffer | null;

export const lockTimeoutMs = 60_000;
const reserveBytes = 512 * 1024;

/** The store's SQLite database. It blocks, so only the worker thread uses it. */
export class Connection {
  readonly dir: string;
  readonly #sqlite: Sqlite.Database;
  readonly #statements = new Map<string, Sqlite.Statement>();

  constructor(dir: string) {
    this.dir = dir;
    this.#sqlite = new Sqlite(join(dir, 'records', 'store.db'), { timeout: lockTimeoutMs });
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
    return this.#transaction('BEGIN IMMEDIATE', work);
  }

  /** Freeing space takes a little space first, so some is set aside for the day that the disk is full. */
  withReserve<Result>(work: () => Result): Result {
    const reserve = join(this.dir, 'records', 'reserve');
    let result: Result;
    try {
      result = work();
    } catch (error) {
      if (!hasCode(diagnose(error, this.dir), 'DISK_FULL')) throw error;
      rmSync(reserve, { force: true });
      result = work();
    }
    refill(reserve);
    return result;
  }

  close(): void {
    this.#statements.clear();
    this.#sqlite.close();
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

function refill(reserve: string): void {
  try {
    const size = statSync(reserve, { throwIfNoEntry: false })?.size ?? 0;
    if (size >= reserveBytes) return;
    writeFileSync(reserve, Buffer.alloc(reserveBytes - size), { flag: 'a', mode: privateFile });
  } catch {
    // The disk is still full. The next removal tries again.
  }
}

export function damagedStore(dir: string, why: string): VmforkError {
  const message = `The records of the store in ${dir} are damaged: ${why}. Restore it from a copy.`;
  return new VmforkError('STORE_DAMAGED', message, { path: dir });
}

/** Gives SQLite's failures our codes. */
export function diagnose(error: unknown, dir: string): Error {
  const { code = '', message } = error as NodeJS.ErrnoException;
  if (error instanceof SyntaxError || /^SQLITE_(CORRUPT|NOTADB)/.test(code))
    return damagedStore(dir, message);
  if (!code.startsWith('SQLITE_')) return toVmforkError(error);
  const facts = { path: dir, sqliteCode: code };
  if (/^SQLITE_(FULL|IOERR_SHMSIZE)/.test(code)) {
    const text = `The disk that holds the store in ${dir} is full. Delete snapshots, or free other space there.`;
    return new VmforkError('DISK_FULL', text, facts);
  }
  if (code.startsWith('SQLITE_BUSY')) {
    const text = `Another process has locked the store in ${dir} for too long. Check whether it is stopped.`;
    return new VmforkError('TIMEOUT', text, { ...facts, timeoutMs: lockTimeoutMs });
  }
  if (/^SQLITE_(READONLY|PERM)/.test(code)) {
    return new VmforkError('PERMISSION_DENIED', `The store in ${dir} is read-only. Make it writable.`, facts);
  }
  return new VmforkError('SYSTEM_ERROR', `The database of the store in ${dir} failed: ${message}.`, facts);
}
