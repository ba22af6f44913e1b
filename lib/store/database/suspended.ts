import { VmforkError } from '../../base/errors.js';
import { type Json, quoted } from '../values.js';
import type { Connection } from './connection.js';
import { type Changed, changeFiles } from './files.js';
import { addState, dropIfUnheld, type FileColumns, type Sizes, type StateRecord, sizesOf } from './states.js';

export interface SuspendedVm extends Sizes {
  vm: string;
  name: string | null;
  /** The id of the state that it wakes from. */
  snapshot: string;
  info: Json;
  suspendedAt: string;
  memoryBytes: number;
}

export interface SuspendedRow {
  vm: string;
  name: string | null;
  state: string;
  info: string;
  suspended_at: number;
  /** The lease of the process that is waking it, or has woken it. */
  claim: string | null;
  woken: number;
}

/** Changes to a row apply only while it is still as it was read. */
const unchanged = 'vm = ? AND state = ? AND claim IS ? AND woken = ?';
const keyOf = ({ vm, state, claim, woken }: SuspendedRow): (string | number | null)[] => [
  vm,
  state,
  claim,
  woken,
];

export function suspendVm(
  db: Connection,
  state: StateRecord,
  staging: string,
  { vm, info, lease }: { vm: string; info: Json; lease: string },
): Changed<{ missing: string[] }> {
  return changeFiles(db, (change) => {
    const previous = db.first<SuspendedRow>('SELECT * FROM suspended WHERE vm = ?', vm);
    if (previous && !previous.woken && previous.claim !== lease) {
      throw new VmforkError('ALREADY_EXISTS', `The VM ${vm} is already suspended. Wake or discard it.`, {
        vm,
      });
    }
    const missing = addState(db, state, staging, change);
    if (missing.length > 0) return { missing };
    const sql = `INSERT OR REPLACE INTO suspended (vm, name, state, info, suspended_at) VALUES
      (?1, (SELECT name FROM nodes WHERE vm = ?1 AND kind = 'run' ORDER BY number DESC LIMIT 1), ?2, ?3, ?4)`;
    db.run(sql, vm, state.id, JSON.stringify(info ?? null), Date.now());
    if (previous) dropIfUnheld(db, previous.state, change);
    return { missing };
  });
}

export function findSuspended(db: Connection, idOrName: string): SuspendedRow {
  const rows = db.all<SuspendedRow>('SELECT * FROM suspended WHERE NOT woken AND ?1 IN (vm, name)', idOrName);
  const row = rows.length === 1 ? rows[0] : rows.find(({ vm }) => vm === idOrName);
  if (row) return row;
  if (rows.length === 0) {
    const message = `No suspended VM has the id or name ${quoted(idOrName)}. It may have been woken already.`;
    throw new VmforkError('NOT_FOUND', message, { vm: idOrName });
  }
  const message = `${rows.length} suspended VMs are named ${quoted(idOrName)}. Use the id of one.`;
  throw new VmforkError('INVALID_STATE', message, { vms: rows.map(({ vm }) => vm) });
}

export function setClaim(db: Connection, row: SuspendedRow, claim: string | null): boolean {
  const sql = `UPDATE suspended SET claim = ? WHERE ${unchanged}`;
  return db.withReserve(() => db.write(() => db.run(sql, claim, ...keyOf(row)) > 0));
}

/** Durable, so that a VM that has run on never wakes a second time from the same state. */
export function markWoken(db: Connection, row: SuspendedRow): void {
  const sql = `UPDATE suspended SET woken = 1 WHERE ${unchanged}`;
  db.withReserve(() => db.write(() => db.run(sql, ...keyOf(row)), { durable: true }));
}

export function removeSuspended(db: Connection, row: SuspendedRow): Changed<{ found: boolean }> {
  return db.withReserve(() =>
    changeFiles(db, (change) => {
      const found = db.run(`DELETE FROM suspended WHERE ${unchanged}`, ...keyOf(row)) > 0;
      if (found) dropIfUnheld(db, row.state, change);
      return { found };
    }),
  );
}

type SizedRow = SuspendedRow & Sizes & { memory_bytes: number };

/** The VMs that sleep, or else those that have woken and still hold their state. */
export function suspendedRows(db: Connection, woken: 0 | 1): SizedRow[] {
  const sql = `SELECT suspended.*, memory_bytes, layers, disks, length(vmstate) AS vmstateBytes
    FROM suspended JOIN states ON states.id = state WHERE woken = ? ORDER BY suspended_at, vm`;
  return db.read(() =>
    db
      .all<SizedRow & FileColumns & { vmstateBytes: number }>(sql, woken)
      .map((row) => ({ ...row, ...sizesOf(db, row) })),
  );
}

export function listSuspended(db: Connection): SuspendedVm[] {
  return suspendedRows(db, 0).map((row) => ({
    vm: row.vm,
    name: row.name,
    snapshot: row.state,
    info: JSON.parse(row.info) as Json,
    suspendedAt: new Date(row.suspended_at).toISOString(),
    memoryBytes: row.memory_bytes,
    ownBytes: row.ownBytes,
    sharedBytes: row.sharedBytes,
  }));
}
