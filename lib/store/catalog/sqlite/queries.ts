// Reads and prunes the lineage. Every walk is a loop inside SQLite, so depth costs no stack.

import type { Json, Metadata } from '../../values.js';
import { compareValues, type LineageQuery, matchesMetadata, valueAt } from '../filter.js';
import type { Connection, Parameter } from './connection.js';
import { mergeMetadata, resolveNode } from './history.js';

/** JSON arrays of records, small enough for the main thread to parse one in a turn of its event loop. */
export type Pages = string[];

const recordsPerPage = 250;
const rowsPerScan = 2000;

const time = (column: string): string => `strftime('%Y-%m-%dT%H:%M:%fZ', ${column} / 1000.0, 'unixepoch')`;
const asJson = `json_object('id', nodes.id, 'kind', kind, 'parent', parent, 'vm', vm, 'name', name,
  'createdAt', ${time('created_at')}, 'ended', json_set(ended, '$.at', ${time('ended_at')}),
  'kept', json(iif(EXISTS (SELECT 1 FROM snapshots WHERE state = nodes.id), 'true', 'false')),
  'metadata', json(coalesce(metadata, '{}')), 'timings', json(coalesce(timings, '{}')), 'details', json(details))`;

// UNION, unlike UNION ALL, ends even if the records hold a cycle.
const upwards = `WITH RECURSIVE walk (number, parent) AS (SELECT number, parent FROM nodes WHERE id = ?
  UNION SELECT nodes.number, nodes.parent FROM walk JOIN nodes ON nodes.id = walk.parent)
  SELECT number FROM walk`;
const downwards = `WITH RECURSIVE walk (number, id, depth) AS (SELECT number, id, 0 FROM nodes WHERE id = ?1
  UNION ALL SELECT nodes.number, nodes.id, depth + 1 FROM walk JOIN nodes ON nodes.parent = walk.id
  WHERE depth < ?2 AND nodes.id != ?1)
  SELECT number FROM walk`;

function toPages(db: Connection, numbers: readonly number[]): Pages {
  const sql = `SELECT ${asJson} AS record FROM (SELECT key AS position, value AS wanted FROM json_each(?))
    CROSS JOIN nodes ON nodes.number = wanted ORDER BY position`;
  const pages: Pages = [];
  for (let start = 0; start < numbers.length; start += recordsPerPage) {
    pages.push(
      `[${db.column<string>(sql, JSON.stringify(numbers.slice(start, start + recordsPerPage))).join()}]`,
    );
  }
  return pages;
}

const pathToRoot = (db: Connection, reference: string): number[] =>
  db.column(upwards, resolveNode(db, reference));
const subtree = (db: Connection, reference: string, maxDepth = Number.MAX_SAFE_INTEGER): number[] =>
  db.column(downwards, resolveNode(db, reference), maxDepth);

export function getNode(db: Connection, reference: string): Pages {
  return db.read(() => toPages(db, subtree(db, reference, 0)));
}

export function ancestors(db: Connection, reference: string): Pages {
  return db.read(() => toPages(db, pathToRoot(db, reference).slice(1)));
}

/** The record itself comes first, and every other after its parent. */
export function withDescendants(db: Connection, reference: string, maxDepth: number | undefined): Pages {
  return db.read(() => toPages(db, subtree(db, reference, maxDepth)));
}

export function commonAncestor(db: Connection, a: string, b: string): Pages {
  return db.read(() => {
    const aboveA = new Set(pathToRoot(db, a));
    const common = pathToRoot(db, b).find((number) => aboveA.has(number));
    return toPages(db, common === undefined ? [] : [common]);
  });
}

export function roots(db: Connection): Pages {
  const sql = `SELECT number FROM nodes
    WHERE NOT EXISTS (SELECT 1 FROM nodes AS above WHERE above.id = nodes.parent) ORDER BY number`;
  return db.read(() => toPages(db, db.column(sql)));
}

export function findNodes(db: Connection, query: LineageQuery): Pages {
  return db.read(() => toPages(db, select(db, query, 'TRUE')));
}

export function updateNode(db: Connection, reference: string, metadata: Metadata, replace: boolean): Pages {
  const update = (): Pages => {
    const id = resolveNode(db, reference);
    mergeMetadata(db, id, metadata, replace);
    return toPages(db, db.column('SELECT number FROM nodes WHERE id = ?', id));
  };
  return db.write(update, { durable: true });
}

