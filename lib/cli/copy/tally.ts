import { VmforkError } from '../../base/errors.js';
import type { Output } from '../output.js';
import { counted, formatBytes } from '../text.js';

/** Counts what a copy has moved, and shows it. */
export class Tally {
  files = 0;
  bytes = 0;
  readonly #output: Output;
  readonly #maxBytes: number;

  constructor(output: Output, maxBytes: number) {
    this.#output = output;
    this.#maxBytes = maxBytes;
  }

  add(bytes: number): void {
    this.bytes += bytes;
    this.#output.progress(`Copied ${counted(this.files, 'file')}, ${formatBytes(this.bytes)}`);
    if (this.bytes <= this.#maxBytes) return;
    const message = `There is more than ${formatBytes(this.#maxBytes)} to copy. Raise --max-size.`;
    throw new VmforkError('RESOURCE_LIMIT', message);
  }
}
