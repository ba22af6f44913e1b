// Membership and placement. Every time here is the database's.
import type { Origin } from '../../index.js';
import type { Queries } from './database.js';

export interface Member {
  id: string;
  name: string;
  address: string;
  port: number;
  version: string;
  origin: string;
  capacityMiB: number;
  availableMiB: number;
}

export interface HostRow extends Member {
  state: 'ready' | 'draining' | 'dead';
  reservedMiB: number;
  sandboxes: number;
  hasLease: boolean;
}

export interface Demand {
  origin: string;
  memoryMiB: number;
  snapshot: string;
  /** The snapshots whose layers it shares. */
  ancestors?: readonly string[];
  /** The host of a fork's parent, which comes first. */
  beside?: string;
}

/** Enough to keep a quiet fleet on warm caches, and too little for one template to crowd one host. */
const cacheBonus = 1.25;

/** Hosts with the same text can run each other's snapshots. Kernels count as the same within a series. */
export function originKey({ firecracker, cpu, kernel }: Origin): string {
  return `${cpu}, Firecracker ${firecracker}, Linux ${/^\d+\.\d+/.exec(kernel)?.[0] ?? kernel}`;
}

export async function join(db: Queries, member: Member, leaseMs: number): Promise<void> {
  const { id, name, address, port, version, origin, capacityMiB, availableMiB } = member;
  await db.query(
    `INSERT INTO vmfork.hosts (id, name, address, port, version, origin, capacity_mib, available_mib, lease_ends)
      VALUES ($1, $2, $3, $4, $5, $6, $7, $8, now() + $9 * interval '1 ms')`,
    ...[id, name, address, port, version, origin, capacityMiB, availableMiB, leaseMs],
  );
}

/** Gives false once the host has been declared dead. A lease that has merely run out is renewed. */
export async function renew(
  db: Queries,
  id: string,
  availableMiB: number,
  leaseMs: number,
): Promise<boolean> {
  const rows = await db.query(
    `UPDATE vmfork.hosts SET available_mib = $2, lease_ends = now() + $3 * interval '1 ms'
      WHERE id = $1 AND state <> 'dead' RETURNING id`,
    ...[id, availableMiB, leaseMs],
  );
  return rows.length > 0;
}

/** A dead host stays so. Making it dead loses its running sandboxes. */
export async function setState(db: Queries, id: string, state: HostRow['state']): Promise<void> {
  await db.query(`UPDATE vmfork.hosts SET state = $2 WHERE id = $1 AND state <> 'dead'`, id, state);
}

/** Gives the names of the hosts that it declared dead. */
export async function declareExpiredDead(db: Queries): Promise<string[]> {
  const rows = await db.query<{ name: string }>(
    `UPDATE vmfork.hosts SET state = 'dead' WHERE id IN (
      SELECT id FROM vmfork.hosts WHERE state <> 'dead' AND lease_ends < now() FOR NO KEY UPDATE SKIP LOCKED
    ) RETURNING name`,
  );
  return rows.map(({ name }) => name);
}

export function listHosts(db: Queries, withDead = false): Promise<HostRow[]> {
  return db.query(
    `SELECT id, name, address, port, version, origin, state, sandboxes, capacity_mib AS "capacityMiB",
        available_mib AS "availableMiB", reserved_mib AS "reservedMiB", lease_ends > now() AS "hasLease"
      FROM vmfork.hosts WHERE $1 OR state <> 'dead' ORDER BY name, joined_at`,
    withDead,
  );
}

/**
 * The best host for a sandbox, and for how many it has room. It reserves nothing: the host's own claim does,
 * and may fail. Available memory is scaled by the unreserved share, since a new VM has yet to touch its own.
 * A host that would first have to boot the image again comes last.
 */
export async function choose(
  db: Queries,
  { origin, memoryMiB, snapshot, ancestors = [], beside = '' }: Demand,
  except: readonly string[],
): Promise<{ id: string; room: number } | undefined> {
  const [best] = await db.query<{ id: string; room: number }>(
    `SELECT id, (capacity_mib - reserved_mib) / $2 AS room
      FROM vmfork.hosts LEFT JOIN (SELECT DISTINCT host FROM vmfork.cached WHERE object = ANY ($6)) c ON host = id
      WHERE state = 'ready' AND lease_ends > now() AND capacity_mib - reserved_mib >= $2 AND id <> ALL ($4)
        AND (origin = $1 OR (SELECT is_portable FROM vmfork.objects o WHERE o.id = $3))
      ORDER BY id <> $5, origin <> $1 AND host IS NULL,
        available_mib::float8 * (capacity_mib - reserved_mib) / capacity_mib
        * CASE WHEN host IS NULL THEN 1 ELSE ${cacheBonus} END DESC
      LIMIT 1`,
    ...[origin, memoryMiB, snapshot, except, beside, [snapshot, ...ancestors]],
  );
  return best;
}
