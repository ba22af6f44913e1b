import { randomBytes } from 'node:crypto';
import pg from 'pg';
import { report } from '../../base/diagnostics.js';
import { VmforkError } from '../../base/errors.js';
import { migrations } from './migrations.js';

export interface Queries {
  query<Row>(sql: string, ...values: unknown[]): Promise<Row[]>;
}

export interface DatabaseOptions {
  /** Default: 8. */
  connections?: number;
  /** For a connection, and again for a statement. Default: 10000. */
  timeoutMs?: number;
}

/** Any number will do, as long as every release uses the same. */
const migrationLock = 0x766d666b;
/** The classes of SQLSTATE for a server that is starting, stopping, overloaded, read-only or in a deadlock. */
const passingStates = /^(08|25|40|53|57|58)/;

/** Connections to the fleet's PostgreSQL. After `isUnavailable`, a write may or may not have happened. */
export class Database implements Queries, AsyncDisposable {
  readonly #pool: pg.Pool;

  constructor(url: string, { connections = 8, timeoutMs = 10_000 }: DatabaseOptions = {}) {
    this.#pool = new pg.Pool({
      ...{ connectionString: url, application_name: 'vmfork', max: connections, keepAlive: true },
      ...{ connectionTimeoutMillis: timeoutMs, query_timeout: timeoutMs, statement_timeout: timeoutMs },
      // A host that is cut off must not keep its locks.
      idle_in_transaction_session_timeout: timeoutMs,
    });
    this.#pool.on('error', (error) => report('keeping a connection to the database', explain(error)));
    // The next statement on a connection that is in use gets its failure.
    this.#pool.on('connect', (client) => client.on('error', () => undefined));
  }

  query<Row>(sql: string, ...values: unknown[]): Promise<Row[]> {
    return rowsOf(this.#pool.query(sql, values));
  }

  async transaction<Result>(work: (queries: Queries) => Promise<Result>): Promise<Result> {
    const client = await this.#pool.connect().catch((error) => Promise.reject(explain(error)));
    const queries: Queries = { query: (sql, ...values) => rowsOf(client.query(sql, values)) };
    try {
      await queries.query('BEGIN');
      const result = await work(queries);
      await queries.query('COMMIT');
      client.release();
      return result;
    } catch (error) {
      // Closing the connection rolls back, even if the server no longer answers.
      client.release(true);
      throw error;
    }
  }

  /** A transaction in which hosts that start at once take turns. */
  exclusively(work: (queries: Queries) => Promise<void>): Promise<void> {
    return this.transaction(async (queries) => {
      await queries.query('SELECT pg_advisory_xact_lock($1)', migrationLock);
      await work(queries);
    });
  }

  /** Brings the schema up to date. */
  migrate(): Promise<void> {
    return this.exclusively(async ({ query }) => {
      await query('CREATE SCHEMA IF NOT EXISTS vmfork');
      await query('CREATE TABLE IF NOT EXISTS vmfork.migrations (version integer PRIMARY KEY)');
      const applied = (await query('SELECT FROM vmfork.migrations')).length;
      if (applied > migrations.length) {
        const message = `The database has version ${applied} of the fleet's schema, and this vmfork knows ${migrations.length}. Upgrade vmfork on this host.`;
        throw new VmforkError('UNSUPPORTED_VERSION', message);
      }
      for (const [index, sql] of [...migrations.entries()].slice(applied)) {
        await query(sql);
        await query('INSERT INTO vmfork.migrations VALUES ($1)', index + 1);
      }
    });
  }

  /** 40 hex digits, which the first host to ask makes for all. */
  async secret(name: string): Promise<string> {
    const [row] = await this.query<{ value: string }>(
      `INSERT INTO vmfork.secrets VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET name = $1 RETURNING value`,
      ...[name, randomBytes(20).toString('hex')],
    );
    return row?.value as string;
  }

  async close(): Promise<void> {
    if (!this.#pool.ending) await this.#pool.end();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}

export function unavailable(why: string): VmforkError {
  const message = `The fleet's database is not available (${why}). Try again once it is back.`;
  return new VmforkError('CLOSED', message, { unavailable: 'database' });
}

export function isUnavailable(error: unknown): boolean {
  return error instanceof VmforkError && error.unavailable === 'database';
}

function rowsOf<Row>(result: Promise<pg.QueryResult>): Promise<Row[]> {
  return result.then(
    ({ rows }) => rows,
    (error) => Promise.reject(explain(error)),
  );
}

function explain(error: Error): Error {
  if (!(error instanceof pg.DatabaseError) || passingStates.test(error.code ?? ''))
    return unavailable(error.message || String((error as NodeJS.ErrnoException).code));
  if (error.constraint === 'has_room')
    return new VmforkError('RESOURCE_LIMIT', 'The host has reached its --capacity. Kill some sandboxes.');
  if (error.constraint === 'name_is_free') {
    const message = `There is already a VM of that name. Use another name, or kill that one. ${error.detail}`;
    return new VmforkError('ALREADY_EXISTS', message);
  }
  if (error.code?.startsWith('22'))
    return new TypeError(`The fleet's database cannot hold a value (${error.message}). Change that value.`);
  const message = `The fleet's database refused a request (${error.message}). Check --database, and its user's rights.`;
  return new VmforkError(
    /^(28|42501)/.test(error.code ?? '') ? 'PERMISSION_DENIED' : 'SYSTEM_ERROR',
    message,
  );
}
