import type { FirecrackerProcess } from '../firecracker/process.js';
import type { MemoryImage } from '../memory/index.js';
import { DiskImage, SharedFile } from '../store/index.js';
import { type DiskCapture, newDiskPath, type Writable } from './disk.js';

/** A drive that is a plain file. A capture clones it inside the pause, by reflink or by a sparse copy. */
export class ClonedDrive implements Writable {
  readonly path: string;
  readonly #scratchDir: string;
  /** The latest layers of this disk, so that a snapshot stores only what differs from them. */
  #base: MemoryImage | undefined;
  #isClosed = false;

  /** Clones `base`. */
  constructor(path: string, scratchDir: string, base?: MemoryImage) {
    this.path = path;
    this.#scratchDir = scratchDir;
    this.#base = base?.clone();
  }

  async showTo({ env }: FirecrackerProcess, name: string): Promise<void> {
    env.share(name, this.path, 'write');
  }

  async prepare(): Promise<DiskCapture> {
    const file = new SharedFile(newDiskPath(this.#scratchDir));
    return {
      clone: { from: this.path, to: file.path },
      image: async () =>
        DiskImage.ofFile(file, this.#scratchDir, this.#base, (layers) => this.#buildOn(layers)),
      close: () => file.close(),
    };
  }

  async close(): Promise<void> {
    this.#isClosed = true;
    await this.#base?.close();
  }

  #buildOn(layers: MemoryImage): void {
    if (this.#isClosed) return;
    void this.#base?.close();
    this.#base = layers.clone();
  }
}
