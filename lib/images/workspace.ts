import { mkdir, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { setImmediate } from 'node:timers/promises';
import { VmforkError } from '../base/errors.js';
import { throwIfAborted } from '../base/waiting.js';
import { maxEntries, tooManyEntries } from './tree.js';

const turnsAtOnce = 1000;
const maxHeaderMiB = 512;

/** The private directory of one build, and the signal that ends it. */
export class Workspace {
  readonly dir: string;
  readonly signal: AbortSignal | undefined;
  #files = 0;
  #turns = 0;

  constructor(dir: string, signal: AbortSignal | undefined) {
    this.dir = dir;
    this.signal = signal;
  }

  /** Files are numbered, so that no name from an image ever reaches the host. */
  newPath(): string {
    return join(this.dir, String(this.#files++));
  }

  async newDirectory(): Promise<string> {
    const path = this.newPath();
    await mkdir(path, { mode: 0o700 });
    return path;
  }

  /** For each turn of a loop over an image's entries, which must not hold up the event loop. */
  pace(): Promise<void> | undefined {
    throwIfAborted(this.signal);
    return ++this.#turns % turnsAtOnce === 0 ? setImmediate() : undefined;
  }

  async remove(): Promise<void> {
    await rm(this.dir, { recursive: true, force: true });
  }
}

/** Counts each entry before its bytes are read, so that a small archive cannot fill the disk or the memory. */
export class Budget {
  readonly #maxMiB: number;
  #bytes = 0;
  #headerBytes = 0;
  #entries = 0;

  constructor(maxMiB: number) {
    this.#maxMiB = maxMiB;
  }

  /** `headerBytes` are those of the entry's names and attributes, which stay in memory. */
  spend(bytes: number, headerBytes = 0): void {
    this.#headerBytes += headerBytes;
    this.#bytes += bytes;
    if (++this.#entries > maxEntries) throw tooManyEntries();
    if (this.#headerBytes > maxHeaderMiB * 2 ** 20) {
      const message = `The image's names and attributes take more than ${maxHeaderMiB} MiB. Put its data on a drive of its own.`;
      throw new VmforkError('RESOURCE_LIMIT', message, { maxHeaderMiB });
    }
    if (this.#bytes <= this.#maxMiB * 2 ** 20) return;
    const message = `The image unpacks to more than ${this.#maxMiB} MiB. If that is intended, raise maxRootMiB.`;
    throw new VmforkError('RESOURCE_LIMIT', message, { maxRootMiB: this.#maxMiB });
  }
}
