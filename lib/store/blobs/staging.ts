import { link } from 'node:fs/promises';
import { cloneFile } from '../../base/clone-file.js';
import { hasCode, VmforkError } from '../../base/errors.js';
import { Semaphore, throwIfAborted } from '../../base/waiting.js';
import type { MemoryLayer } from '../../memory/index.js';
import { finishAll, syncPath, temporaryDirectory } from '../file-system.js';
import { diskFile, layerFile } from '../layout.js';
import { stagedPath } from './published.js';
import type { SharedFile } from './shared-file.js';

/** Half of libuv's threads, so that a deep stack does not hold up the process's other file work. */
const filesAtOnce = 2;

/** A directory in which new blobs are flushed, before the catalogue takes them in. */
export class Staging implements AsyncDisposable {
  readonly dir: string;
  readonly #directory: AsyncDisposable;
  /** Ways to write a blob, flushed, to a given path. */
  readonly #offered = new Map<string, (path: string) => Promise<void>>();
  readonly #staged = new Set<string>();

  private constructor(directory: { path: string } & AsyncDisposable) {
    this.dir = directory.path;
    this.#directory = directory;
  }

  static async create(scratchDir: string): Promise<Staging> {
    return new Staging(await temporaryDirectory(scratchDir));
  }

  /** Borrows them, in case the store lacks one. */
  offer(layers: readonly MemoryLayer[], disks: readonly SharedFile[] = []): void {
    for (const layer of layers)
      this.#offered.set(layerFile(layer.id), (path) => layer.saveAs(path, { durable: true }));
    for (const disk of disks) {
      this.#offered.set(diskFile(disk.id), async (path) => {
        await linkOrClone(disk.path, path);
        await syncPath(path);
      });
    }
  }

  /** Nothing unless it is staged. */
  pathOf(name: string): string | undefined {
    return this.#staged.has(name) ? stagedPath(this.dir, name) : undefined;
  }

  async stage(names: readonly string[], signal: AbortSignal | undefined): Promise<void> {
    const turns = new Semaphore(filesAtOnce);
    await finishAll(names.map((name) => turns.run(() => this.#stageOne(name), signal)));
  }

  /**
   * Tries a transaction, stages the blobs that it misses, and tries again. It can miss more the second time,
   * when another process has just deleted a snapshot; a blob that is open here can always be staged.
   */
  async commit<Result extends { missing: string[] }>(
    transaction: () => Promise<Result>,
    signal: AbortSignal | undefined,
  ): Promise<Result> {
    for (;;) {
      throwIfAborted(signal);
      const result = await transaction();
      if (result.missing.length === 0) return result;
      await this.stage(result.missing, signal);
    }
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.#directory[Symbol.asyncDispose]();
  }

  async #stageOne(name: string): Promise<void> {
    const save = this.#offered.get(name);
    if (!save || this.#staged.has(name))
      throw new VmforkError('LAYER_DAMAGED', `${name} is gone from the store. Restore it from a copy.`);
    await save(stagedPath(this.dir, name));
    this.#staged.add(name);
  }
}

/** For files that never change. */
export async function linkOrClone(from: string, to: string): Promise<void> {
  try {
    await link(from, to);
  } catch (error) {
    if (!hasCode(error, 'EXDEV', 'EMLINK', 'EPERM')) throw error;
    await cloneFile(from, to);
  }
}
