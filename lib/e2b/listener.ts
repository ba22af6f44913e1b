import { once } from 'node:events';
import { createServer, type Server as HttpServer } from 'node:http';
import { createSecureServer } from 'node:http2';
import type { AddressInfo, Server, Socket } from 'node:net';
import { connectionsOf } from '../base/connections.js';
import { closeLostClients } from '../base/lost-clients.js';
import type { Limits } from './limits.js';
import type { GatewaySettings } from './settings.js';

export type Address = { host: string; port: number } | Server;

/** Python's SDK keeps idle connections for 300 s, and must be the first to close them. */
const idleMs = 620_000;
const headersTimeoutMs = 60_000;
const probeAfterMs = 60_000;
const backlog = 4096;

/** The one port: plain HTTP/1.1, or TLS with HTTP/2 and HTTP/1.1. */
export class Listener {
  readonly server: HttpServer;
  readonly #sockets: ReadonlySet<Socket>;

  constructor(tls: GatewaySettings['tls'], limits: Limits) {
    this.server = tls ? secureServer(tls, limits) : createServer();
    Object.assign(this.server, {
      keepAliveTimeout: idleMs,
      headersTimeout: headersTimeoutMs,
      // An upload or a command's input may take any time.
      requestTimeout: 0,
      maxConnections: limits.connections,
    });
    this.#sockets = connectionsOf(this.server);
    // Otherwise a client that has vanished would keep its streams.
    this.server.on('connection', (socket) => socket.setNoDelay(true).setKeepAlive(true, probeAfterMs));
    closeLostClients(this.server, tls ? 'secureConnection' : 'connection');
  }

  async listen(address: Address): Promise<number> {
    const where = 'port' in address ? { ...address, backlog } : address;
    await once(this.server.listen(where, backlog), 'listening');
    return (this.server.address() as AddressInfo).port;
  }

  /** Stops accepting at once, and cuts all connections after `grace`. */
  async close(grace: Promise<void>): Promise<void> {
    const closed = new Promise((resolve) => this.server.close(resolve));
    await grace;
    for (const socket of this.#sockets) socket.destroy();
    await closed;
  }
}

function secureServer(tls: { cert: string; key: string }, { streams }: Limits): HttpServer {
  const server = createSecureServer({
    ...tls,
    allowHTTP1: true,
    // In MB. Past it Node refuses new streams, and each slow reader holds a piece of output.
    maxSessionMemory: 1024,
    // More than the gateway's own limit, so that a kill still gets through.
    settings: { maxConcurrentStreams: streams + 1024, initialWindowSize: 2 ** 18 },
  });
  server.on('session', (session) => {
    session.setLocalWindowSize(2 ** 24);
    session.setTimeout(idleMs, () => session.close());
  });
  return server as unknown as HttpServer;
}
