import { availableParallelism } from 'node:os';
import { VmforkError } from '../base/errors.js';

/** Memory that is promised to VMs which have not started yet. Disposing of it gives back what is left. */
export interface Reservation extends Disposable {
  /** For when one of them has started, and so shows in what is available. */
  releaseOne(): void;
}

const mib = 2 ** 20;
/** What a Firecracker costs before its guest touches anything. KVM keeps tables for all of a guest's memory. */
const processBytes = 2 * mib;
const guestBytesPerTableByte = 256;
/** The pool leaves this much more free, so that its idle processes never refuse a VM. */
const poolMarginBytes = 32 * mib;
/** Guests take memory no faster than this, so a reading with much to spare holds for a while. */
const maxBytesPerMs = 4 * mib * availableParallelism();
const maxReadingAgeMs = 100;

/** Refuses a start before the kernel would have to choose a running VM to kill. */
export class Admission {
  readonly availableBytes: () => number;
  readonly #minFreeBytes: number;
  #reservedBytes = 0;
  #reading = { bytes: 0, at: Number.NEGATIVE_INFINITY };

  constructor(availableBytes: () => number, minFreeMiB: number) {
    this.availableBytes = availableBytes;
    this.#minFreeBytes = minFreeMiB * mib;
  }

  reserve(count: number, guestBytes: number): Reservation {
    const each = processBytes + guestBytes / guestBytesPerTableByte;
    this.#check(this.#read() - this.#reservedBytes, count, count * each);
    this.#reservedBytes += count * each;
    let left = count;
    const release = (wanted: number): void => {
      const released = Math.min(wanted, left);
      left -= released;
      this.#reservedBytes -= released * each;
    };
    return { releaseOne: () => release(1), [Symbol.dispose]: () => release(left) };
  }

  /** For a start that has a reservation, since running guests may have taken the memory meanwhile. */
  recheck(): void {
    const ageMs = performance.now() - this.#reading.at;
    if (ageMs < maxReadingAgeMs && this.#reading.bytes - ageMs * maxBytesPerMs >= this.#minFreeBytes) return;
    this.#check(this.#read(), 1, 0);
  }

  hasSpareRoom(): boolean {
    return this.availableBytes() - this.#reservedBytes >= this.#minFreeBytes + poolMarginBytes;
  }

  #read(): number {
    this.#reading = { bytes: this.availableBytes(), at: performance.now() };
    return this.#reading.bytes;
  }

  #check(freeBytes: number, count: number, neededBytes: number): void {
    if (freeBytes - neededBytes >= this.#minFreeBytes) return;
    const freeMiB = Math.max(0, Math.floor(freeBytes / mib));
    const message = `The host, or the cgroup of this process, has ${freeMiB} MiB of memory available, too little to start ${count} more and keep ${this.#minFreeBytes / mib} MiB free. Close some VMs, or lower minFreeMiB.`;
    throw new VmforkError('RESOURCE_LIMIT', message, { freeMiB });
  }
}
