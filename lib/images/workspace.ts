import { open } from 'node:fs/promises';
import { join } from 'node:path';
import { VmforkError } from '../base/errors.js';
import { runTool } from '../base/run-tool.js';
import { throwIfAborted } from '../base/waiting.js';
import { maxEntries, tooManyEntries } from './tree.js';

/** The private directory of one build, and the signal that ends it. */
export class Workspace {
  readonly dir: string;
  readonly signal: AbortSignal | undefined;
  #files = 0;

  constructor(dir: string, signal: AbortSignal | undefined) {
    this.dir = dir;
    this.signal = signal;
  }

  /** Files are numbered, so that no name from an image reaches the host while the image is being read. */
  async store(chunks: AsyncIterable<Uint8Array> | Iterable<Uint8Array>): Promise<string> {
    const path = join(this.dir, String(this.#files++));
    const file = await open(path, 'wx', 0o600);
    try {
      for await (const chunk of chunks) {
        throwIfAborted(this.signal);
        await file.appendFile(chunk);
      }
    } finally {
      await file.close();
    }
    return path;
  }

  /** Node's own rm would start on every file at once, and stall the event loop on a large image. */
  async remove(): Promise<void> {
    await runTool({ program: 'rm', debianPackage: 'coreutils' }, ['-rf', '--', this.dir]);
  }
}

/** Counts each entry before its bytes are read, so that a small archive cannot fill the disk. */
export class Budget {
  readonly #maxMiB: number;
  #bytes = 0;
  #entries = 0;

  constructor(maxMiB: number) {
    this.#maxMiB = maxMiB;
  }

  spend(bytes: number): void {
    this.#bytes += bytes;
    if (++this.#entries > maxEntries) throw tooManyEntries();
    if (this.#bytes <= this.#maxMiB * 2 ** 20) return;
    const message = `The image unpacks to more than ${this.#maxMiB} MiB. If that is intended, raise maxRootMiB.`;
    throw new VmforkError('RESOURCE_LIMIT', message, { maxRootMiB: this.#maxMiB });
  }
}
