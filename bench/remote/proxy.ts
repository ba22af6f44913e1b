import { once } from 'node:events';
import { Agent, createServer, type IncomingMessage, request, type ServerResponse } from 'node:http';
import type { AddressInfo } from 'node:net';
import { buffer } from 'node:stream/consumers';
import { setTimeout as sleep } from 'node:timers/promises';

export interface Exchange {
  method: string;
  path: string;
  sentBytes: number;
  receivedBytes: number;
  beganAt: number;
  endedAt: number;
}

export interface Answer {
  status: number;
  body: Buffer;
}

export interface ProxyOptions {
  /** Added to each request. */
  delayMs?: number;
  /** Shared by all connections, in each direction. */
  bytesPerSecond?: number;
}

const sliceBytes = 256 * 1024;

/** Stands between a client and a bucket on loopback, as a network would. */
export class BucketProxy implements Disposable {
  readonly exchanges: Exchange[] = [];
  /** Decides each answer. `pass` asks the bucket, and a throw cuts the connection. */
  intercept: (exchange: Exchange, pass: () => Promise<Answer>) => Promise<Answer> = (_exchange, pass) =>
    pass();
  readonly #server = createServer((incoming, response) =>
    this.#serve(incoming, response).catch(() => response.destroy()),
  );
  readonly #agent = new Agent({ keepAlive: true });
  readonly #target: string;
  readonly #options: ProxyOptions;
  /** Until when each direction is taken. */
  readonly #busyUntil = { up: 0, down: 0 };

  private constructor(target: string, options: ProxyOptions) {
    this.#target = target;
    this.#options = options;
  }

  static async open(target: string, options: ProxyOptions = {}): Promise<BucketProxy> {
    const proxy = new BucketProxy(target, options);
    await once(proxy.#server.listen(0, '127.0.0.1'), 'listening');
    return proxy;
  }

  get endpoint(): string {
    return `http://127.0.0.1:${(this.#server.address() as AddressInfo).port}`;
  }

  [Symbol.dispose](): void {
    this.#server.close().closeAllConnections();
    this.#agent.destroy();
  }

  async #serve(incoming: IncomingMessage, response: ServerResponse): Promise<void> {
    const { method = '', url: path = '', headers } = incoming;
    const exchange = {
      method,
      path,
      sentBytes: 0,
      receivedBytes: 0,
      beganAt: performance.now(),
      endedAt: Number.POSITIVE_INFINITY,
    };
    this.exchanges.push(exchange);
    const sent = await buffer(incoming);
    exchange.sentBytes = sent.length;
    await this.#carry('up', sent.length);
    if (this.#options.delayMs) await sleep(this.#options.delayMs);
    const { status, body } = await this.intercept(exchange, async () => {
      const outgoing = request(this.#target, { method, path, headers, agent: this.#agent }).end(sent);
      const [reply] = (await once(outgoing, 'response')) as [IncomingMessage];
      const chunks: Buffer[] = await reply.toArray();
      return { status: reply.statusCode as number, body: Buffer.concat(chunks) };
    });
    response.writeHead(status, { 'content-length': body.length });
    for (let at = 0; at < body.length && !response.destroyed; at += sliceBytes) {
      const slice = body.subarray(at, at + sliceBytes);
      await this.#carry('down', slice.length);
      exchange.receivedBytes += slice.length;
      response.write(slice);
    }
    exchange.endedAt = performance.now();
    response.end();
  }

  async #carry(direction: 'up' | 'down', bytes: number): Promise<void> {
    const { bytesPerSecond } = this.#options;
    if (!bytesPerSecond) return;
    const now = performance.now();
    this.#busyUntil[direction] = Math.max(this.#busyUntil[direction], now) + (1000 * bytes) / bytesPerSecond;
    if (this.#busyUntil[direction] - now >= 1) await sleep(this.#busyUntil[direction] - now);
  }
}

/** The longest chain of exchanges of which each began after the one before had ended. */
export function roundTripsInARow(exchanges: readonly Exchange[]): number {
  let [count, free] = [0, 0];
  for (const { beganAt, endedAt } of exchanges.toSorted((a, b) => a.endedAt - b.endedAt)) {
    if (beganAt >= free) [count, free] = [count + 1, endedAt];
  }
  return count;
}
