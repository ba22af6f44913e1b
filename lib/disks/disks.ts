import { attemptAll } from '../base/diagnostics.js';
import { rethrow, VmforkError } from '../base/errors.js';
import { Reference } from '../base/reference.js';
import { allOrUndo } from '../base/waiting.js';
import type { ProcessEnv } from '../firecracker/process-env.js';
import {
  checkLinkedDrive,
  describeLinkedDrive,
  type LinkedDrive,
  type SavedState,
  type SharedFile,
} from '../store/index.js';
import { checkNotReplaced, copiedDisk, type Disk, diskInPlace, sharedDisk } from './disk.js';
import { type DriveSpec, fileNameOf, namesOf } from './drive.js';

/** A handle of the files behind one VM's drives. No two VMs ever write to the same one. */
export class Disks implements AsyncDisposable {
  readonly list: readonly Disk[];
  readonly #reference: Reference<readonly Disk[]>;

  private constructor(reference: Reference<readonly Disk[]>) {
    this.list = reference.value;
    this.#reference = reference;
  }

  static async gather(disks: Promise<Disk>[]): Promise<Disks> {
    const list = await allOrUndo(disks, (disk) => disk.free?.()).catch(rethrow);
    const free = (): Promise<void> =>
      attemptAll(
        'freeing a disk',
        list.map((disk) => disk.free?.()),
      );
    return new Disks(Reference.to<readonly Disk[]>('VM', list, free));
  }

  /** A child shares read-only files, and gets its own clone of each writable one. */
  static fromSnapshot(
    drives: readonly DriveSpec[],
    { files, linked }: SavedState,
    scratchDir: string,
    signal: AbortSignal,
  ): Promise<Disks> {
    return Disks.gather(
      drives.map(async (drive): Promise<Disk> => {
        const [file, link] = [files[fileNameOf(drive)], linked[fileNameOf(drive)]];
        if (file && drive.readOnly) return sharedDisk(drive, file);
        if (file) return copiedDisk(drive, file.path, scratchDir, signal);
        if (!link) {
          throw new VmforkError(
            'INVALID_FILE',
            `The snapshot lacks its drive "${drive.id}". Export it again.`,
          );
        }
        await checkLinkedDrive(link);
        if (!drive.readOnly) return copiedDisk(drive, link.path, scratchDir, signal);
        const disk = await diskInPlace(drive, link.path);
        return { ...disk, identity: link.identity ?? disk.identity };
      }),
    );
  }

  get writable(): Disk[] {
    return this.list.filter(({ drive }) => !drive.readOnly);
  }

  /** The user's read-only files, which a jail must know of beforehand. */
  outside(jailed: boolean): Record<string, string> {
    return Object.fromEntries(
      this.#linked.flatMap(({ drive, path }) => namesOf(drive, jailed).map((name) => [name, path])),
    );
  }

  /** Shows a process all the others. */
  shareWith(env: ProcessEnv): void {
    for (const { drive, path, shared } of this.list) {
      if (drive.readOnly && !shared) continue;
      for (const name of namesOf(drive, env.owner !== undefined)) {
        env.share(name, path, drive.readOnly ? 'read' : 'write');
      }
    }
  }

  async checkNotReplaced(): Promise<void> {
    for (const disk of this.list) await checkNotReplaced(disk);
  }

  /** What a snapshot records of the read-only drives. The files are borrowed from this handle. */
  async describeReadOnly(): Promise<{
    files: Record<string, SharedFile>;
    linked: Record<string, LinkedDrive>;
  }> {
    const files = this.list.flatMap(({ drive, shared }) => (shared ? [[fileNameOf(drive), shared]] : []));
    const linked = this.#linked.map(async ({ drive, path }) => [
      fileNameOf(drive),
      await describeLinkedDrive(path),
    ]);
    return { files: Object.fromEntries(files), linked: Object.fromEntries(await Promise.all(linked)) };
  }

  clone(): Disks {
    return new Disks(this.#reference.clone());
  }

  close(): Promise<void> {
    return this.#reference.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  get #linked(): Disk[] {
    return this.list.filter(({ drive, shared }) => drive.readOnly && !shared);
  }
}
