import { checkOptions } from '../base/arguments.js';
import { VmforkError } from '../base/errors.js';
import { holding, native } from '../base/native.js';
import type { Handle, NativeCounters, NativeGuest } from '../base/native-types.js';
import { abortable, ignore, optional, throwIfAborted, type WaitOptions } from '../base/waiting.js';
import { MemoryImage } from './image.js';
import { checkTarget, type LayerTarget } from './options.js';

/** From reading a fault to having resolved it, in microseconds. Percentiles are upper bounds of buckets. */
export interface FaultLatency {
  p50Us: number;
  p99Us: number;
  maxUs: number;
  histogram: { upToUs: number; count: number }[];
}

export interface GuestStats extends Omit<NativeCounters, 'histogram'> {
  /** Both kinds together. */
  faults: number;
  latency: FaultLatency;
}

export interface FreezeOptions extends LayerTarget, WaitOptions {}

/** A frozen instant. Its image is usable at once; until `drained` it depends on the guest's process. */
export interface MemoryCapture extends AsyncDisposable {
  readonly image: MemoryImage;
  readonly drained: Promise<void>;
  /** Closes the image, which cancels the drain unless something else uses it. */
  close(): Promise<void>;
}

/** A process whose memory we serve. It dies with this process, since it could not go on without it. */
export class MemoryGuest implements AsyncDisposable {
  readonly pid: number;
  /** Why `freeze` cannot work, if so. */
  readonly cannotFreeze: string | undefined;
  /** Settles when the process has gone. It rejects if we killed it because its memory could not be served. */
  readonly closed: Promise<void>;
  readonly #handle: Handle<'guest'>;
  #lastStats: GuestStats | undefined;
  #failure: unknown;

  /** @internal */
  constructor({ handle, pid, whyUntracked }: NativeGuest, imageDrained?: Promise<void>) {
    this.pid = pid;
    this.cannotFreeze = whyUntracked || undefined;
    this.#handle = handle;
    const ended = native().guestClosed(handle);
    this.closed = optional(ended.finally(() => this.#finish()).then(() => this.#throwFailure()));
    // Its next fault would kill it anyway, at a time that nobody could foresee.
    imageDrained?.catch((error) => {
      if (this.hasEnded) return;
      this.#failure = error;
      native().closeGuest(handle);
    });
  }

  get hasEnded(): boolean {
    return this.#lastStats !== undefined;
  }

  stats(): GuestStats {
    if (this.#lastStats) return this.#lastStats;
    const { histogram, ...counters } = native().guestCounters(this.#handle);
    const faults = counters.missingFaults + counters.writeFaults;
    return { faults, ...counters, latency: summarise(histogram) };
  }

  /** Write-protects dirty memory while the guest runs, so that `freeze` has little left to do. */
  async protectAhead(options: WaitOptions = {}): Promise<void> {
    const { signal } = checkOptions('options', options, ['signal']);
    await abortable(native().protectAhead(this.#alive), signal);
  }

  /** Captures the memory of a paused guest, after its vmstate was saved. It may resume once this resolves. */
  async freeze(options: FreezeOptions = {}): Promise<MemoryCapture> {
    throwIfAborted(checkOptions('options', options, ['path', 'dir', 'signal']).signal);
    const image = MemoryImage.adopt(await native().freeze(this.#alive, checkTarget(options)));
    const close = (): Promise<void> => image.close();
    return { image, drained: image.drained, close, [Symbol.asyncDispose]: close };
  }

  /** Kills the process. Captures of it that are not drained fail. */
  async close(): Promise<void> {
    if (!this.hasEnded) native().closeGuest(this.#handle);
    await holding(this.closed).catch(ignore);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  get #alive(): Handle<'guest'> {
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

function summarise(histogram: NativeCounters['histogram']): FaultLatency {
  const total = histogram.reduce((sum, { count }) => sum + count, 0);
  const percentile = (share: number): number => {
    let seen = 0;
    for (const { upToUs, count } of histogram) {
      seen += count;
      if (seen >= share * total) return upToUs;
    }
    return 0;
  };
  return { p50Us: percentile(0.5), p99Us: percentile(0.99), maxUs: percentile(1), histogram };
}
