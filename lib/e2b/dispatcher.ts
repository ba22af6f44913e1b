import type { IncomingMessage, ServerResponse } from 'node:http';
import type { Duplex } from 'node:stream';
import type { FastifyInstance } from 'fastify';
import { ApiError } from './context.js';
import { asDaemonFailure, offeredRoute, proxyToDaemon } from './daemon-proxy.js';
import { Envd } from './envd/envd.js';
import { type Refusal, toRefusal } from './failures.js';
import { closeWithConnection, cutShort, type Exchange, sendJson, whenClosed } from './http.js';
import { Metrics } from './metrics.js';
import { headOf, proxyToPort, upgradeToPort } from './port-proxy.js';
import { createRestApi, routeOf } from './rest/app.js';
import { type Destination, destinationOf } from './routing.js';
import type { Services } from './services.js';

/** Hands each request to its service, answers failures, and keeps count. Only REST goes through Fastify. */
export class Dispatcher {
  readonly ready: Promise<unknown>;
  readonly #services: Services;
  readonly #metrics: Metrics;
  readonly #rest: FastifyInstance;
  readonly #envd: Envd;
  #openRestCalls = 0;

  constructor(services: Services) {
    this.#services = services;
    this.#metrics = new Metrics(services);
    this.#rest = createRestApi(services, this.#metrics);
    this.#envd = new Envd(services);
    this.ready = Promise.resolve(this.#rest.ready());
  }

  get isBusy(): boolean {
    return this.#openRestCalls > 0;
  }

  readonly onRequest = async (request: IncomingMessage, response: ServerResponse): Promise<void> => {
    const [began, signal] = [performance.now(), whenClosed(response)];
    let destination: Destination | undefined;
    closeWithConnection(request, response);
    response.once('close', () =>
      this.#record(
        this.#nameOf(request, destination),
        response.headersSent ? response.statusCode : 499,
        began,
      ),
    );
    try {
      destination = destinationOf(request);
      await this.#serve(destination, { request, response, signal });
    } catch (error) {
      if (signal.aborted) return;
      if (response.headersSent) return cutShort(response);
      const refusal = this.#refusalFor(error);
      const { code, message, headers } = refusal;
      sendJson(
        response,
        code,
        destination?.to === 'daemon' ? asDaemonFailure(refusal) : { code, message },
        headers,
      );
    }
  };

  readonly onUpgrade = async (request: IncomingMessage, client: Duplex, head: Buffer): Promise<void> => {
    const [began, signal] = [performance.now(), whenClosed(client)];
    client
      .setMaxListeners(0)
      .on('error', () => client.destroy())
      .unshift(head);
    try {
      const destination = destinationOf(request);
      if (destination.to !== 'port') {
        throw new ApiError(400, "Only a connection to a sandbox's port can be upgraded. Leave out Upgrade.");
      }
      this.#record(
        'upgrade',
        await upgradeToPort(this.#services, destination, request, client, signal),
        began,
      );
    } catch (error) {
      const { code, message, headers } = this.#refusalFor(error);
      const body = JSON.stringify({ code, message });
      const content = { 'content-type': 'application/json', 'content-length': Buffer.byteLength(body) };
      client.resume().write(headOf(code, { ...headers, ...content, connection: 'close' }) + body);
      this.#record('upgrade', code, began);
    }
    client.end(() => client.destroy());
  };

  async close(): Promise<void> {
    this.#envd.close();
    await this.#rest.close();
  }

  async #serve(destination: Destination, exchange: Exchange): Promise<void> {
    if (destination.to === 'envd') return this.#envd.serve(destination.id, exchange);
    if (destination.to === 'port') return proxyToPort(this.#services, destination, exchange);
    if (destination.to === 'daemon') return proxyToDaemon(this.#services, exchange);
    this.#openRestCalls++;
    exchange.response.once('close', () => this.#openRestCalls--);
    await this.ready;
    this.#rest.routing(exchange.request, exchange.response);
  }

  #refusalFor(error: unknown): Refusal {
    const refusal = toRefusal(error);
    if (refusal.code === 500) this.#services.log.error({ err: error }, 'A request failed');
    return refusal;
  }

  /** Never the URL, which may hold a signature, and would make a metric of each path. */
  #nameOf(request: IncomingMessage, destination: Destination | undefined): string {
    if (destination?.to === 'port') return 'port';
    if (destination?.to === 'envd') return this.#envd.routeOf(request) ?? 'unknown';
    const path = destination?.to === 'daemon' ? offeredRoute(request)?.path : routeOf(request);
    return path ? `${request.method} ${path}` : 'unknown';
  }

  #record(route: string, status: number, began: number): void {
    const ms = performance.now() - began;
    this.#metrics.observe(route, status, ms / 1000);
    this.#services.log[status < 400 ? 'debug' : 'info']({ route, status, ms: Math.round(ms) }, 'Request');
  }
}
