// Who owns each sandbox. A row gets an owner only when it is new or paused, and only that owner can pause it.
// So no failure of a host, a network or a clock can give a sandbox two.
import { VmforkError } from '../../base/errors.js';
import { newId } from '../../base/ids.js';
import type { VmEntry } from '../../daemon/inventory.js';
import type { Terms } from '../../daemon/terms.js';
import type { Metadata } from '../../index.js';
import type { Queries } from './database.js';

export type Facts = Terms & { simulated?: boolean };

export interface SandboxRow {
  id: string;
  name: string | null;
  state: 'starting' | 'running' | 'paused' | 'ended';
  host: string | null;
  /** Counts its owners. */
  epoch: number;
  memoryMiB: number;
  origin: string;
  /** The snapshot that it first started from. */
  source: string | null;
  /** The snapshot of its latest pause. */
  saved: string | null;
  /** The snapshots in the bucket from which it may still load. */
  needs: string[];
  /** Its latest record in the lineage. */
  run: string;
  facts: Facts;
  createdAt: Date;
  endedAt: Date | null;
  reason: string | null;
  error: string | null;
  /** Of each of its runs, oldest first. */
  metadata: Metadata[] | null;
}

export interface Newcomer {
  id: string;
  name?: string;
  metadata?: Metadata;
}

export type Common = Pick<SandboxRow, 'memoryMiB' | 'origin' | 'source' | 'needs' | 'facts'>;
export type Ownership = Pick<SandboxRow, 'host' | 'id' | 'epoch'>;

const columns = `s.id, s.name, s.state, s.host, s.epoch, s.memory_mib AS "memoryMiB", s.origin, s.source, s.saved,
  s.needs, s.run, s.facts, s.created_at AS "createdAt", s.ended_at AS "endedAt", s.reason, s.error,
  (SELECT jsonb_agg(r.metadata ORDER BY r.number) FROM vmfork.records r WHERE r.vm = s.id) AS metadata`;
/** Every write locks the host's row first, as declaring it dead does. One of the two is then wholly earlier. */
const readyHost = `me AS (SELECT id FROM vmfork.hosts WHERE id = $1 AND state = 'ready' FOR NO KEY UPDATE)`;
const livingHost = `me AS (SELECT id FROM vmfork.hosts WHERE id = $1 AND state <> 'dead' FOR NO KEY UPDATE)`;
const isMine = 'host = (SELECT id FROM me) AND id = $2 AND epoch = $3';

/** Reserves their memory and names, and records their runs: for all, or for none. */
export async function claimNew(
  db: Queries,
  host: string,
  newcomers: readonly Newcomer[],
  { memoryMiB, origin, source, needs, facts }: Common,
): Promise<SandboxRow[]> {
  const given = newcomers.map(({ id, name, metadata = {} }) => ({ id, name, metadata, run: newId('run') }));
  const rows = await db.query<SandboxRow>(
    `WITH ${readyHost},
      given AS (SELECT g.* FROM me, jsonb_to_recordset($2) AS g (id text, name text, metadata jsonb, run text)),
      runs AS (INSERT INTO vmfork.records (id, kind, parent, vm, name, metadata, details)
        SELECT run, 'run', $5, id, name, metadata, jsonb_build_object('host', $1::text) FROM given),
      cache AS (INSERT INTO vmfork.cached SELECT objects.id, me.id FROM me, vmfork.objects
        WHERE objects.id = $5 ON CONFLICT DO NOTHING)
    INSERT INTO vmfork.sandboxes AS s (id, name, state, host, memory_mib, origin, source, needs, run, facts)
      SELECT id, name, 'starting', $1, $3, $4, $5, $6, run, $7 FROM given RETURNING ${columns}`,
    ...[host, JSON.stringify(given), memoryMiB, origin, source, needs, facts],
  );
  if (rows.length === 0) throw takesNoMore();
  const byId = new Map(rows.map((row) => [row.id, row]));
  return given.map(({ id, metadata }) => ({ ...(byId.get(id) as SandboxRow), metadata: [metadata] }));
}

