// Connections between hosts: TLS with a key that both derive from the fleet's secret, so there is no
// certificate to issue. The key names the host that listens, so nothing reaches its successor by mistake.
import { createHmac } from 'node:crypto';
import { once } from 'node:events';
import { createConnection, type Socket } from 'node:net';
import { connect, createServer, type Server } from 'node:tls';
import { VmforkError } from '../base/errors.js';
import { closeLostClients } from '../base/lost-clients.js';
import type { Member } from './tables/hosts.js';

/** Only this version lets the cipher rule out a handshake with certificates. */
const suite = {
  ciphers: 'ECDHE-PSK-CHACHA20-POLY1305',
  minVersion: 'TLSv1.2',
  maxVersion: 'TLSv1.2',
} as const;
const handshakeTimeoutMs = 3000;
const keepAliveMs = 10_000;
const maxConnections = 32_768;

export function createPeerServer(
  secret: string,
  ownId: () => string,
  accept: (socket: Socket) => void,
): Server {
  const server = createServer(
    {
      ...{ ...suite, handshakeTimeout: handshakeTimeoutMs, allowHalfOpen: true },
      ...{ noDelay: true, keepAlive: true, keepAliveInitialDelay: keepAliveMs },
      pskCallback: () => keyOf(secret, ownId()),
    },
    accept,
  );
  server.maxConnections = maxConnections;
  closeLostClients(server, 'secureConnection');
  return server.on('tlsClientError', (_error, socket) => socket.destroy());
}

export async function connectPeer(
  secret: string,
  { id, name, address, port }: Pick<Member, 'id' | 'name' | 'address' | 'port'>,
): Promise<Socket> {
  const tcp = createConnection({ host: address, port });
  const socket = connect({
    ...{ ...suite, socket: tcp },
    pskCallback: () => ({ identity: 'vmfork', psk: keyOf(secret, id) }),
    checkServerIdentity: () => undefined,
  });
  try {
    await once(socket, 'secureConnect', { signal: AbortSignal.timeout(handshakeTimeoutMs) });
    resetIfAbandoned(socket, tcp);
    return socket.setMaxListeners(0).setNoDelay().setKeepAlive(true, keepAliveMs);
  } catch (cause) {
    socket.destroy();
    throw unreached(`${name} at ${address}:${port}`, cause);
  }
}

/** A plain close waits behind the bytes that a guest holds back, so its host would not learn of it for minutes. */
function resetIfAbandoned(socket: Socket, tcp: Socket): void {
  // TLS must be the one to close its socket: Node can crash if that is reset under it.
  const { destroy } = tcp;
  tcp.destroy = (error) => {
    tcp.destroy = destroy;
    return error || socket.writableEnded ? tcp.destroy(error) : tcp.resetAndDestroy();
  };
}

/** It had no request, so that may be sent again. */
export function unreached(host: string, cause?: unknown): VmforkError {
  const message = `The host ${host} cannot be reached. Try again, and see "vmfork hosts".`;
  return new VmforkError('CLOSED', message, { cause, unstarted: true });
}

function keyOf(secret: string, host: string): Buffer {
  return createHmac('sha256', secret).update(host).digest();
}
