import { native } from '../base/native.js';
import type { NativeView } from '../base/native-types.js';
import { deferred } from '../base/waiting.js';
import type { FlatCopy } from './flat-copy.js';
import { ServedGuest } from './guest.js';
import type { ByteRange } from './options.js';
import type { GuestStats } from './stats.js';

/** `lazy` memory is filled through userfaultfd; `mapped` memory is a private mapping of a flat file. */
export type ViewMode = 'lazy' | 'mapped';

/** `shared` memory is filled through userfaultfd too, but relatives hold one copy of what none has changed. */
export type MemoryMode = 'shared' | ViewMode;

/** The kernel serves a mapped view's faults, so it has no counters. */
export type ViewStats = ({ mode: 'lazy' } & GuestStats) | ({ mode: 'mapped' } & Partial<GuestStats>);

/** A private, copy-on-write copy of an image's bytes. */
export class MemoryView implements AsyncDisposable {
  readonly mode: ViewMode;
  readonly bytes: Uint8Array;
  /**
   * Settles when the view has closed. It rejects if a file changes under a lazy view. A thread cannot be
   * killed as a guest can, so what the view gave since the last turn of the event loop is then void.
   */
  readonly closed: Promise<void>;
  readonly #guest: ServedGuest<never> | undefined;
  readonly #copy: FlatCopy | undefined;
  readonly #ending = deferred();

  /** @internal */
  constructor({ buffer, guest }: NativeView, { offset, length }: ByteRange, copy?: FlatCopy) {
    this.mode = guest ? 'lazy' : 'mapped';
    this.bytes = new Uint8Array(buffer, offset, length);
    this.closed = this.#ending.promise;
    this.#copy = copy?.clone();
    this.#guest = guest && new ServedGuest(guest, neverFrozen, Promise.resolve());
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
    await this.#copy?.close();
    this.#ending.resolve();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}

function neverFrozen(): never {
  throw new TypeError('A view cannot be frozen.');
}

function failWith(
  guest: ServedGuest<never>,
  buffer: WeakRef<ArrayBuffer>,
  reject: (error: unknown) => void,
): void {
  guest.closed.catch((error) => {
    const reachable = buffer.deref();
    if (reachable) native().detach(reachable);
    reject(error);
  });
}
