// Freeing space takes a little space first, so some is set aside for the day that the disk is full.
import { appendFileSync, existsSync, rmSync, statSync, truncateSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { report } from '../../base/diagnostics.js';
import { hasCode } from '../../base/errors.js';
import { privateFile } from '../file-system.js';

const reserveBytes = 2 ** 20;
/** A scratch directory, SQLite's WAL and its index, and a link to each drive of a snapshot that is exported. */
const reserveInodes = 12;
/** A file system may refuse all of a write for which it lacks the last block. */
const pieceBytes = 2 ** 14;

const blocksPath = (dir: string): string => join(dir, 'records', 'reserve');
const inodePaths = (dir: string): string[] =>
  Array.from({ length: reserveInodes }, (_, index) => `${blocksPath(dir)}-${index + 1}`);

export function releaseReserve(dir: string): void {
  // XFS frees the blocks of an unlinked file only later, and may have no room to create it again.
  if (existsSync(blocksPath(dir))) truncateSync(blocksPath(dir));
  for (const path of inodePaths(dir)) rmSync(path, { force: true });
}

/** For a step on the way out of a full disk. */
export async function usingReserve<Value>(dir: string, step: () => Promise<Value>): Promise<Value> {
  try {
    return await step();
  } catch (error) {
    if (!hasCode(error, 'DISK_FULL', 'ENOSPC', 'EDQUOT')) throw error;
    releaseReserve(dir);
    return step();
  }
}

/** Takes back as much as there is room for. */
export function refillReserve(dir: string): void {
  for (const path of inodePaths(dir)) fill(path, 0);
  fill(blocksPath(dir), reserveBytes);
}

function fill(path: string, bytes: number): void {
  try {
    const size = statSync(path, { throwIfNoEntry: false })?.size;
    if (size === undefined) writeFileSync(path, '', { flag: 'a', mode: privateFile });
    for (let done = size ?? 0; done < bytes; done += pieceBytes)
      appendFileSync(path, Buffer.alloc(Math.min(pieceBytes, bytes - done)));
  } catch (error) {
    if (!hasCode(error, 'ENOSPC', 'EDQUOT', 'ENOENT')) report("refilling the store's reserve", error);
  }
}
