import { open, stat, unlink } from 'node:fs/promises';
import { isAbsolute, join } from 'node:path';
import { type Cloned, cloneFile } from '../base/clone-file.js';
import { rethrow, VmforkError } from '../base/errors.js';
import { newId } from '../base/ids.js';
import { native } from '../base/native.js';
import { allOrUndo, ignore } from '../base/waiting.js';
import type { Quarters } from '../firecracker/quarters.js';
import { describeLinkedDrive, type SavedStateFields, SharedFile } from '../store/index.js';
import { fileNameOf, type MachineDrive } from './machine.js';

/** What cloning one writable drive cost. */
export interface DiskClone extends Cloned {
  id: string;
  ms: number;
}

/** A drive's file on the host. */
export interface Disk {
  drive: MachineDrive;
  path: string;
  /** Set for a read-only file that the store owns. One without it is the user's. */
  shared?: SharedFile;
  /** Which file the user's path led to when Firecracker opened it. */
  identity?: string;
  /** For an attached VM, whose owner can give the drive another file. */
  wasSwapped?(): Promise<boolean>;
  free?(): Promise<void> | void;
}

export interface CapturedDisks extends Pick<SavedStateFields, 'files' | 'linked'> {
  clones: DiskClone[];
}

/** The files behind one VM's drives. No two VMs ever write to the same one. */
export class Disks {
  readonly list: readonly Disk[];

  private constructor(list: readonly Disk[]) {
    this.list = list;
  }

  static async gather(disks: Promise<Disk>[]): Promise<Disks> {
    return new Disks(await allOrUndo(disks, (disk) => disk.free?.()).catch(rethrow));
  }

  /** A child shares read-only files, and gets its own clone of each writable one. */
  static fromSnapshot(
    drives: readonly MachineDrive[],
    { files, linked }: CapturedDisks | SavedStateFields,
    scratchDir: string,
  ): Promise<Disks> {
    return Disks.gather(
      drives.map(async (drive): Promise<Disk> => {
        const file = files[fileNameOf(drive)];
        const path = file?.path ?? linked[fileNameOf(drive)]?.path;
        if (path === undefined) {
          throw new VmforkError(
            'INVALID_FILE',
            `The snapshot lacks its drive "${drive.id}". Export it again.`,
          );
        }
        if (!drive.readOnly) return copiedDisk(drive, path, scratchDir);
        return file ? sharedDisk(drive, file.clone()) : diskInPlace(drive, path);
      }),
    );
  }

  /** The user's read-only files, which a jail must know of beforehand. */
  outside(jailed: boolean): Record<string, string> {
    const linked = this.list.filter(({ drive, shared }) => drive.readOnly && !shared);
    return Object.fromEntries(
      linked.flatMap(({ drive, path }) => namesOf(drive, jailed).map((name) => [name, path])),
    );
  }

  /** Shows a process all the others. */
  shareWith(quarters: Quarters): void {
    for (const { drive, path, shared } of this.list) {
      if (drive.readOnly && !shared) continue;
      for (const name of namesOf(drive, quarters.owner !== undefined)) {
        quarters.share(name, path, drive.readOnly ? 'read' : 'write');
      }
    }
  }

  async checkNotReplaced(): Promise<void> {
    for (const disk of this.list) await checkNotReplaced(disk);
  }

  /** Firecracker fsyncs every drive inside the pause, and this leaves it little to do. */
  async flush(): Promise<void> {
    for (const { drive, path } of this.list) {
      if (drive.readOnly) continue;
      const file = await open(path).catch(rethrow);
      await file
        .datasync()
        .catch(rethrow)
        .finally(() => file.close());
    }
  }

  /** For inside the pause, so that disks and memory show the same instant. */
  async capture(scratchDir: string): Promise<CapturedDisks> {
    const clones: DiskClone[] = [];
    const owned = this.list.filter(({ drive, shared }) => shared || !drive.readOnly);
    const files = await allOrUndo(
      owned.map(async ({ drive, path, shared }): Promise<[string, SharedFile]> => {
        if (shared) return [fileNameOf(drive), shared.clone()];
        const [start, copy] = [performance.now(), join(scratchDir, newId('disk'))];
        clones.push({ id: drive.id, ...(await cloneFile(path, copy)), ms: performance.now() - start });
        return [fileNameOf(drive), new SharedFile(copy)];
      }),
      ([, file]) => file.close(),
    );
    const linked = this.list
      .filter((disk) => !owned.includes(disk))
      .map(async ({ drive, path }) => [fileNameOf(drive), await describeLinkedDrive(path)]);
    return {
      files: Object.fromEntries(files),
      linked: Object.fromEntries(await Promise.all(linked)),
      clones,
    };
  }

  async close(): Promise<void> {
    await Promise.allSettled(this.list.map((disk) => disk.free?.()));
  }
}

export async function releaseFiles({ files }: CapturedDisks): Promise<void> {
  await Promise.all(Object.values(files).map((file) => file.close()));
}

/** A private copy, which later snapshots carry with them. */
export async function copiedDisk(drive: MachineDrive, from: string, scratchDir: string): Promise<Disk> {
  const path = join(scratchDir, newId('disk'));
  await cloneFile(from, path);
  return drive.readOnly
    ? sharedDisk(drive, new SharedFile(path))
    : { drive, path, free: () => unlink(path).catch(ignore) };
}

/** The user's own file. One that will be written is locked against other VMs of ours, in any process. */
export async function diskInPlace(
  drive: MachineDrive,
  path: string,
  onlyRead = drive.readOnly,
): Promise<Disk> {
  const identity = await identityOf(path);
  const lock = await native().tryLock(path, onlyRead);
  if (!lock) {
    const message = `Another VM ${onlyRead ? 'writes to' : 'uses'} ${path}. Fork that VM, or give this drive copy: true.`;
    throw new VmforkError('WRITABLE_DRIVE', message, { path });
  }
  return { drive, path, identity, free: () => native().drop(lock) };
}

export async function identityOf(path: string): Promise<string> {
  const { dev, ino } = await stat(path, { bigint: true }).catch(rethrow);
  return `${dev}:${ino}`;
}

/** Firecracker goes on with the file that it opened, and children would get the one that has its path now. */
async function checkNotReplaced({ drive, path, identity, wasSwapped }: Disk): Promise<void> {
  if (await wasSwapped?.()) {
    const message = `The VM's owner has given its drive "${drive.id}" another file. Close the VM, and attach it again.`;
    throw new VmforkError('DRIVE_CHANGED', message);
  }
  if (identity === undefined || identity === (await identityOf(path))) return;
  const message = `${path} is no longer the file that this VM has as its drive "${drive.id}". Put that file back, or boot with copy: true.`;
  throw new VmforkError('DRIVE_CHANGED', message, { path });
}

function sharedDisk(drive: MachineDrive, shared: SharedFile): Disk {
  return { drive, path: shared.path, shared, free: () => shared.close() };
}

/** Outside a jail, an absolute path in a vmstate cannot be made to lead anywhere else. */
function namesOf(drive: MachineDrive, jailed: boolean): string[] {
  const { recordedAs } = drive;
  return recordedAs && (jailed || !isAbsolute(recordedAs))
    ? [fileNameOf(drive), recordedAs]
    : [fileNameOf(drive)];
}
