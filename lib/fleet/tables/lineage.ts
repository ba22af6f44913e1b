// The fleet's lineage. Runs are recorded with the claims in sandboxes.ts.
import { VmforkError } from '../../base/errors.js';
import type { ResultOf } from '../../daemon/client.js';
import type { LineageFilter, Metadata } from '../../index.js';
import { type LineageQuery, toQuery } from '../../store/catalog/filter.js';
import type { Queries } from './database.js';

type LineageRecord = ResultOf<'getRecord'>;

interface RecordRow extends Omit<LineageRecord, 'createdAt' | 'ended'> {
  createdAt: Date;
  endedAt: Date | null;
  reason: string | null;
  error: string | null;
}

export interface SnapshotRecord {
  id: string;
  /** The run that it was taken from. */
  parent: string | null;
  metadata?: Metadata;
  timings?: Record<string, number>;
}

/** Adds a value to the statement's, and gives its placeholder. */
type Bind = (value: unknown) => string;

const isKept = 'EXISTS (SELECT FROM vmfork.names WHERE object = r.id)';
const nameOf =
  'coalesce(r.name, (SELECT name FROM vmfork.names WHERE object = r.id ORDER BY kept_at DESC LIMIT 1))';
const columns = `r.id, r.kind, r.parent, r.vm, ${nameOf} AS name, r.created_at AS "createdAt", r.ended_at AS "endedAt",
  r.reason, r.error, ${isKept} AS kept, r.metadata, r.timings, r.details`;
const operators = { gt: '>', gte: '>=', lt: '<', lte: '<=' } as const;

/** For one that has a record, it only merges the metadata. */
export async function recordSnapshot(db: Queries, record: SnapshotRecord): Promise<void> {
  const { id, parent, metadata = {}, timings = {} } = record;
  await db.query(
    `INSERT INTO vmfork.records (id, kind, parent, vm, metadata, timings) VALUES ($1, 'snapshot', $2, NULL, $3, $4)
      ON CONFLICT (id) DO UPDATE SET metadata = records.metadata || $3`,
    ...[id, parent, metadata, timings],
  );
}

/** By its id, a VM's id for its latest run, or a snapshot's name. */
export async function getRecord(db: Queries, word: string): Promise<LineageRecord> {
  const [record] = await select(
    db,
    `SELECT ${columns} FROM vmfork.records r WHERE r.id = coalesce(
      (SELECT id FROM vmfork.records WHERE id = $1),
      (SELECT id FROM vmfork.records WHERE vm = $1 ORDER BY number DESC LIMIT 1),
      (SELECT object FROM vmfork.names WHERE name = $1))`,
    word,
  );
  if (record) return record;
  throw new VmforkError('NOT_FOUND', `The fleet's lineage has no ${JSON.stringify(word)}. Check the id.`);
}

export async function updateRecord(
  db: Queries,
  word: string,
  metadata: Metadata,
  replace = false,
): Promise<LineageRecord> {
  const { id } = await getRecord(db, word);
  const sql = `UPDATE vmfork.records r SET metadata = CASE WHEN $3 THEN $2::jsonb ELSE metadata || $2 END
    WHERE id = $1 RETURNING ${columns}`;
  return (await select(db, sql, id, metadata, replace))[0] ?? getRecord(db, word);
}

export async function ancestors(db: Queries, word: string): Promise<LineageRecord[]> {
  const sql = `WITH RECURSIVE up (id, depth) AS (
      SELECT $1::text, 1 UNION ALL SELECT parent, depth + 1 FROM up JOIN vmfork.records USING (id))
    SELECT ${columns} FROM up JOIN vmfork.records r USING (id) ORDER BY depth`;
  return select(db, sql, (await getRecord(db, word)).parent);
}

export async function descendants(db: Queries, word: string, maxDepth?: number): Promise<LineageRecord[]> {
  const sql = `${below('$1', '$2')} SELECT ${columns} FROM down JOIN vmfork.records r USING (id)
    WHERE depth > 0 ORDER BY depth, number`;
  return select(db, sql, (await getRecord(db, word)).id, maxDepth);
}

