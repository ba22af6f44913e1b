// What builds share. A VM or a snapshot uses a file by a hard link of its own, so the number of links says
// whether an entry is in use, and removing one can never take a file from anybody.
import { link, lstat, mkdir, open, readdir, readFile, rename, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { hasCode, unless } from '../base/errors.js';
import { newId } from '../base/ids.js';
import type { Workspace } from './workspace.js';

/** An entry's file of this name lists the keys that stay while the entry is in use, one a line. */
export const needsFile = 'needs';

/** A kind, the version of its format, and a hash. */
const keyPattern = /^[a-z]+\d+-[0-9a-f]{32,128}$/;

/** One build's view of a directory of immutable entries, each a directory of files under its key. */
export class BuildCache {
  readonly #dir: string;
  readonly #workspace: Workspace;

  /** Both must be on one file system. */
  constructor(dir: string, workspace: Workspace) {
    this.#dir = dir;
    this.#workspace = workspace;
  }

  /** Links an entry's files into a new directory of the workspace. */
  async take(key: string, names: readonly string[]): Promise<string | undefined> {
    const entry = await open(join(this.#dir, key)).catch(unless('ENOENT'));
    if (!entry) return undefined;
    try {
      const dir = await this.#workspace.newDirectory();
      // By descriptor, so that all come from one entry even if it is replaced meanwhile.
      await linkAll(`/proc/self/fd/${entry.fd}`, dir, names);
      return dir;
    } catch (error) {
      return unless('ENOENT')(error);
    } finally {
      await entry.close();
    }
  }

  /** Publishes files of `dir`, durably. Gives the directory to use, which is another if the entry was there. */
  async share(key: string, dir: string, names: readonly string[]): Promise<string> {
    for (;;) {
      const taken = await this.take(key, names);
      if (taken) return taken;
      const staging = await this.#workspace.newDirectory();
      await linkAll(dir, staging, names);
      await Promise.all([...names, '.'].map((name) => flush(join(staging, name))));
      await mkdir(this.#dir, { recursive: true, mode: 0o700 });
      try {
        await rename(staging, join(this.#dir, key));
        return dir;
      } catch (error) {
        if (!hasCode(error, 'ENOTEMPTY', 'EEXIST')) throw error;
      }
      // Either another build was quicker, or the entry lacks a file.
      if (!(await this.take(key, names))) await this.discard(key);
    }
  }

  discard(key: string): Promise<void> {
    return removeEntry(join(this.#dir, key), this.#workspace.dir);
  }
}

/** Removes the entries that no snapshot, VM or build uses. `scratchDir` is on the same file system. */
export async function collectUnused(
  dir: string,
  scratchDir: string,
  dryRun: boolean,
): Promise<{ path: string; bytes: number }[]> {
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
async function removeEntry(path: string, scratchDir: string): Promise<void> {
  const moved = join(scratchDir, newId('removed'));
  await rename(path, moved).catch(unless('ENOENT'));
  await rm(moved, { recursive: true, force: true });
}

async function linkAll(from: string, to: string, names: readonly string[]): Promise<void> {
  for (const name of names) await link(join(from, name), join(to, name));
}

async function flush(path: string): Promise<void> {
  const file = await open(path);
  await file.sync().finally(() => file.close());
}