/** Gives nothing unless it is paused. It commits before the guest runs, so no state is ever woken twice. */
export async function claimPaused(db: Queries, host: string, id: string): Promise<SandboxRow | undefined> {
  const [row] = await db.query<SandboxRow>(
    `WITH ${readyHost},
      claimed AS (UPDATE vmfork.sandboxes s SET state = 'running', host = $1, epoch = epoch + 1, run = $3
        WHERE id = $2 AND state = 'paused' AND EXISTS (SELECT FROM me) RETURNING ${columns}),
      runs AS (INSERT INTO vmfork.records (id, kind, parent, vm, name, details)
        SELECT run, 'run', saved, id, name, jsonb_build_object('host', $1::text) FROM claimed)
    SELECT claimed.* FROM me LEFT JOIN claimed ON true`,
    ...[host, id, newId('run')],
  );
  if (!row) throw takesNoMore();
  return row.id === null ? undefined : row;
}

/** For the children of one start, which now run. */
export async function markStarted(
  db: Queries,
  host: string,
  ids: readonly string[],
  { source, facts }: Pick<Common, 'source' | 'facts'>,
): Promise<void> {
  await db.query(
    `WITH ${livingHost},
      started AS (UPDATE vmfork.sandboxes SET state = 'running', source = $3, facts = $4
        WHERE host = (SELECT id FROM me) AND id = ANY ($2) AND state = 'starting' RETURNING run)
    UPDATE vmfork.records SET parent = $3 WHERE id IN (SELECT run FROM started)`,
    ...[host, ids, source, facts],
  );
}

/** Gives false if that host no longer owns it, as do the next. */
export function setFacts(db: Queries, owner: Ownership, facts: Facts, needs: string[]): Promise<boolean> {
  return change(db, owner, 'facts = $4, needs = $5', facts, needs);
}

/** `saved` must be in the bucket, and the sandbox must have stopped for good on this host. */
export function release(db: Queries, owner: Ownership, saved: string, facts: Facts): Promise<boolean> {
  return change(
    db,
    owner,
    `state = 'paused', host = NULL, saved = $4, needs = ARRAY[$4], facts = $5`,
    saved,
    facts,
  );
}

export function end(db: Queries, owner: Ownership, reason: string, error?: string): Promise<boolean> {
  const sql = `state = 'ended', host = NULL, ended_at = now(), reason = $4, error = $5`;
  return change(db, owner, sql, reason, error?.replaceAll('\0', ''));
}

/** After a rollback. */
export async function beginRun(db: Queries, owner: Ownership, run: string, parent: string): Promise<void> {
  await db.query(
    `WITH ${livingHost},
      changed AS (UPDATE vmfork.sandboxes SET run = $4 WHERE ${isMine} AND run <> $4 RETURNING id, name),
      earlier AS (UPDATE vmfork.records SET ended_at = now(), reason = 'rolled-back'
        WHERE vm IN (SELECT id FROM changed) AND ended_at IS NULL)
    INSERT INTO vmfork.records (id, kind, parent, vm, name, details)
      SELECT $4, 'run', $5, id, name, jsonb_build_object('host', $1::text) FROM changed`,
    ...[owner.host, owner.id, owner.epoch, run, parent],
  );
}

/** Undoes a claim whose VM did not start: a new row goes, and any other is paused again. */
export async function unclaim(db: Queries, { host, id, epoch }: Ownership): Promise<void> {
  await db.query(
    `WITH ${livingHost},
      fresh AS (DELETE FROM vmfork.sandboxes WHERE ${isMine} AND saved IS NULL RETURNING run),
      woken AS (UPDATE vmfork.sandboxes SET state = 'paused', host = NULL
        WHERE ${isMine} AND saved IS NOT NULL RETURNING run)
    DELETE FROM vmfork.records WHERE id IN (SELECT run FROM fresh UNION SELECT run FROM woken)`,
    ...[host, id, epoch],
  );
}

export function ownedBy(db: Queries, host: string): Promise<Ownership[]> {
  return db.query('SELECT host, id, epoch FROM vmfork.sandboxes WHERE host = $1', host);
}