export async function findRecords(db: Queries, filter: LineageFilter): Promise<LineageRecord[]> {
  const query = toQuery(filter);
  const values: unknown[] = [];
  const bind: Bind = (value) => `$${values.push(value)}`;
  const tests = query.metadata.flatMap(([key, test]) => compare(bind, key, test));
  const equal = (column: string, value: unknown): void => {
    if (value !== undefined) tests.push(`${column} = ${bind(value)}`);
  };
  equal('r.kind', query.kind);
  equal('r.reason', query.reason);
  equal(nameOf, query.name);
  equal(isKept, query.kept);
  equal(`(r.kind = 'run' AND r.ended_at IS NULL)`, query.running);
  equal('r.parent', query.parent && (await getRecord(db, query.parent)).id);
  equal('r.vm', query.vm);
  if (query.before !== undefined) tests.push(`r.created_at < ${bind(new Date(query.before))}`);
  if (query.since !== undefined) tests.push(`r.created_at >= ${bind(new Date(query.since))}`);
  if (query.under) {
    const root = bind((await getRecord(db, query.under)).id);
    tests.push(`r.id IN (${below(root, 'NULL')} SELECT id FROM down WHERE depth > 0)`);
  }
  const sql = `SELECT ${columns} FROM vmfork.records r WHERE ${['true', ...tests].join(' AND ')}
    ORDER BY ${orderOf(bind, query)} LIMIT ${bind(query.limit)}`;
  return select(db, sql, ...values);
}

function below(root: string, maxDepth: string): string {
  return `WITH RECURSIVE down (id, depth) AS (SELECT ${root}::text, 0 UNION ALL
    SELECT c.id, depth + 1 FROM down JOIN vmfork.records c ON c.parent = down.id
      WHERE ${maxDepth}::bigint IS NULL OR depth < ${maxDepth})`;
}

/** As in a store, numbers are compared only with numbers, and text only with text. */
function compare(bind: Bind, key: string, test: LineageQuery['metadata'][number][1]): string[] {
  const value = (): string => `(r.metadata -> ${bind(key)}::text)`;
  const json = (given: unknown): string => `${bind(JSON.stringify(given))}::jsonb`;
  const tests: string[] = [];
  if (test.exists !== undefined) tests.push(`(${value()} IS NOT NULL) = ${bind(test.exists)}`);
  if (test.eq !== undefined) tests.push(`${value()} = ${json(test.eq)}`);
  if (test.ne !== undefined) tests.push(`${value()} IS DISTINCT FROM ${json(test.ne)}`);
  if (test.in !== undefined) tests.push(`${value()} IN (SELECT jsonb_array_elements(${json(test.in)}))`);
  for (const [name, operator] of Object.entries(operators)) {
    const bound = test[name as keyof typeof operators];
    if (typeof bound === 'number') tests.push(`${numberIn(value())} ${operator} ${json(bound)}`);
    if (typeof bound === 'string') tests.push(`${textIn(value())} ${operator} ${bind(bound)}`);
  }
  return tests;
}

/** In either direction numbers come first, then text, then all that has no order. */
function orderOf(bind: Bind, { orderBy, descending }: LineageQuery): string {
  const direction = descending ? 'DESC NULLS LAST' : 'ASC';
  if (orderBy === undefined) return `r.number ${direction}`;
  const value = `(r.metadata -> ${bind(orderBy)}::text)`;
  return `${numberIn(value)} ${direction}, ${textIn(value)} ${direction}, r.number`;
}

function numberIn(value: string): string {
  return `(CASE jsonb_typeof(${value}) WHEN 'number' THEN ${value} END)`;
}

function textIn(value: string): string {
  return `(CASE jsonb_typeof(${value}) WHEN 'string' THEN ${value} #>> '{}' END) COLLATE "C"`;
}

async function select(db: Queries, sql: string, ...values: unknown[]): Promise<LineageRecord[]> {
  return (await db.query<RecordRow>(sql, ...values)).map(
    ({ createdAt, endedAt, reason, error, ...rest }) => ({
      ...rest,
      createdAt: createdAt.toISOString(),
      ended: endedAt && { at: endedAt.toISOString(), reason: reason as string, error: error ?? undefined },
    }),
  );
}
