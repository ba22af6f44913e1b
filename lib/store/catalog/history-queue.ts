import { report } from '../../base/diagnostics.js';
import { hasCode, unless, VmforkError } from '../../base/errors.js';
import { Scope } from '../../base/scope.js';
import { Semaphore } from '../../base/waiting.js';
import type { HistoryEntry } from './history.js';

export interface HistoryBatch {
  /** How many entries came before these. */
  first: number;
  entries: HistoryEntry[];
}

type Write = (batch: HistoryBatch, signal: AbortSignal | undefined, since: number) => Promise<void>;

/** Writing waits for a lull, so that it takes no CPU from the children of a fork. */
const lullMs = 80;
const maxDelayMs = 500;
/** A wake waits for at most one batch. */
const maxBatch = 500;
const maxBacklog = 100_000;

/** Holds the lineage's entries until they are written, so that neither a full disk nor a dead worker loses one. */
export class HistoryQueue {
  readonly #write: Write;
  readonly #scope = new Scope('store');
  readonly #turns = new Semaphore(1);
  readonly #entries: HistoryEntry[] = [];
  #first = 0;
  #timer: NodeJS.Timeout | undefined;
  #waitingSince = 0;

  constructor(write: Write) {
    this.#write = write;
  }

  /** The timer keeps the process alive, so history is not lost when a program ends without close(). */
  add(entry: HistoryEntry): void {
    if (this.#scope.isClosed) return;
    this.#entries.push(entry);
    const now = performance.now();
    if (!this.#timer) this.#waitingSince = now;
    else if (now + lullMs < this.#waitingSince + maxDelayMs) this.#timer.refresh();
    this.#timer ??= setTimeout(() => {
      this.#timer = undefined;
      const flushing = this.#scope.run(undefined, (signal) => this.flush(signal));
      this.#scope.background('writing the lineage', flushing.catch(unless('CLOSED')));
    }, lullMs);
  }

  /** Writes all that was added before. A full disk does not fail it, since the caller may be about to free some. */
  async flush(signal: AbortSignal | undefined): Promise<void> {
    if (this.#entries.length === 0) return;
    const [end, since] = [this.#first + this.#entries.length, performance.now()];
    await this.#turns.run(async () => {
      try {
        while (this.#first < end) {
          const entries = this.#entries.slice(0, maxBatch);
          await this.#write({ first: this.#first, entries }, signal, since);
          this.#drop(entries.length);
        }
      } catch (error) {
        if (!hasCode(error, 'ABORTED')) this.#trim();
        if (!hasCode(error, 'DISK_FULL')) throw error;
        report('writing the lineage, which is tried again', error);
      }
    }, signal);
  }

  get unwritten(): HistoryBatch {
    return { first: this.#first, entries: this.#entries };
  }

  /** Whatever is `unwritten` afterwards is left to the caller. */
  close(): Promise<void> {
    clearTimeout(this.#timer);
    return this.#scope.close();
  }

  #trim(): void {
    const excess = this.#entries.length - maxBacklog;
    if (excess <= 0) return;
    this.#drop(excess);
    const message = `The oldest ${excess} entries of the lineage were dropped, since they could not be written.`;
    report('writing the lineage', new VmforkError('RESOURCE_LIMIT', message));
  }

  #drop(count: number): void {
    this.#entries.splice(0, count);
    this.#first += count;
  }
}
