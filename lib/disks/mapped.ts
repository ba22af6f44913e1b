import { report } from '../base/diagnostics.js';
import { hasCode } from '../base/errors.js';
import { ended } from '../base/waiting.js';
import type { FirecrackerProcess } from '../firecracker/process.js';
import type { DiskImage } from '../store/index.js';
import type { Served } from './disk.js';
import type { DiskServer } from './server.js';
import { stackOf } from './stacks.js';

/** A VM that ends this soon after a failed read has ended of it. */
const blameMs = 5000;

/** A read-only image as one file of the disk server, which all of its VMs map, and so have in memory once. */
export class MappedImage {
  readonly #server: DiskServer;
  readonly #id: number;
  readonly #users = new Set<(error: Error) => void>();
  #lastFailure: { error: Error; at: number } | undefined;

  private constructor(server: DiskServer) {
    this.#server = server;
    this.#id = server.newId();
    server.listeners.set(this.#id, (error) => {
      this.#lastFailure = { error, at: performance.now() };
      // A failed fetch ends only a VM that needs that page, which the kernel sees to.
      if (hasCode(error, 'LAYER_DAMAGED', 'DISK_SERVER_LOST')) for (const fail of this.#users) fail(error);
      else if (error !== server.end) report('serving a drive', error);
    });
  }

  /** Borrowed from the image. */
  static of(image: DiskImage, server: DiskServer, signal: AbortSignal): Promise<MappedImage> {
    const open = async (life: AbortSignal): Promise<MappedImage> => {
      const stack = await stackOf(image, server, life);
      const mapped = new MappedImage(server);
      const opening = server.ask('open', [mapped.#id, stack.id, image.size, 1]);
      await server.inTime(opening, life).catch((error) => {
        void ended(opening).then(() => mapped.close());
        throw error;
      });
      return mapped;
    };
    return image.form(`mapped by ${server.pid}`, open, signal);
  }

  /** For one VM. */
  use(): Served {
    let fail: (error: Error) => void;
    return {
      path: this.#server.pathOf(this.#id),
      failed: new Promise((resolve) => {
        fail = resolve;
        this.#users.add(fail);
      }),
      whyUnreadable: () => {
        const last = this.#lastFailure;
        return last && performance.now() - last.at < blameMs ? last.error : undefined;
      },
      showTo: (process: FirecrackerProcess, name: string) => this.#server.show(this.#id, process, name),
      close: async () => void this.#users.delete(fail),
    };
  }

  close(): Promise<void> {
    this.#server.listeners.delete(this.#id);
    return this.#server.free('close', this.#id);
  }
}
