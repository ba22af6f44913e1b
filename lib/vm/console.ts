import { Duplex } from 'node:stream';
import { isolated } from '../base/waiting.js';
import type { Vmm } from '../firecracker/vmm.js';

const maxKeptBytes = 2 ** 18;

/**
 * A VM's serial port. It outlives rollbacks and suspensions. The guest never waits for a reader: output
 * that nobody takes is kept up to 256 KiB, and then the oldest goes.
 */
export class VmConsole extends Duplex {
  #vmm: Vmm | undefined;
  /** The latest output is at its start, and the last `#unread` bytes of that are not pushed yet. */
  #kept: Buffer = Buffer.alloc(0);
  #length = 0;
  #unread = 0;
  #isWanted = false;
  #hasEnded = false;
  #watch: ((chunk: Buffer) => void) | undefined;

  /** The last 256 KiB of output at most, whether or not it was read. */
  recent(): Buffer {
    return Buffer.from(this.#kept.subarray(Math.max(0, this.#length - maxKeptBytes), this.#length));
  }

  /** @internal */
  connect(vmm: Vmm | undefined): void {
    if (vmm === this.#vmm) return;
    this.#vmm?.onOutput(undefined);
    this.#vmm = vmm;
    vmm?.onOutput((chunk) => this.#receive(chunk));
  }

  /** @internal Ends the output, after what is still unread. */
  finish(): void {
    this.connect(undefined);
    this.#hasEnded = true;
    isolated(() => this.#deliver());
  }

  /** @internal Resolves when later output holds the text. It takes nothing away from readers. */
  printed(text: string): Promise<void> {
    const wanted = Buffer.from(text);
    return new Promise((resolve) => {
      this.#watch = (chunk) => {
        const from = Math.max(0, this.#length - chunk.length - wanted.length);
        if (!this.#kept.subarray(from, this.#length).includes(wanted)) return;
        this.#watch = undefined;
        resolve();
      };
    });
  }

  override _read(): void {
    this.#isWanted = true;
    this.#deliver();
  }

  /** Input for a VM that has no process is dropped, as a serial line drops it. */
  override _write(chunk: Buffer, _encoding: BufferEncoding, done: (error?: Error | null) => void): void {
    if (this.#vmm) this.#vmm.writeInput(chunk).then(() => done(), done);
    else done();
  }

  #receive(chunk: Buffer): void {
    if (this.#length + chunk.length > this.#kept.length) {
      const tail = this.#kept.subarray(Math.max(0, this.#length - maxKeptBytes), this.#length);
      this.#kept = Buffer.concat([tail], 2 * tail.length + chunk.length + 256);
      this.#length = tail.length;
    }
    this.#length += chunk.copy(this.#kept, this.#length);
    this.#unread = Math.min(this.#unread + chunk.length, maxKeptBytes);
    this.#watch?.(chunk);
    isolated(() => this.#deliver());
  }

  #deliver(): void {
    if (this.#isWanted && this.#unread > 0) {
      const chunk = Buffer.from(this.#kept.subarray(this.#length - this.#unread, this.#length));
      this.#unread = 0;
      this.#isWanted = false;
      if (this.push(chunk)) this.#isWanted = true;
    }
    if (this.#hasEnded && this.#unread === 0) this.push(null);
  }
}
