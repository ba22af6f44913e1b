import { randomUUID } from 'node:crypto';
import { reporting } from '../base/diagnostics.js';
import { hasCode, VmforkError } from '../base/errors.js';
import { ended, Semaphore } from '../base/waiting.js';
import type { Bucket, Listed } from './bucket.js';

const removalTimeoutMs = 5000;

/**
 * An object that says what a process is doing, and lapses unless that renews it. It needs no conditional write:
 * of two who each write theirs and then look for the other's, at least one finds it.
 */
export class Marker implements AsyncDisposable {
  readonly #bucket: Bucket;
  readonly #key: string;
  readonly #lifeMs: number;
  readonly #content: () => unknown;
  readonly #closing = new AbortController();
  readonly #turns = new Semaphore(1);
  readonly #timer: NodeJS.Timeout;
  /** By the wall clock, which also runs while the machine sleeps. */
  #writtenAt: number | undefined;
  #hasLapsed = false;

  constructor(bucket: Bucket, folder: string, lifeSeconds: number, content: () => unknown = () => null) {
    this.#bucket = bucket;
    this.#key = `${folder}/${lifeSeconds}-${randomUUID()}`;
    this.#lifeMs = lifeSeconds * 1000;
    this.#content = content;
    this.#timer = setInterval(() => this.writeInBackground(), this.#lifeMs / 8).unref();
  }

  static isLive({ key, ageMs }: Listed): boolean {
    return !(ageMs > 1000 * Number(/\/(\d+)-/.exec(key)?.[1]));
  }

  write(): Promise<void> {
    return this.#turns.run(async () => {
      const began = Date.now();
      await this.#bucket.put(this.#key, Buffer.from(JSON.stringify(this.#content())), this.#closing.signal);
      this.#hasLapsed ||= this.#remainingMs() <= 0;
      this.#writtenAt = began;
    });
  }

  writeInBackground(): void {
    this.write().catch(
      (error) => hasCode(error, 'ABORTED') || reporting('writing a marker to the bucket')(error),
    );
  }

  /** A signal for a step that is only safe while others heed the marker. It throws if they may have ceased to. */
  guard(): AbortSignal {
    const remainingMs = this.#remainingMs();
    if (!this.#hasLapsed && remainingMs > 0) return AbortSignal.timeout(Math.ceil(remainingMs));
    const message = `This process was out of touch with ${this.#bucket.url} for too long to go on safely. Try again.`;
    throw new VmforkError('REMOTE_FAILED', message);
  }

  async [Symbol.asyncDispose](): Promise<void> {
    clearInterval(this.#timer);
    // A write that is cut short could still arrive after the removal.
    const deadline = AbortSignal.timeout(removalTimeoutMs);
    deadline.addEventListener('abort', () => this.#closing.abort());
    await ended(this.#turns.run(async () => undefined));
    this.#closing.abort();
    if (this.#writtenAt === undefined) return;
    await this.#bucket.delete(this.#key, deadline).catch(reporting('removing a marker from the bucket'));
  }

  /** Half of its life is left for requests that are under way. */
  #remainingMs(): number {
    return this.#lifeMs / 2 - (Date.now() - (this.#writtenAt ?? Date.now()));
  }
}
