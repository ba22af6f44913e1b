import { createHash } from 'node:crypto';
import { basename } from 'node:path';
import { VmforkError } from '../../../base/errors.js';
import { pageBytes } from '../../../memory/options.js';
import { diskFile, layerFile } from '../../layout.js';
import type { StackedLayer, StoredFile, StoredManifest } from '../../manifest.js';
import { sum } from '../../values.js';
import type { Sizes, StateEntry, Totals } from '../records.js';
import type { Connection } from './connection.js';
import { damagedStore } from './failures.js';
import { type EncodedStack, encodeStack, type FileColumns, fileNumbersIn } from './file-columns.js';
import { adoptFiles, type Change, countUses, type FileRow, filesNumbered, numbersByName } from './files.js';

interface StateRow extends FileColumns {
  memory_bytes: number;
  origin: string;
  linked: string;
  machine: string;
  vmstate_sha256: string;
  vmstate: ArrayBuffer;
}

/** Listings come in pages, between which a restore gets its turn. */
export const rowsPerPage = 32;

const sha256 = (bytes: Uint8Array): string => createHash('sha256').update(bytes).digest('hex');

/** Adds a state unless it is there. If files have to be staged first, returns their names instead. */
export function addState(db: Connection, state: StoredManifest, staging: string, change: Change): string[] {
  if (hasState(db, state.id)) return [];
  const names = [
    ...[state, ...state.stacks].flatMap(({ layers }) => layers.map(({ id }) => layerFile(id))),
    ...state.disks.map(({ id }) => diskFile(id)),
  ];
  const missing = adoptFiles(db, names, staging, change);
  if (missing.length > 0) return missing;

  const numbers = numbersByName(db, names);
  db.run(
    `INSERT INTO states (id, memory_bytes, origin, layers, stacks, disks, linked, machine, vmstate_sha256, vmstate)
     VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)`,
    state.id,
    state.memoryBytes,
    JSON.stringify(state.origin),
    JSON.stringify(encodeStack(state.layers, numbers)),
    JSON.stringify(state.stacks.map((stack) => ({ ...stack, layers: encodeStack(stack.layers, numbers) }))),
    JSON.stringify(state.disks.map(({ id, name }) => [numbers.get(diskFile(id)), name])),
    JSON.stringify(Object.entries(state.linked).map(([name, drive]) => ({ name, ...drive }))),
    JSON.stringify(state.machine ?? null),
    sha256(state.vmstate),
    Buffer.from(state.vmstate),
  );
  for (const file of state.disks) recordChecksum(db, file);
  countUses(db, [...numbers.values()], 1, change);
  return [];
}

/** A file that is there already must have the same bytes, since the guest has cached what it read. */
function recordChecksum(db: Connection, { id, name, checksum }: StoredFile): void {
  const sql = 'UPDATE files SET checksum = ?1 WHERE name = ?2 AND coalesce(checksum, ?1) = ?1';
  if (checksum === undefined || db.run(sql, checksum, diskFile(id)) > 0) return;
  const message = `The drive ${name} differs from the store's ${diskFile(id)}. Delete the snapshots that snapshots.verify() finds damaged, run gc(), and build the image again.`;
  throw new VmforkError('LAYER_DAMAGED', message);
}

export function hasState(db: Connection, id: string): boolean {
  return db.first('SELECT 1 FROM states WHERE id = ?', id) !== undefined;
}

/** How many names and suspended VMs hold a state. */
export function countHolders(db: Connection, id: string): number {
  const sql = `SELECT (SELECT count(*) FROM snapshots WHERE state = ?1)
    + (SELECT count(*) FROM suspended WHERE state = ?1)`;
  return sum(db.column<number>(sql, id));
}

export function dropIfUnheld(db: Connection, id: string, change: Change): void {
  if (countHolders(db, id) > 0) return;
  const row = db.first<FileColumns>('DELETE FROM states WHERE id = ? RETURNING layers, stacks, disks', id);
  if (!row) return;
  countUses(db, fileNumbersIn(row), -1, change);
  change.dropped.push(id);
}

/** Loads the schema library ahead of the first restore. Only the thread that reads states needs it. */
export async function loadParser(): Promise<void> {
  await import('./state-row.js');
}

export async function readState(db: Connection, id: string): Promise<StateEntry | undefined> {
  const { parseStateRow } = await import('./state-row.js');
  return db.read(() => {
    const row = db.first<StateRow>('SELECT * FROM states WHERE id = ?', id);
    if (!row) return undefined;
    const { memoryBytes, origin, layers, stacks, disks, linked, machine } = parseStateRow(db.dir, id, row);
    const files = filesNumbered(db, fileNumbersIn(row));
    const idOf = idsByNumber(db, files);
    const decode = (stack: EncodedStack): StackedLayer[] =>
      stack.map(([file, pages]) => ({ id: idOf(file), neededBytes: pages * pageBytes }));
    const checksums = new Map(files.map(({ number, checksum }) => [number, checksum ?? undefined]));
    const vmstate = new Uint8Array(row.vmstate);
    return {
      manifest: {
        id,
        memoryBytes,
        origin,
        layers: decode(layers),
        stacks: stacks.map((stack) => ({ ...stack, layers: decode(stack.layers) })),
        disks: disks.map(([file, name]) => ({ id: idOf(file), name, checksum: checksums.get(file) })),
        linked: Object.fromEntries(linked.map(({ name, ...drive }) => [name, drive])),
        machine,
        vmstate,
      },
      isVmstateIntact: sha256(vmstate) === row.vmstate_sha256,
      lengths: new Map(files.map(({ name, length }) => [name, length])),
    };
  });
}

export function idsByNumber(db: Connection, files: readonly FileRow[]): (number: number) => string {
  const ids = new Map(files.map(({ number, name }) => [number, basename(name)]));
  return (number) => {
    const id = ids.get(number);
    if (id === undefined) throw damagedStore(db.dir, `a snapshot uses file ${number}, which has no record`);
    return id;
  };
}

export function sizesOf(db: Connection, row: FileColumns & { vmstateBytes: number }): Sizes {
  const sql = `SELECT total(bytes) FILTER (WHERE uses = 1) AS ownBytes, total(bytes) FILTER (WHERE uses > 1) AS sharedBytes
    FROM files WHERE number IN (SELECT value FROM json_each(?))`;
  const sizes = db.first<Sizes>(sql, JSON.stringify(fileNumbersIn(row))) as Sizes;
  return { ownBytes: sizes.ownBytes + row.vmstateBytes, sharedBytes: sizes.sharedBytes };
}

/** Which of these files the store has. */
export function storedFiles(db: Connection, names: readonly string[]): string[] {
  return [...numbersByName(db, names).keys()];
}

export function storedStateIds(db: Connection): string[] {
  return db.column('SELECT id FROM states');
}

export function totals(db: Connection): Totals {
  const sql = `SELECT (SELECT total(bytes) FROM files) + page_count * page_size AS bytes,
    (SELECT count(*) FROM snapshots) AS snapshots, (SELECT count(*) FROM suspended WHERE NOT woken) AS suspendedVms
    FROM pragma_page_count, pragma_page_size`;
  return db.first(sql) as Totals;
}
