import { once } from 'node:events';
import { type AddressInfo, createServer, type Server, type Socket } from 'node:net';
import { finished, pipeline } from 'node:stream/promises';
import { checkInteger } from '../base/arguments.js';
import { reporting } from '../base/diagnostics.js';
import { rethrow, unless } from '../base/errors.js';
import { closeLostClients } from '../base/lost-clients.js';
import { Scope } from '../base/scope.js';
import { optional } from '../base/waiting.js';
import type { AgentClient } from './agent/client.js';
import { checkPeerIsOwner } from './peer-user.js';

const loopback = '127.0.0.1';
/** For each port. A connection can hold a frame's body in each direction. */
const maxConnections = 1024;
/** How a client ends a connection early. */
const hangUps = ['ECONNRESET', 'EPIPE', 'ERR_STREAM_PREMATURE_CLOSE'];

/**
 * Makes a guest's ports reachable from the host, with or without a network. Only this user and root can
 * connect to them. Listening does not keep the process alive.
 */
export class PortForwarder implements AsyncDisposable {
  readonly #client: AgentClient;
  readonly #addresses = new Map<number, Promise<string>>();
  readonly #servers = new Set<Server>();
  readonly #scope = new Scope('port forwarder');

  constructor(client: AgentClient) {
    this.#client = client;
  }

  /** A host address such as `127.0.0.1:41234` that leads to `port` in the guest. It stays the same until `close()`. */
  async getHost(port: number): Promise<string> {
    checkInteger('port', port, 1, 65_535);
    this.#scope.throwIfClosed();
    const listening = this.#addresses.get(port) ?? this.#scope.finish(() => this.#listen(port));
    this.#addresses.set(port, listening);
    const address = await listening;
    this.#scope.throwIfClosed();
    return address;
  }

  /** Stops listening, and ends the open connections. */
  async close(): Promise<void> {
    await this.#scope.close();
    for (const server of this.#servers) server.close();
    this.#servers.clear();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  async #listen(port: number): Promise<string> {
    const during = `forwarding a guest's port ${port}`;
    const server = createServer({ allowHalfOpen: true, noDelay: true }, (socket) => {
      this.#scope
        .run(undefined, (signal) => this.#forward(socket, port, signal).catch(unless(...hangUps)))
        .catch(unless('CLOSED'))
        .catch(reporting(during))
        .finally(() => socket.destroy());
    });
    server.maxConnections = maxConnections;
    await once(server.listen({ port: 0, host: loopback, exclusive: true }), 'listening').catch((error) => {
      this.#addresses.delete(port);
      rethrow(error);
    });
    closeLostClients(server);
    this.#servers.add(server.on('error', reporting(during)).unref());
    return `${loopback}:${(server.address() as AddressInfo).port}`;
  }

  async #forward(socket: Socket, port: number, signal: AbortSignal): Promise<void> {
    // If it breaks before there is a tunnel, the pipelines get that failure.
    optional(finished(socket));
    await checkPeerIsOwner(socket);
    const tunnel = await this.#client.connectPort(port, { signal });
    try {
      await Promise.all([pipeline(socket, tunnel, { signal }), pipeline(tunnel, socket, { signal })]);
    } finally {
      tunnel.destroy();
    }
  }
}
