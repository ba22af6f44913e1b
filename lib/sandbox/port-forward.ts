import { once } from 'node:events';
import { type AddressInfo, createServer, type Server, type Socket } from 'node:net';
import { pipeline } from 'node:stream/promises';
import { checkInteger } from '../base/arguments.js';
import { closedError, rethrow } from '../base/errors.js';
import { ignore } from '../base/waiting.js';
import type { AgentClient } from './agent/client.js';

const loopback = '127.0.0.1';

/**
 * Makes a guest's ports reachable from the host, with or without a network. Any local user can connect to
 * them. Listening does not keep the process alive.
 */
export class PortForwarder implements AsyncDisposable {
  readonly #client: AgentClient;
  readonly #servers = new Map<number, Promise<Server>>();
  readonly #sockets = new Set<Socket>();
  #closed = false;

  constructor(client: AgentClient) {
    this.#client = client;
  }

  /** A host address such as `127.0.0.1:41234` that leads to `port` in the guest. It stays the same until `close()`. */
  async getHost(port: number): Promise<string> {
    checkInteger('port', port, 1, 65_535);
    if (this.#closed) throw closedError('port forwarder');
    const listening = this.#servers.get(port) ?? this.#listen(port);
    this.#servers.set(port, listening);
    const server = await listening;
    if (this.#closed) throw closedError('port forwarder');
    return `${loopback}:${(server.address() as AddressInfo).port}`;
  }

  /** Stops listening, and ends the open connections. */
  async close(): Promise<void> {
    this.#closed = true;
    for (const server of this.#servers.values()) (await server.catch(ignore))?.close();
    for (const socket of this.#sockets) socket.destroy();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  async #listen(port: number): Promise<Server> {
    const server = createServer({ allowHalfOpen: true, noDelay: true }, (socket) => {
      this.#sockets.add(socket);
      socket.on('error', ignore).on('close', () => this.#sockets.delete(socket));
      this.#forward(socket, port).catch(() => socket.destroy());
    });
    await once(server.listen({ port: 0, host: loopback, exclusive: true }), 'listening').catch((error) => {
      this.#servers.delete(port);
      rethrow(error);
    });
    return server.on('error', ignore).unref();
  }

  async #forward(socket: Socket, port: number): Promise<void> {
    const tunnel = await this.#client.connectPort(port);
    try {
      await Promise.all([pipeline(socket, tunnel), pipeline(tunnel, socket)]);
    } finally {
      tunnel.destroy();
    }
  }
}
