// What image builds share: directories of immutable files, each under its key. A VM or a snapshot uses a file by a
// hard link of its own, so the number of links says whether an entry is in use, and removing one harms nobody.
import { lstat, readdir, readFile, rename, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { unless } from '../../base/errors.js';
import { newId } from '../../base/ids.js';
import type { Garbage } from '../file-system.js';

/** An entry's file of this name lists the keys that stay while the entry is in use, one a line. */
export const needsFile = 'needs';

/** A kind, the version of its format, and a hash. */
const keyPattern = /^[a-z]+\d+-[0-9a-f]{32,128}$/;

/** Removes the entries that no snapshot, VM or build uses. `scratchDir` is on the same file system. */
export async function collectUnused(dir: string, scratchDir: string, dryRun: boolean): Promise<Garbage[]> {
  const unused = new Map<string, number>();
  const needed = new Set<string>();
  for (const key of (await readdir(dir).catch(unless('ENOENT'))) ?? []) {
    if (!keyPattern.test(key)) continue;
    const names = (await readdir(join(dir, key)).catch(unless('ENOENT', 'ENOTDIR'))) ?? [];
    const files = await Promise.all(names.map((name) => lstat(join(dir, key, name)).catch(unless('ENOENT'))));
    if (files.some((file) => file?.nlink !== 1)) {
      const needs = await readFile(join(dir, key, needsFile), 'utf8').catch(unless('ENOENT'));
      for (const other of needs?.split('\n') ?? []) needed.add(other);
    } else unused.set(key, 512 * files.reduce((sum, file) => sum + (file?.blocks ?? 0), 0));
  }
  const garbage = [...unused]
    .filter(([key]) => !needed.has(key))
    .map(([key, bytes]) => ({ path: join(dir, key), bytes }));
  if (!dryRun) for (const { path } of garbage) await removeEntry(path, scratchDir);
  return garbage;
}

/** The entry goes at once, so that no build finds half of it. */
export async function removeEntry(path: string, scratchDir: string): Promise<void> {
  const moved = join(scratchDir, newId('removed'));
  await rename(path, moved).catch(unless('ENOENT'));
  await rm(moved, { recursive: true, force: true });
}