/** Gives false if the row has changed since it was read. */
export async function changePaused(db: Queries, row: SandboxRow, facts: Facts): Promise<boolean> {
  const sql = `UPDATE vmfork.sandboxes SET facts = $3 WHERE id = $1 AND state = 'paused' AND facts = $2 RETURNING id`;
  return (await db.query(sql, row.id, row.facts, facts)).length > 0;
}

/** Gives false unless it was paused. */
export async function discard(db: Queries, id: string): Promise<boolean> {
  const sql = `UPDATE vmfork.sandboxes SET state = 'ended', ended_at = now(), reason = 'killed'
    WHERE id = $1 AND state = 'paused' RETURNING id`;
  return (await db.query(sql, id)).length > 0;
}

/** Acts on the deadlines of sandboxes that no host runs. */
export async function expirePaused(db: Queries, now: Date): Promise<void> {
  const due = `state = 'paused' AND (facts->>'expiresAt') COLLATE "C" <= $1`;
  await db.query(
    `WITH stayed AS (UPDATE vmfork.sandboxes SET facts = facts - 'expiresAt' - 'interrupted'
        WHERE ${due} AND facts->>'onExpiry' = 'suspend')
    UPDATE vmfork.sandboxes SET state = 'ended', ended_at = now(), reason = 'killed'
      WHERE ${due} AND facts->>'onExpiry' IS DISTINCT FROM 'suspend'`,
    now.toISOString(),
  );
}

export async function getSandbox(db: Queries, id: string): Promise<SandboxRow | undefined> {
  return (await db.query<SandboxRow>(`SELECT ${columns} FROM vmfork.sandboxes s WHERE id = $1`, id))[0];
}

/** Oldest first. One that is starting is left out. */
export function listSandboxes(db: Queries, withEnded: boolean): Promise<SandboxRow[]> {
  return db.query(
    `SELECT ${columns} FROM vmfork.sandboxes s WHERE state <> 'starting' AND ($1 OR state <> 'ended')
      ORDER BY created_at, name`,
    withEnded,
  );
}

export async function idOfName(db: Queries, name: string): Promise<string | undefined> {
  const sql = `SELECT id FROM vmfork.sandboxes WHERE name = $1 AND state <> 'ended'`;
  return (await db.query<{ id: string }>(sql, name))[0]?.id;
}

/** The names in use that are the stem, a hyphen and more. */
export async function namesUnder(db: Queries, stem: string): Promise<string[]> {
  const sql = `SELECT name FROM vmfork.sandboxes WHERE name >= $1 AND name < $2 AND state <> 'ended'`;
  return (await db.query<{ name: string }>(sql, `${stem}-`, `${stem}.`)).map(({ name }) => name);
}

export function metadataOf({ metadata }: SandboxRow): Metadata {
  return Object.fromEntries((metadata ?? []).flatMap((each) => Object.entries(each)));
}

export function toEntry(row: SandboxRow): VmEntry {
  const { id, name, memoryMiB, source, facts, endedAt, reason, error } = row;
  const common = {
    id,
    name,
    createdAt: row.createdAt.toISOString(),
    from: source,
    metadata: metadataOf(row),
  };
  if (endedAt)
    return { ...common, state: reason as string, endedAt: endedAt.toISOString(), error: error ?? undefined };
  const state = row.state === 'paused' ? 'suspended' : 'running';
  return { ...common, ...facts, memoryMiB, state, host: row.host ?? undefined };
}

async function change(
  db: Queries,
  { host, id, epoch }: Ownership,
  assignments: string,
  ...values: unknown[]
): Promise<boolean> {
  const sql = `WITH ${livingHost} UPDATE vmfork.sandboxes SET ${assignments} WHERE ${isMine} RETURNING id`;
  return (await db.query(sql, host, id, epoch, ...values)).length > 0;
}

function takesNoMore(): VmforkError {
  const message = 'The host is draining, or has lost its lease. Try again, and another will be chosen.';
  return new VmforkError('RESOURCE_LIMIT', message);
}
