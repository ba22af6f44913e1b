// What makes a request succeed though the bucket is slow or fails now and then.
import { setTimeout as sleep } from 'node:timers/promises';
import { VmforkError } from '../base/errors.js';
import { linkSignals } from '../base/scope.js';
import { deferred, ended, throwIfAborted } from '../base/waiting.js';
import { Connection, type Reply, type Request } from './connection.js';
import type { RemoteSettings } from './options.js';

const maxCopies = 3;
/** Copies of larger reads would add to the load that makes them slow. */
const maxCopiedBytes = 2 * 2 ** 20;
/** Each try waits twice as long, so that a bucket that is merely slow gets to answer. */
const firstSilenceMs = 10_000;
const [minStallMs, maxStallMs] = [200, 2000];
/** A bucket that has never answered is more likely misspelt than down. */
const triesWithoutContact = 3;
/** The deadline is for each of these. */
const bytesInTime = 8 * 2 ** 20;
const passingCodes = /<Code>(RequestTimeout|BadDigest|XAmzContentSHA256Mismatch)</;

export class Requests {
  readonly #settings: RemoteSettings;
  readonly #connection: Connection;
  /** A moving average of the time until a reply begins. */
  #latencyMs = maxStallMs / 8;
  #hasAnswered = false;

  constructor(settings: RemoteSettings) {
    this.#settings = settings;
    this.#connection = new Connection(settings);
  }

  /** Gives the first reply that another try would not change. */
  async send(request: Request, signal: AbortSignal): Promise<Reply> {
    const { url, base } = this.#settings;
    const timeoutMs = this.#settings.timeoutMs * Math.ceil((request.body?.length || 1) / bytesInTime);
    using stop = linkSignals(signal);
    const deadline = setTimeout(() => stop.abort(), timeoutMs);
    let why = 'it did not answer';
    try {
      for (let tries = 1; !stop.signal.aborted; tries++) {
        const silenceMs = Math.min(firstSilenceMs * 2 ** (tries - 1), Math.ceil(timeoutMs / 2));
        try {
          const reply = await (request.method === 'GET' && !isBulk(request)
            ? this.#sendCopies(request, stop.signal, silenceMs)
            : this.#connection.send(request, stop.signal, silenceMs));
          this.#hasAnswered = true;
          if (!mayPass(reply)) return reply;
          why = `it answered with status ${reply.status}`;
        } catch (error) {
          if (stop.signal.aborted) break;
          if (error instanceof VmforkError || error instanceof TypeError) throw error;
          why = (error as Error).message || String((error as NodeJS.ErrnoException).code);
        }
        if (!this.#hasAnswered && tries >= triesWithoutContact) break;
        await ended(sleep(Math.random() * Math.min(25 * 2 ** tries, 2000), undefined, stop));
      }
    } finally {
      clearTimeout(deadline);
    }
    throwIfAborted(signal);
    const message = `A request to ${url} at ${base.host} failed: ${why}. Check the endpoint and the network, or raise remote.timeoutMs.`;
    throw new VmforkError('REMOTE_FAILED', message);
  }

  close(): void {
    this.#connection.close();
  }

  /** A read that stalls is sent again beside itself, and the first reply wins. */
  async #sendCopies(request: Request, signal: AbortSignal, silenceMs: number): Promise<Reply> {
    using losers = linkSignals(signal);
    const winner = deferred<Reply>();
    let [sent, failed, isStalled] = [0, 0, false];
    const sendCopy = (): void => {
      let began: number | undefined = performance.now();
      sent++;
      const onBytes = (): void => {
        if (began !== undefined) this.#latencyMs += (performance.now() - began - this.#latencyMs) / 8;
        [began, isStalled] = [undefined, false];
        stall.refresh();
      };
      this.#connection.send(request, losers.signal, silenceMs, onBytes).then(winner.resolve, (error) => {
        if (++failed === sent) winner.reject(error);
      });
    };
    const stall = setTimeout(
      () => {
        isStalled = true;
        // After a busy moment of our own, bytes may be waiting to be read.
        setImmediate(() => isStalled && sent < maxCopies && !losers.signal.aborted && sendCopy());
      },
      Math.min(Math.max(4 * this.#latencyMs, minStallMs), maxStallMs),
    );
    sendCopy();
    try {
      return await winner.promise;
    } finally {
      clearTimeout(stall);
      losers.abort();
    }
  }
}

function isBulk({ headers, maxReplyBytes }: Request): boolean {
  return headers?.range !== undefined && maxReplyBytes > maxCopiedBytes;
}

function mayPass({ status, body }: Reply): boolean {
  if (status === 400) return passingCodes.test(body.toString());
  return [408, 409, 429].includes(status) || (status >= 500 && status !== 501);
}
