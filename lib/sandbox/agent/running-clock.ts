import { checkInteger } from '../../base/arguments.js';
import type { Session } from './session.js';
import type { RequestOptions } from './settings.js';

const toleranceMs = 250;
const maxAttempts = 3;

/** A time for the guest. It is read when a request is encoded, which may be seconds after the call. */
export class RunningClock {
  readonly #offsetMs: number;
  #readAt = Number.NEGATIVE_INFINITY;

  constructor(time: number | Date | undefined) {
    const given = time instanceof Date ? time.getTime() : time;
    this.#offsetMs = given === undefined ? 0 : checkInteger('time', given, 0, 2 ** 42) - Date.now();
  }

  toJSON(): number {
    this.#readAt = performance.now();
    return Math.max(Date.now() + this.#offsetMs, 0);
  }

  /** A guest's clock is behind by as long as the request took to reach it, so a slow one is repeated. */
  async correct(session: Session, options: RequestOptions): Promise<void> {
    for (let count = 0; count < maxAttempts && performance.now() - this.#readAt > toleranceMs; count++) {
      await session.request('setTime', { timeMs: this }, options);
    }
  }
}
