import { createHash } from 'node:crypto';
import type { BigIntStats } from 'node:fs';
import { open, stat } from 'node:fs/promises';
import { rethrow, unless, VmforkError } from '../base/errors.js';

/** A read-only drive that stays the user's own file. */
export interface LinkedDrive {
  readonly path: string;
  readonly size: number;
  readonly mtimeMs: number;
  /** "dev:ino". It is not stored, since a reboot or a restored backup changes it. */
  readonly identity?: string;
  /** Stands in for the identity in the store: a hash of parts of the file. Older snapshots have none. */
  readonly sample?: string;
}

/** The first window holds a file system's superblock, with its UUID and the time of its last write. */
const sampleWindows = 16;
const windowBytes = 64 * 1024;
const maxRememberedSamples = 256;
/** By the file's identity and the time of its last change of any kind, which nobody can set. */
const samples = new Map<string, string>();

export async function describeLinkedDrive(path: string): Promise<LinkedDrive> {
  return describe(path, await stat(path, { bigint: true }).catch(rethrow));
}

/** A guest has cached what it read from its drives, so one that changed would corrupt its view. */
export async function checkLinkedDrive(drive: LinkedDrive): Promise<void> {
  const { path, size, mtimeMs, identity, sample } = drive;
  const status = await stat(path, { bigint: true }).catch(unless('ENOENT', 'ENOTDIR'));
  const now = status && describe(path, status);
  const looksSame = status && now?.size === size && now.mtimeMs === mtimeMs;
  if (looksSame && identity === now.identity) return;
  if (looksSame && identity === undefined && (!sample || sample === (await sampleOf(path, status)))) return;
  const what = looksSame ? 'has been replaced' : now ? 'has changed' : 'is gone';
  const message =
    `The read-only drive ${path} ${what} since this snapshot was taken. ` +
    `Put back the file of ${size} bytes that was last modified at ${new Date(mtimeMs).toISOString()}.`;
  throw new VmforkError('DRIVE_CHANGED', message, { path });
}

export async function checkLinkedDrives(linked: Readonly<Record<string, LinkedDrive>>): Promise<void> {
  for (const drive of Object.values(linked)) await checkLinkedDrive(drive);
}

/** The drives as the store records them. DRIVE_CHANGED unless they are still those of the capture. */
export async function toStoredDrives(
  linked: Readonly<Record<string, LinkedDrive>>,
): Promise<Record<string, LinkedDrive>> {
  const stored: [string, LinkedDrive][] = [];
  for (const [name, drive] of Object.entries(linked)) {
    const { path, size, mtimeMs } = drive;
    await checkLinkedDrive(drive);
    const sample = await sampleOf(path, await stat(path, { bigint: true }));
    await checkLinkedDrive(drive);
    stored.push([name, { path, size, mtimeMs, sample }]);
  }
  return Object.fromEntries(stored);
}

async function sampleOf(path: string, { dev, ino, ctimeNs, size }: BigIntStats): Promise<string> {
  const key = `${dev}:${ino}:${ctimeNs}`;
  const known = samples.get(key);
  if (known) return known;

  const hash = createHash('sha256');
  const window = Buffer.allocUnsafe(windowBytes);
  const step = Math.max(windowBytes, Math.ceil(Number(size) / sampleWindows));
  const file = await open(path).catch(rethrow);
  try {
    for (let offset = 0; offset < size; offset += step) {
      const { bytesRead } = await file.read(window, 0, windowBytes, offset);
      hash.update(window.subarray(0, bytesRead));
    }
  } finally {
    await file.close();
  }
  const sample = hash.digest('hex');
  if (samples.size >= maxRememberedSamples) samples.clear();
  samples.set(key, sample);
  return sample;
}

function describe(path: string, { size, mtimeNs, dev, ino }: BigIntStats): LinkedDrive {
  // Rounded exactly as Node's own mtimeMs would be, which is what stores hold.
  const second = 1_000_000_000n;
  const mtimeMs = Math.round(Number(mtimeNs / second) * 1000 + Number(mtimeNs % second) / 1e6);
  return { path, size: Number(size), mtimeMs, identity: `${dev}:${ino}` };
}