const prunable = `owner IS NULL AND id NOT IN (SELECT id FROM states) AND id NOT IN (
  SELECT id FROM nodes WHERE number IN (
    SELECT max(number) FROM nodes WHERE kind = 'run' AND vm IN (SELECT vm FROM suspended) GROUP BY vm))`;

const listed = '(SELECT value FROM json_each(?))';

/** The ids of the matching records that may be removed, oldest first. */
export function findPrunable(db: Connection, query: LineageQuery): string[] {
  const sql = `SELECT id FROM nodes WHERE number IN ${listed} ORDER BY number`;
  return db.read(() => db.column(sql, JSON.stringify(select(db, query, prunable))));
}

/**
 * Removes those of the records that still match, and gives their number. Their children move up to the
 * nearest ancestor that stays.
 */
export function pruneNodes(db: Connection, query: LineageQuery, ids: readonly string[]): number {
  // Earlier batches have changed the tree, so a record's place in it is not looked at again.
  const unplaced = { ...query, parent: undefined, under: undefined };
  const prune = (): number => {
    const numbers = db.column<number>(`SELECT number FROM nodes WHERE id IN ${listed}`, JSON.stringify(ids));
    const removed = db.all<{ id: string; parent: string | null }>(
      `DELETE FROM nodes WHERE number IN ${listed} RETURNING id, parent`,
      JSON.stringify(select(db, unplaced, prunable, numbers)),
    );
    const parents = new Map(removed.map(({ id, parent }) => [id, parent]));
    const sql = `SELECT DISTINCT parent FROM nodes WHERE parent IN ${listed}`;
    for (const id of db.column<string>(sql, JSON.stringify([...parents.keys()]))) {
      db.run('UPDATE nodes SET parent = ? WHERE parent = ?', survivorAbove(id, parents), id);
    }
    return removed.length;
  };
  return db.withReserve(() => db.write(prune, { durable: true }));
}

/** Shortens the paths that it walks, so that pruning a long chain takes linear time. */
function survivorAbove(id: string, parents: Map<string, string | null>): string | null {
  const walked: string[] = [];
  let current: string | null = id;
  while (current !== null && parents.has(current)) {
    const parent: string | null = parents.get(current) ?? null;
    parents.set(current, null);
    walked.push(current);
    current = parent;
  }
  for (const each of walked) parents.set(each, current);
  return current;
}

/** Metadata is matched here rather than in SQL, where a key would have to become part of a JSON path. */
function select(db: Connection, query: LineageQuery, required: string, among?: number[]): number[] {
  const conditions = [required];
  const parameters: Parameter[] = [];
  const require = (condition: string, value: string | number | boolean | undefined): void => {
    if (value === undefined) return;
    conditions.push(condition);
    parameters.push(typeof value === 'boolean' ? Number(value) : value);
  };
  require(`number IN ${listed}`, among && JSON.stringify(among));
  require('kind = ?', query.kind);
  require('vm = ?', query.vm);
  require('name = ?', query.name);
  require('parent = ?', query.parent && resolveNode(db, query.parent));
  require('(owner IS NOT NULL) = ?', query.running);
  require('EXISTS (SELECT 1 FROM snapshots WHERE state = nodes.id) = ?', query.kept);
  require("ended ->> 'reason' = ?", query.reason);
  require('created_at < ?', query.before);
  require('created_at >= ?', query.since);
  const sql = `SELECT number, metadata FROM nodes WHERE number > ? AND ${conditions.join(' AND ')}
    ORDER BY number LIMIT ${rowsPerScan}`;

  const { orderBy, descending, limit = Number.POSITIVE_INFINITY } = query;
  const below = query.under === undefined ? undefined : new Set(subtree(db, query.under).slice(1));
  const canStopEarly = orderBy === undefined && !descending;
  const found: { number: number; key: Json | undefined }[] = [];
  for (let after: number | undefined = 0; after !== undefined && !(canStopEarly && found.length >= limit); ) {
    const rows: { number: number; metadata: string | null }[] = db.all(sql, after, ...parameters);
    for (const row of rows) {
      const metadata = JSON.parse(row.metadata ?? '{}') as Metadata;
      if (below?.has(row.number) === false || !matchesMetadata(metadata, query.metadata)) continue;
      found.push({
        number: row.number,
        key: orderBy === undefined ? row.number : valueAt(metadata, orderBy),
      });
    }
    after = rows.length === rowsPerScan ? rows.at(-1)?.number : undefined;
  }
  if (!canStopEarly) found.sort((a, b) => compareValues(a.key, b.key, descending));
  return found.slice(0, limit).map(({ number }) => number);
}
