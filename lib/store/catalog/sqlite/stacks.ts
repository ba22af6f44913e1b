import { basename } from 'node:path';
import { layerFile } from '../../layout.js';
import { worthMerging } from '../../merge-policy.js';
import type { Holder, MergeCandidate, Restacking, Stack } from '../records.js';
import type { Connection } from './connection.js';
import {
  adoptFiles,
  changeFiles,
  countUses,
  type FileRow,
  type FilesChanged,
  filesNamed,
  numbersByName,
} from './files.js';
import {
  countHolders,
  type EncodedStack,
  encodeStack,
  fileNumbersIn,
  idsByNumber,
  pageBytes,
} from './states.js';

/** The oldest state whose own layers are worth merging, and how long it took to look. */
export function findMergeCandidate(
  db: Connection,
  skipped: readonly string[],
): { candidate: MergeCandidate | undefined; searchMs: number } {
  const start = performance.now();
  return { candidate: search(db, skipped), searchMs: performance.now() - start };
}

function search(db: Connection, skipped: readonly string[]): MergeCandidate | undefined {
  return db.read(() => {
    const files = db.all<FileRow>('SELECT number, name, length FROM files');
    const lengths = new Map(files.map(({ number, length }) => [number, length]));
    const idOf = idsByNumber(db, files);
    const states = db
      .all<{ id: string; size: number; layers: string }>(
        'SELECT id, memory_bytes AS size, layers FROM states ORDER BY number',
      )
      .map(({ id, size, layers }) => ({ id, size, stack: JSON.parse(layers) as EncodedStack }));
    const toStack = ({ id, stack }: (typeof states)[number]): Stack => ({
      id,
      layers: stack.map(([file]) => idOf(file)),
    });

    const skip = new Set(skipped);
    const seen = new Set<number>();
    for (const state of states) {
      const owned = state.stack.filter(([file]) => !seen.has(file) && seen.add(file));
      const sizes = owned.map(([file, pages]) => ({
        storedBytes: lengths.get(file) ?? 0,
        visibleBytes: pages * pageBytes,
      }));
      if (skip.has(state.id) || worthMerging(sizes).length === 0) continue;
      const numbers = new Set(owned.map(([file]) => file));
      const users = states.filter(
        (other) => other !== state && other.stack.some(([file]) => numbers.has(file)),
      );
      return {
        ...toStack(state),
        memoryBytes: state.size,
        owned: [...numbers].map(idOf),
        users: users.map(toStack),
      };
    }
    return undefined;
  });
}

/** Swaps stacks for equal ones, unless one has changed or the `merged` layers would not be freed by it. */
export function restack(
  db: Connection,
  restackings: readonly Restacking[],
  merged: readonly string[],
  staging: string,
): FilesChanged<{ applied: boolean }> {
  return changeFiles(db, (change) => {
    const uses = new Map<string, number>();
    const current = restackings.map(({ id, layers }) => {
      for (const layer of layers) uses.set(layerFile(layer), (uses.get(layerFile(layer)) ?? 0) + 1);
      const [column] = db.column<string>('SELECT layers FROM states WHERE id = ?', id);
      const numbers = numbersByName(db, layers.map(layerFile));
      const expected = layers.map((layer) => numbers.get(layerFile(layer)));
      return column !== undefined && fileNumbersIn(column).join() === expected.join() ? column : undefined;
    });
    const frees = filesNamed(db, merged.map(layerFile)).every((file) => file.uses === uses.get(file.name));
    if (!frees || current.includes(undefined)) return { applied: false };

    const namesIn = ({ next }: Restacking): string[] => next.map(({ id }) => layerFile(id));
    const missing = adoptFiles(db, [...new Set(restackings.flatMap(namesIn))], staging, change);
    if (missing.length > 0) return { applied: false };
    for (const restacking of restackings) {
      const numbers = numbersByName(db, namesIn(restacking));
      db.run(
        'UPDATE states SET layers = ? WHERE id = ?',
        encodeStack(restacking.next, numbers),
        restacking.id,
      );
      countUses(db, [...numbers.values()], 1, change);
    }
    for (const column of current as string[]) countUses(db, fileNumbersIn(column), -1, change);
    return { applied: true };
  });
}

/** Those of `layers` that would stay in the store if a name, or a VM, let go of its state. */
export function layersSharedBeyond(
  db: Connection,
  layers: readonly string[],
  holder: Holder,
): string[] | undefined {
  return db.read(() => {
    const [table, key, value] =
      'name' in holder ? ['snapshots', 'name', holder.name] : ['suspended', 'vm', holder.vm];
    const sql = `SELECT id, layers FROM ${table} JOIN states ON states.id = state WHERE ${key} = ?`;
    const leaving = db.first<{ id: string; layers: string }>(sql, value);
    if (!leaving || countHolders(db, leaving.id) > 1) return undefined;
    const freed = new Set(fileNumbersIn(leaving.layers));
    return filesNamed(db, layers.map(layerFile))
      .filter(({ number, uses }) => uses > 1 || !freed.has(number))
      .map(({ name }) => basename(name));
  });
}
