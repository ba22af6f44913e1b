import { native } from '../base/native.js';
import type { NativeView } from '../base/native-types.js';
import { deferred } from '../base/waiting.js';
import { type GuestStats, MemoryGuest } from './guest.js';
import type { ByteRange } from './options.js';

/** `lazy` memory is filled through userfaultfd; `mapped` memory is a private mapping of a flat file. */
export type MemoryMode = 'lazy' | 'mapped';

/** The kernel serves a mapped view's faults, so it has no counters. */
export type ViewStats = ({ mode: 'lazy' } & GuestStats) | ({ mode: 'mapped' } & Partial<GuestStats>);

/** A private, copy-on-write copy of an image's bytes. */
export class MemoryView implements AsyncDisposable {
  readonly mode: MemoryMode;
  readonly bytes: Uint8Array;
  /**
   * Settles when the view has closed. It rejects if a page of a lazy view could not be served. A thread cannot
   * be killed as a guest can, so what the view gave since the last turn of the event loop is then void.
   */
  readonly closed: Promise<void>;
  readonly #guest: MemoryGuest | undefined;
  readonly #releaseCopy: (() => Promise<void>) | undefined;
  readonly #ending = deferred();

  /** @internal */
  constructor(
    { buffer, guest }: NativeView,
    { offset, length }: ByteRange,
    releaseCopy?: () => Promise<void>,
  ) {
    this.mode = guest ? 'lazy' : 'mapped';
    this.bytes = new Uint8Array(buffer, offset, length);
    this.closed = this.#ending.promise;
    this.#releaseCopy = releaseCopy;
    this.#guest = guest && new MemoryGuest(guest);
    // Held weakly, so that a view that nobody closes can still be collected.
    if (this.#guest) failWith(this.#guest, new WeakRef(buffer), this.#ending.reject);
  }

  stats(): ViewStats {
    return this.#guest ? { mode: 'lazy', ...this.#guest.stats() } : { mode: 'mapped' };
  }

  /** Detaches `bytes`, whose length becomes 0. */
  async close(): Promise<void> {
    native().detach(this.bytes.buffer as ArrayBuffer);
    await this.#guest?.close();
    await this.#releaseCopy?.();
    this.#ending.resolve();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}

function failWith(guest: MemoryGuest, buffer: WeakRef<ArrayBuffer>, reject: (error: unknown) => void): void {
  guest.closed.catch((error) => {
    const reachable = buffer.deref();
    if (reachable) native().detach(reachable);
    reject(error);
  });
}
