import { once } from 'node:events';
import type { AddressInfo, Server, Socket } from 'node:net';
import { fastify } from 'fastify';
import type { GatewaySettings } from './settings.js';

export interface Gateway {
  port: number;
  /** Serves a connection that another process accepted on the same port. */
  accept(socket: Socket): void;
  close(): Promise<void>;
}

export async function startGateway(
  settings: GatewaySettings,
  listen: { host: string; port: number } | Server,
): Promise<Gateway> {
  const app = fastify({ logger: { level: settings.logLevel ?? 'info' } });
  app.get('/health', (_request, reply) => reply.code(204).send());
  await app.ready();
  await once(app.server.listen(listen), 'listening');
  return {
    port: (app.server.address() as AddressInfo).port,
    accept: (socket) => void app.server.emit('connection', socket),
    close: () => app.close(),
  };
}
