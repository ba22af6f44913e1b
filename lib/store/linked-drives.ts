import { stat } from 'node:fs/promises';
import { hasCode, VmforkError } from '../base/errors.js';
import type { SavedState } from './saved-state.js';

/** A read-only drive that stays the user's own file. */
export interface LinkedDrive {
  name: string;
  path: string;
  size: number;
  mtimeMs: number;
}

export function describeLinkedDrives(linked: SavedState['linked']): Promise<LinkedDrive[]> {
  return Promise.all(
    Object.entries(linked).map(async ([name, path]) => {
      const { size, mtimeMs } = await stat(path);
      return { name, path, size, mtimeMs: Math.round(mtimeMs) };
    }),
  );
}

/** A guest has cached what it read from its drives, so one that changed would corrupt its view. */
export async function checkLinkedDrives(drives: readonly LinkedDrive[] = []): Promise<void> {
  for (const { path, size, mtimeMs } of drives) {
    const now = await stat(path).catch((error: unknown) => {
      if (!hasCode(error, 'ENOENT', 'ENOTDIR')) throw error;
    });
    if (now?.size === size && Math.round(now.mtimeMs) === mtimeMs) continue;
    const message =
      `The read-only drive ${path} ${now ? 'has changed' : 'is gone'} since this snapshot was kept. ` +
      `Put back the file of ${size} bytes that was last modified at ${new Date(mtimeMs).toISOString()}.`;
    throw new VmforkError('DRIVE_CHANGED', message, { path });
  }
}
