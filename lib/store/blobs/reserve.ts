// Freeing space takes a little space first, so some is set aside for the day that the disk is full.
import { appendFileSync, existsSync, rmSync, statSync, truncateSync } from 'node:fs';
import { join } from 'node:path';
import { report } from '../../base/diagnostics.js';
import { hasCode } from '../../base/errors.js';
import { privateFile } from '../file-system.js';

const reserveBytes = 2 ** 20;

const blocksPath = (dir: string): string => join(dir, 'records', 'reserve');
/** Opening a store takes three inodes: a scratch directory, and SQLite's WAL and its index. */
const inodePaths = (dir: string): string[] => [1, 2, 3].map((index) => `${blocksPath(dir)}-${index}`);

export function releaseReserve(dir: string): void {
  // XFS frees the blocks of an unlinked file only later, and may have no room to create it again.
  if (existsSync(blocksPath(dir))) truncateSync(blocksPath(dir));
  for (const path of inodePaths(dir)) rmSync(path, { force: true });
}

/** Takes back as much as there is room for. */
export function refillReserve(dir: string): void {
  for (const path of inodePaths(dir)) fill(path, 0);
  fill(blocksPath(dir), reserveBytes);
}

function fill(path: string, bytes: number): void {
  try {
    const size = statSync(path, { throwIfNoEntry: false })?.size;
    if (size !== undefined && size >= bytes) return;
    appendFileSync(path, Buffer.alloc(bytes - (size ?? 0)), { mode: privateFile });
  } catch (error) {
    if (!hasCode(error, 'ENOSPC', 'EDQUOT', 'ENOENT')) report("refilling the store's reserve", error);
  }
}
