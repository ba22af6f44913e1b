import type { BigIntStats } from 'node:fs';
import { stat } from 'node:fs/promises';
import { rethrow, unless, VmforkError } from '../base/errors.js';

/** A read-only drive that stays the user's own file. */
export interface LinkedDrive {
  readonly path: string;
  readonly size: number;
  readonly mtimeMs: number;
  /** "dev:ino". It is not stored, since a reboot or a restored backup changes it. */
  readonly identity?: string;
}

export async function describeLinkedDrive(path: string): Promise<LinkedDrive> {
  return describe(path, await stat(path, { bigint: true }).catch(rethrow));
}

/** A guest has cached what it read from its drives, so one that changed would corrupt its view. */
export async function checkLinkedDrive({ path, size, mtimeMs, identity }: LinkedDrive): Promise<void> {
  const status = await stat(path, { bigint: true }).catch(unless('ENOENT', 'ENOTDIR'));
  const now = status && describe(path, status);
  const looksSame = now?.size === size && now.mtimeMs === mtimeMs;
  if (looksSame && (identity ?? now.identity) === now.identity) return;
  const what = looksSame ? 'has been replaced' : now ? 'has changed' : 'is gone';
  const message =
    `The read-only drive ${path} ${what} since this snapshot was taken. ` +
    `Put back the file of ${size} bytes that was last modified at ${new Date(mtimeMs).toISOString()}.`;
  throw new VmforkError('DRIVE_CHANGED', message, { path });
}

export async function checkLinkedDrives(linked: Readonly<Record<string, LinkedDrive>>): Promise<void> {
  for (const drive of Object.values(linked)) await checkLinkedDrive(drive);
}

function describe(path: string, { size, mtimeNs, dev, ino }: BigIntStats): LinkedDrive {
  // Rounded exactly as Node's own mtimeMs would be, which is what stores hold.
  const second = 1_000_000_000n;
  const mtimeMs = Math.round(Number(mtimeNs / second) * 1000 + Number(mtimeNs % second) / 1e6);
  return { path, size: Number(size), mtimeMs, identity: `${dev}:${ino}` };
}
