import { attemptAll } from '../base/diagnostics.js';
import { rethrow, VmforkError } from '../base/errors.js';
import { Reference } from '../base/reference.js';
import { allOrUndo } from '../base/waiting.js';
import type { FirecrackerProcess } from '../firecracker/process.js';
import {
  checkLinkedDrive,
  describeLinkedDrive,
  type LinkedDrive,
  type SavedState,
  type SharedFile,
} from '../store/index.js';
import { checkNotReplaced, type Disk, diskInPlace } from './disk.js';
import { type DriveSpec, fileNameOf, namesOf } from './drive.js';
import type { DiskProvider } from './provider.js';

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

  /** A child shares read-only files, and gets a disk of its own for each writable drive. */
  static fromSnapshot(
    drives: readonly DriveSpec[],
    state: SavedState,
    provider: DiskProvider,
    signal: AbortSignal,
  ): Promise<Disks> {
    return Disks.gather(
      drives.map(async (drive): Promise<Disk> => {
        const name = fileNameOf(drive);
        const image = drive.readOnly ? undefined : state.diskImage(name, provider.scratchDir);
        if (image) return provider.fromImage(drive, image, signal);
        const [file, link] = [state.files[name], state.linked[name]];
        if (file) return provider.readOnly(drive, file, signal);
        if (!link) {
          throw new VmforkError(
            'INVALID_FILE',
            `The snapshot lacks its drive "${drive.id}". Export it again.`,
          );
        }
        await checkLinkedDrive(link);
        if (!drive.readOnly) return provider.fromFile(drive, link.path, signal);
        const disk = await diskInPlace(drive, link.path);
        return { ...disk, identity: link.identity ?? disk.identity };
      }),
    );
  }

  /** Resolves if the VM cannot go on, as when the disk server has ended or a layer is damaged. */
  get failed(): Promise<Error> {
    return Promise.race(this.list.flatMap(({ writable, standIn }) => (writable ?? standIn)?.failed ?? []));
  }

  whyUnreadable(): Error | undefined {
    return this.list.map(({ standIn }) => standIn?.whyUnreadable?.()).find(Boolean);
  }

  /** The user's read-only files, which a jail must know of beforehand. */
  outside(jailed: boolean): Record<string, string> {
    return Object.fromEntries(
      this.#linked.flatMap(({ drive, path }) => namesOf(drive, jailed).map((name) => [name, path])),
    );
  }

  /** Shows a process all the others. */
  async showTo(process: FirecrackerProcess): Promise<void> {
    const { env } = process;
    for (const { drive, path, shared, writable, standIn } of this.list) {
      const served = writable ?? standIn;
      for (const name of namesOf(drive, env.owner !== undefined)) {
        if (served) await served.showTo(process, name);
        else if (shared) env.share(name, path, 'read');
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
