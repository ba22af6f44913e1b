import { stat } from 'node:fs/promises';
import { join } from 'node:path';
import { cloneFile } from '../base/clone-file.js';
import { rethrow, VmforkError } from '../base/errors.js';
import { identityOf } from '../base/file-identity.js';
import { newId } from '../base/ids.js';
import { native } from '../base/native.js';
import type { NativePausePlan } from '../base/native-types.js';
import type { FirecrackerProcess } from '../firecracker/process.js';
import type { ByteRange } from '../memory/index.js';
import { type DiskImage, linkOrClone, SharedFile } from '../store/index.js';
import type { DriveSpec } from './drive.js';

/** One capture of one drive. It has either a `seal` or a `clone`, which the pause carries out. */
export interface DiskCapture {
  seal?: NativePausePlan['seals'][number];
  clone?: NativePausePlan['disks'][number];
  /** A new handle, for after the pause. */
  image(): Promise<DiskImage>;
  close(): Promise<void>;
}

/** A drive that Firecracker does not find in the store. */
export interface Served {
  /** The file that Firecracker opens. */
  readonly path: string;
  /** Resolves if its VM cannot go on. */
  readonly failed?: Promise<Error>;
  /** Why a VM that has just ended by itself may have. */
  whyUnreadable?(): Error | undefined;
  showTo(process: FirecrackerProcess, name: string): Promise<void>;
  close(): Promise<void>;
}

/** A drive that a guest writes to. */
export interface Writable extends Served {
  /** One at a time. */
  prepare(signal: AbortSignal): Promise<DiskCapture>;
  /** Frees what the guest says it does not use. It may go on writing meanwhile, and those writes stay. */
  discard?(listUnused: () => AsyncIterable<readonly ByteRange[]>, signal: AbortSignal): Promise<void>;
}

/** A drive's file on the host. */
export interface Disk {
  drive: DriveSpec;
  path: string;
  /** Set for a read-only file that the store owns. One without it is the user's. */
  shared?: SharedFile;
  /** Stands in for that file while it is in the bucket. */
  standIn?: Served;
  writable?: Writable;
  /** Which file the user's path led to when Firecracker opened it. */
  identity?: string;
  /** For an attached VM, whose owner can give the drive another file. */
  wasSwapped?(): Promise<boolean>;
  free?(): Promise<void> | void;
}

export function newDiskPath(scratchDir: string): string {
  return join(scratchDir, newId('disk'));
}

/** A copy of a read-only file, which later snapshots carry with them. */
export async function copiedDisk(
  drive: DriveSpec,
  from: string,
  scratchDir: string,
  signal?: AbortSignal,
): Promise<Disk> {
  const path = newDiskPath(scratchDir);
  await cloneFile(from, path, signal);
  await using file = new SharedFile(path);
  return sharedDisk(drive, file);
}

/** A read-only file that never changes, which all snapshots that know it by `id` store once. */
export async function linkedDisk(
  drive: DriveSpec,
  from: string,
  id: string,
  scratchDir: string,
): Promise<Disk> {
  await using file = new SharedFile(newDiskPath(scratchDir), id);
  await linkOrClone(from, file.path).catch(rethrow);
  return sharedDisk(drive, file);
}

export function sharedDisk(drive: DriveSpec, file: SharedFile): Disk {
  const shared = file.clone();
  return { drive, path: shared.path, shared, free: () => shared.close() };
}

/** The user's own file. One that will be written is locked against other VMs of ours, in any process. */
export async function diskInPlace(drive: DriveSpec, path: string, onlyRead = drive.readOnly): Promise<Disk> {
  const { dev, ino } = await stat(path, { bigint: true }).catch(rethrow);
  const lock = await native().tryLock(path, onlyRead);
  if (!lock) {
    const message = `Another VM ${onlyRead ? 'writes to' : 'uses'} ${path}. Fork that VM, or give this drive copy: true.`;
    throw new VmforkError('WRITABLE_DRIVE', message, { path });
  }
  return { drive, path, identity: `${dev}:${ino}`, free: () => native().drop(lock) };
}

/** Firecracker goes on with the file that it opened, and children would get the one that has its path now. */
export async function checkNotReplaced({ drive, path, identity, wasSwapped }: Disk): Promise<void> {
  if (await wasSwapped?.()) {
    const message = `The VM's owner has given its drive "${drive.id}" another file. Close the VM, and attach it again.`;
    throw new VmforkError('DRIVE_CHANGED', message);
  }
  if (identity === undefined || identity === identityOf(path)) return;
  const message = `${path} is no longer the file that this VM has as its drive "${drive.id}". Put that file back, or boot with copy: true.`;
  throw new VmforkError('DRIVE_CHANGED', message, { path });
}
