import { basename } from 'node:path';
import { pageBytes } from '../../../memory/options.js';
import { imageBytesFor } from '../../geometry.js';
import { layerFile } from '../../layout.js';
import { worthMerging } from '../../merge-policy.js';
import type { Holder, MergeCandidate, Restacking, Stack } from '../records.js';
import type { Connection } from './connection.js';
import { encodeStack, type FileColumns, fileNumbersIn, numbersIn, stacksIn } from './file-columns.js';
import {
  adoptFiles,
  changeFiles,
  countUses,
  type FileRow,
  type FilesChanged,
  filesNamed,
  numbersByName,
} from './files.js';
import { countHolders, idsByNumber } from './states.js';

type StackRow = FileColumns & { id: string; memory_bytes: number };

/** The oldest stack whose own layers are worth merging, and how long it took to look. */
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
    const stacks = db
      .all<StackRow>('SELECT id, memory_bytes, layers, stacks FROM states ORDER BY number')
      .flatMap((row) =>
        stacksIn(row).map(({ name, bytes = row.memory_bytes, layers }) => ({
          id: row.id,
          disk: name,
          bytes,
          layers,
        })),
      );
    const toStack = ({ id, disk, layers }: (typeof stacks)[number]): Stack => ({
      id,
      disk,
      layers: numbersIn(layers).map(idOf),
    });

    const skip = new Set(skipped);
    const seen = new Set<number>();
    for (const stack of stacks) {
      const key = `${stack.id}/${stack.disk ?? ''}`;
      const owned = stack.layers.filter(([file]) => !seen.has(file) && seen.add(file));
      const sizes = owned.map(([file, pages]) => ({
        storedBytes: lengths.get(file) ?? 0,
        neededBytes: pages * pageBytes,
      }));
      if (skip.has(key) || worthMerging(sizes).length === 0) continue;
      const numbers = new Set(numbersIn(owned));
      const users = stacks.filter(
        (other) => other !== stack && other.layers.some(([file]) => numbers.has(file)),
      );
      return {
        ...toStack(stack),
        key,
        bytes: imageBytesFor(stack.bytes),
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
  const stacksOf = (id: string): ReturnType<typeof stacksIn> =>
    db.all<StackRow>('SELECT layers, stacks FROM states WHERE id = ?', id).flatMap(stacksIn);
  return changeFiles(db, (change) => {
    const uses = new Map<string, number>();
    const current = restackings.map(({ id, disk, layers }) => {
      for (const layer of layers) uses.set(layerFile(layer), (uses.get(layerFile(layer)) ?? 0) + 1);
      const stored = stacksOf(id).find(({ name }) => name === disk);
      const numbers = numbersByName(db, layers.map(layerFile));
      const expected = layers.map((layer) => numbers.get(layerFile(layer)));
      return stored && numbersIn(stored.layers).join() === expected.join()
        ? numbersIn(stored.layers)
        : undefined;
    });
    const frees = filesNamed(db, merged.map(layerFile)).every((file) => file.uses === uses.get(file.name));
    if (!frees || current.includes(undefined)) return { applied: false };

    const namesIn = ({ next }: Restacking): string[] => next.map(({ id }) => layerFile(id));
    const missing = adoptFiles(db, [...new Set(restackings.flatMap(namesIn))], staging, change);
    if (missing.length > 0) return { applied: false };
    for (const restacking of restackings) {
      const { id, disk, next } = restacking;
      const numbers = numbersByName(db, namesIn(restacking));
      const [memory, ...disks] = stacksOf(id).map((stack) =>
        stack.name === disk ? { ...stack, layers: encodeStack(next, numbers) } : stack,
      );
      db.run(
        'UPDATE states SET layers = ?, stacks = ? WHERE id = ?',
        JSON.stringify(memory?.layers),
        JSON.stringify(disks),
        id,
      );
      countUses(db, [...numbers.values()], 1, change);
    }
    for (const numbers of current as number[][]) countUses(db, numbers, -1, change);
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
    const sql = `SELECT id, layers, stacks, disks FROM ${table} JOIN states ON states.id = state WHERE ${key} = ?`;
    const leaving = db.first<StackRow>(sql, value);
    if (!leaving || countHolders(db, leaving.id) > 1) return undefined;
    const freed = new Set(fileNumbersIn(leaving));
    return filesNamed(db, layers.map(layerFile))
      .filter(({ number, uses }) => uses > 1 || !freed.has(number))
      .map(({ name }) => basename(name));
  });
}
