// The fleet's snapshots. The bucket has each under its id, and the names that users give are only here.
import { VmforkError } from '../../base/errors.js';
import type { ResultOf } from '../../daemon/client.js';
import type { Queries } from './database.js';

export type SnapshotInfo = ResultOf<'getSnapshot'>;

interface NameRow {
  info: SnapshotInfo;
  name: string | null;
  keptAt: Date | null;
  metadata: SnapshotInfo['metadata'] | null;
}

export interface CheckpointRow {
  id: string;
  host: string;
  needs: string[];
}

const described = 'SELECT o.info, n.name, n.kept_at AS "keptAt", r.metadata';
const named = `${described} FROM vmfork.names n JOIN vmfork.objects o ON o.id = n.object
  LEFT JOIN vmfork.records r ON r.id = o.id`;
/** A lost sandbox keeps what it was last saved as, for as long as its row lasts. */
const used = `SELECT object FROM vmfork.names
  UNION SELECT unnest(needs) FROM vmfork.checkpoints
  UNION SELECT unnest(needs) FROM vmfork.sandboxes WHERE state <> 'ended'
  UNION SELECT saved FROM vmfork.sandboxes WHERE reason = 'lost' AND saved IS NOT NULL`;

/** Comes before the upload, so that one which is cut short is still swept. */
export async function addObject(
  db: Queries,
  host: string,
  info: SnapshotInfo,
  isPortable = false,
): Promise<void> {
  await db.query(
    `WITH added AS (INSERT INTO vmfork.objects VALUES ($1, $2, $4)
        ON CONFLICT (id) DO UPDATE SET unused_since = NULL RETURNING id)
    INSERT INTO vmfork.cached SELECT added.id, hosts.id FROM added, vmfork.hosts WHERE hosts.id = $3
      ON CONFLICT DO NOTHING`,
    ...[info.id, info, host, isPortable],
  );
}

/** Whether it is an image that a host which does not match it can boot again. */
export async function isPortable(db: Queries, id: string): Promise<boolean> {
  return (await db.query('SELECT FROM vmfork.objects WHERE id = $1 AND is_portable', id)).length > 0;
}

/** The snapshot must be in the bucket. */
export async function addName(db: Queries, id: string, name: string, replace = false): Promise<SnapshotInfo> {
  const rows = await db.query(
    `INSERT INTO vmfork.names VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET object = $2, kept_at = now()
      WHERE $3 OR names.object = $2 RETURNING name`,
    ...[name, id, replace],
  );
  if (rows.length === 0) throw nameIsTaken(name);
  return getSnapshot(db, name);
}

/** By name, or by the id of one that has a name or that a lost sandbox was last saved as. */
export async function findSnapshot(db: Queries, word: string): Promise<SnapshotInfo | undefined> {
  const sql = `${named} WHERE n.name = $1 OR n.object = $1 ORDER BY n.object = $1 DESC, n.kept_at DESC LIMIT 1`;
  const [row] = await db.query<NameRow>(sql, word);
  if (row || !word.startsWith('snap-')) return row && toInfo(row);
  const [rescued] = await db.query<{ info: SnapshotInfo }>(
    `SELECT info FROM vmfork.objects
      WHERE id = $1 AND EXISTS (SELECT FROM vmfork.sandboxes WHERE reason = 'lost' AND saved = $1)`,
    word,
  );
  return rescued?.info;
}

export async function getSnapshot(db: Queries, word: string): Promise<SnapshotInfo> {
  const info = await findSnapshot(db, word);
  if (info) return info;
  throw noSuchSnapshot(word);
}

export async function listSnapshots(db: Queries): Promise<SnapshotInfo[]> {
  return (await db.query<NameRow>(`${named} ORDER BY n.kept_at`)).map(toInfo);
}

/** A name, or all names of an id. Gives whether there was any. */
export async function removeNames(db: Queries, word: string): Promise<boolean> {
  const sql = 'DELETE FROM vmfork.names WHERE name = $1 OR object = $1 RETURNING name';
  return (await db.query(sql, word)).length > 0;
}

export async function addCheckpoint(db: Queries, row: CheckpointRow, expiresAt: string): Promise<void> {
  await db.query(
    'INSERT INTO vmfork.checkpoints VALUES ($1, $2, $3, $4)',
    row.id,
    row.host,
    row.needs,
    expiresAt,
  );
}

export async function findCheckpoint(db: Queries, id: string): Promise<CheckpointRow | undefined> {
  if (!id.startsWith('snap-')) return undefined;
  const sql = 'SELECT id, host, needs FROM vmfork.checkpoints WHERE id = $1 AND expires_at > now()';
  return (await db.query<CheckpointRow>(sql, id))[0];
}

export async function removeCheckpoint(db: Queries, id: string): Promise<void> {
  await db.query('DELETE FROM vmfork.checkpoints WHERE id = $1', id);
}

/** Notes since when nothing has used each object, and gives those for which that is longer than `graceMs`. */
export async function findUnused(db: Queries, graceMs: number): Promise<string[]> {
  await db.query(
    `WITH used (id) AS (${used})
    UPDATE vmfork.objects SET unused_since = CASE WHEN unused_since IS NULL THEN now() END
      WHERE (unused_since IS NULL) <> (id IN (SELECT id FROM used))`,
  );
  const sql = `SELECT id FROM vmfork.objects WHERE unused_since <= now() - $1 * interval '1 ms'`;
  return (await db.query<{ id: string }>(sql, graceMs)).map(({ id }) => id);
}

/** Gives false if it is being uploaded again. In a transaction, such an upload waits for the end. */
export async function removeObject(db: Queries, id: string): Promise<boolean> {
  const sql = 'DELETE FROM vmfork.objects WHERE id = $1 AND unused_since IS NOT NULL RETURNING id';
  return (await db.query(sql, id)).length > 0;
}

export function nameIsTaken(name: string): VmforkError {
  const message = `The fleet has a snapshot named ${JSON.stringify(name)} already. Use another name, or replace it.`;
  return new VmforkError('ALREADY_EXISTS', message, { snapshot: name });
}

export function noSuchSnapshot(word: string): VmforkError {
  const message = `The fleet has no snapshot ${JSON.stringify(word)}. If a host's store has it, run "vmfork publish" there.`;
  return new VmforkError('NOT_FOUND', message, { snapshot: word });
}

function toInfo({ info, name, keptAt, metadata }: NameRow): SnapshotInfo {
  return { ...info, name, keptAt: keptAt?.toISOString() ?? null, metadata: metadata ?? info.metadata };
}
