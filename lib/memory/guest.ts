import { checkOptions } from '../base/arguments.js';
import { VmforkError } from '../base/errors.js';
import { holding, native } from '../base/native.js';
import type { Handle, NativeGuest, SharedPages } from '../base/native-types.js';
import { abortable, ended, optional, throwIfAborted, type WaitOptions } from '../base/waiting.js';
import { type ByteRange, checkTarget, type LayerTarget, pageBytes } from './options.js';
import { type GuestStats, statsOf } from './stats.js';

export interface FreezeOptions extends LayerTarget, WaitOptions {}

/** What a guest needs of the images that it gives, which can in turn be served to guests. */
export interface Drainable {
  readonly drained: Promise<void>;
  close(): Promise<void>;
}

/** A frozen instant. Its image is usable at once; until `drained` it depends on the guest's process. */
export interface Frozen<Image> extends AsyncDisposable {
  readonly image: Image;
  readonly drained: Promise<void>;
  /** Closes the image, which cancels the drain unless something else uses it. */
  close(): Promise<void>;
}

/** A process whose memory we serve. It dies with this process, since it could not go on without it. */
export class ServedGuest<Image extends Drainable> implements AsyncDisposable {
  readonly pid: number;
  /** Why `freeze` cannot work, if so. */
  readonly cannotFreeze: string | undefined;
  /** @internal */
  readonly isShared: boolean;
  /** @internal Why its memory is private, if it was meant to be shared. */
  readonly whyNotShared: string | undefined;
  /** @internal Why a discard cannot wait until what it takes has been set aside, if so. */
  readonly whyUnguarded: string | undefined;
  /** Settles when the process has gone. It rejects if we killed it because its memory could not be served. */
  readonly closed: Promise<void>;
  readonly #handle: Handle<'guest'>;
  readonly #toImage: (handle: Handle<'image'>) => Image;
  #lastStats: GuestStats | undefined;
  #failure: unknown;

  /** @internal */
  constructor(
    { handle, pid, whyUntracked, isShared, whyNotShared, whyUnguarded }: NativeGuest,
    toImage: (handle: Handle<'image'>) => Image,
    imageDrained: Promise<void>,
  ) {
    this.pid = pid;
    this.cannotFreeze = whyUntracked || undefined;
    this.isShared = isShared;
    this.whyNotShared = whyNotShared || undefined;
    this.whyUnguarded = whyUnguarded || undefined;
    this.#handle = handle;
    this.#toImage = toImage;
    const gone = native().guestClosed(handle);
    this.closed = optional(gone.finally(() => this.#finish()).then(() => this.#throwFailure()));
    // Its next fault would kill it anyway, at a time that nobody could foresee.
    imageDrained.catch((error) => {
      if (this.hasEnded) return;
      this.#failure = error;
      native().closeGuest(handle);
    });
  }

  get hasEnded(): boolean {
    return this.#lastStats !== undefined;
  }

  stats(): GuestStats {
    return this.#lastStats ?? statsOf(this.#handle);
  }

  /** @internal Whether it has used so much of the budget that its next capture should wait for its drains. */
  get isPressed(): boolean {
    return !this.hasEnded && native().isGuestPressed(this.#handle);
  }

  /** @internal */
  get sharedPages(): SharedPages | undefined {
    return this.hasEnded ? undefined : native().sharedPagesOf(this.#handle);
  }

  /** @internal Lets its process end without waiting for its drains, which then fail. */
  abandonCaptures(): void {
    if (!this.hasEnded) native().abandonCaptures(this.#handle);
  }

  /** Write-protects dirty memory while the guest runs, so that `freeze` has little left to do. */
  async protectAhead(options: WaitOptions = {}): Promise<void> {
    const { signal } = checkOptions('options', options, ['signal']);
    await abortable(native().protectAhead(this.handle), signal);
  }

  /**
   * @internal Later captures hold zeros for what the running guest lists as unused. What it writes to while
   * it lists, or afterwards, is kept. Calls must take turns.
   */
  async leaveOut(list: () => AsyncIterable<readonly ByteRange[]>): Promise<void> {
    await native().startListing(this.handle);
    for await (const ranges of list()) {
      const pages = ranges.map(({ offset, length }) => {
        const first = Math.ceil(offset / pageBytes);
        return { first, count: Math.max(0, Math.floor((offset + length) / pageBytes) - first) };
      });
      await native().markFree(this.handle, pages);
    }
  }

  /** Captures the memory of a paused guest, after its vmstate was saved. It may resume once this resolves. */
  async freeze(options: FreezeOptions = {}): Promise<Frozen<Image>> {
    throwIfAborted(checkOptions('options', options, ['path', 'dir', 'signal']).signal);
    const image = this.#toImage(await native().freeze(this.handle, checkTarget(options)));
    const close = (): Promise<void> => image.close();
    return { image, drained: image.drained, close, [Symbol.asyncDispose]: close };
  }

  /** Kills the process. Captures of it that are not drained fail. */
  async close(): Promise<void> {
    if (!this.hasEnded) native().closeGuest(this.#handle);
    await holding(ended(this.closed));
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** @internal */
  get handle(): Handle<'guest'> {
    if (!this.hasEnded) return this.#handle;
    throw new VmforkError('PARENT_LOST', `Process ${this.pid} has ended, and its memory with it.`, {
      pid: this.pid,
    });
  }

  #finish(): Promise<void> {
    this.#lastStats = this.stats();
    return native().release(this.#handle);
  }

  #throwFailure(): void {
    if (this.#failure) throw this.#failure;
  }
}
