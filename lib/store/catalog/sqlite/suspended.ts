import { VmforkError } from '../../../base/errors.js';
import type { StoredManifest } from '../../manifest.js';
import { type Json, quoted } from '../../values.js';
import type { Page, SuspendedVm, Suspension } from '../records.js';
import type { Connection, Parameter } from './connection.js';
import type { FileColumns } from './file-columns.js';
import { changeFiles, type FilesChanged } from './files.js';
import { addState, dropIfUnheld, rowsPerPage, sizesOf } from './states.js';

interface SuspendedRow {
  vm: string;
  name: string | null;
  state: string;
  info: string;
  suspended_at: number;
  claim: string | null;
  woken: number;
}

interface SizedRow extends SuspendedRow, FileColumns {
  position: number;
  memory_bytes: number;
  vmstateBytes: number;
}

const sizedQuery = `SELECT suspended.rowid AS position, suspended.*, memory_bytes, layers, stacks, disks,
  length(vmstate) AS vmstateBytes FROM suspended JOIN states ON states.id = state`;

/** Changes to a row apply only while it is still as it was read. */
const unchanged = 'vm = ? AND state = ? AND claim IS ? AND woken = ?';
const keyOf = ({ vm, state, claim, isWoken }: Suspension): Parameter[] => [vm, state, claim, Number(isWoken)];

function toSuspension({ vm, state, info, claim, woken }: SuspendedRow): Suspension {
  return { vm, state, info: JSON.parse(info) as Json, claim, isWoken: woken !== 0 };
}

export function suspendVm(
  db: Connection,
  state: StoredManifest,
  staging: string,
  { vm, info, lease }: { vm: string; info: Json; lease: string },
): FilesChanged<{ missing: string[] }> {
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

export function findSuspended(db: Connection, idOrName: string): Suspension {
  const rows = db.all<SuspendedRow>('SELECT * FROM suspended WHERE NOT woken AND ?1 IN (vm, name)', idOrName);
  const row = rows.length === 1 ? rows[0] : rows.find(({ vm }) => vm === idOrName);
  if (row) return toSuspension(row);
  if (rows.length === 0) {
    const message = `No suspended VM has the id or name ${quoted(idOrName)}. It may have been woken already.`;
    throw new VmforkError('NOT_FOUND', message, { vm: idOrName });
  }
  const message = `${rows.length} suspended VMs are named ${quoted(idOrName)}. Use the id of one.`;
  throw new VmforkError('INVALID_STATE', message, { vms: rows.map(({ vm }) => vm) });
}

export function setClaim(db: Connection, row: Suspension, claim: string | null): boolean {
  const sql = `UPDATE suspended SET claim = ? WHERE ${unchanged}`;
  return db.withReserve(() => db.write(() => db.run(sql, claim, ...keyOf(row)) > 0));
}

/** Durable, so that a VM that has run on never wakes a second time from the same state. */
export function markWoken(db: Connection, row: Suspension): void {
  const sql = `UPDATE suspended SET woken = 1 WHERE ${unchanged}`;
  db.withReserve(() => db.write(() => db.run(sql, ...keyOf(row)), { durable: true }));
}

export function removeSuspended(db: Connection, row: Suspension): FilesChanged<{ found: boolean }> {
  return db.withReserve(() =>
    changeFiles(db, (change) => {
      const found = db.run(`DELETE FROM suspended WHERE ${unchanged}`, ...keyOf(row)) > 0;
      if (found) dropIfUnheld(db, row.state, change);
      return { found };
    }),
  );
}

/** The VMs that have woken and still hold their state. */
export function listWoken(db: Connection): (Suspension & { ownBytes: number })[] {
  return db.read(() =>
    db
      .all<SizedRow>(`${sizedQuery} WHERE woken`)
      .map((row) => ({ ...toSuspension(row), ownBytes: sizesOf(db, row).ownBytes })),
  );
}

/** A page of the VMs that sleep, in the order in which they were suspended. */
export function listSuspended(db: Connection, after: number): Page<SuspendedVm> {
  return db.read(() => {
    const where = `WHERE NOT woken AND suspended.rowid > ? ORDER BY suspended.rowid LIMIT ${rowsPerPage}`;
    const rows = db.all<SizedRow>(`${sizedQuery} ${where}`, after);
    const items = rows.map((row) => ({
      vm: row.vm,
      name: row.name,
      snapshot: row.state,
      info: JSON.parse(row.info) as Json,
      suspendedAt: new Date(row.suspended_at).toISOString(),
      memoryBytes: row.memory_bytes,
      ...sizesOf(db, row),
    }));
    return { items, next: rows[rowsPerPage - 1]?.position };
  });
}
