import { lstat, readdir } from 'node:fs/promises';
import { join } from 'node:path';
import { Lease } from '../base/lease.js';
import { ignore } from '../base/waiting.js';
import { isLeaseAlive } from './context.js';
import type { Garbage } from './database/files.js';
import { allocatedBytes } from './file-system.js';
import type { StoreParts } from './parts.js';
import { sum } from './values.js';

export interface GcReport {
  /** What was removed, or in a dry run would be. */
  removed: Garbage[];
  freedBytes: number;
  /** How many stacks of layers were compacted. A dry run compacts none. */
  compacted: number;
}

export async function collectGarbage(parts: StoreParts, dryRun: boolean): Promise<GcReport> {
  const { database, dir, states, suspensions, flatFiles, compactor } = parts;
  const removed = await findAbandonedScratch(parts);
  if (!dryRun) await Promise.all([Lease.sweep(join(dir, 'scratch')), states.cool()]);
  const wokenBytes = await suspensions.removeWoken({ dryRun });
  removed.push(...(await database.call('removeOrphans', dryRun)));
  removed.push(...(await flatFiles.collect(await database.call('storedStateIds'), dryRun)));
  const compacted = dryRun ? 0 : await compactor.compactNow();
  return { removed, freedBytes: wokenBytes + sum(removed.map(({ bytes }) => bytes)), compacted };
}

async function findAbandonedScratch(parts: StoreParts): Promise<Garbage[]> {
  const abandoned: Garbage[] = [];
  for (const entry of await readdir(join(parts.dir, 'scratch'), { withFileTypes: true })) {
    if (!entry.isDirectory() || (await isLeaseAlive(parts, entry.name))) continue;
    const path = join(parts.dir, 'scratch', entry.name);
    abandoned.push({ path, bytes: await bytesHeldBy(path) });
  }
  return abandoned;
}

/** Leaves out files that have another name too, since removing these frees nothing. */
async function bytesHeldBy(path: string): Promise<number> {
  const status = await lstat(path).catch(ignore);
  if (!status?.isDirectory()) return status?.nlink === 1 ? allocatedBytes(status) : 0;
  let bytes = 0;
  for (const name of await readdir(path).catch(() => [])) bytes += await bytesHeldBy(join(path, name));
  return bytes;
}
