// Node misses the end of a connection that it has stopped reading: while a guest holds its bytes back, and for good
// after a write of HTTP/2 has failed. Its streams would keep their places.
import type { Server, Socket } from 'node:net';
import type { TLSSocket } from 'node:tls';
import { connectionsOf } from './connections.js';

const sweepMs = 3000;

export function closeLostClients(
  server: Server,
  event: 'connection' | 'secureConnection' = 'connection',
): void {
  const sockets = connectionsOf(server, event);
  const timer = setInterval(() => {
    for (const socket of sockets) if (isLost(socket)) socket.destroy();
  }, sweepMs).unref();
  server.once('close', () => clearInterval(timer));
}

function isLost(socket: Socket): boolean {
  // A tunnel that both ends have shut has no peer either, but may have bytes left for the guest.
  if (socket.writableEnded && (socket as TLSSocket).alpnProtocol !== 'h2') return false;
  // `remoteAddress` keeps its first answer, so only the handle can ask the kernel again.
  const { _handle: handle } = socket as unknown as { _handle: { getpeername(into: object): number } | null };
  return handle !== null && handle.getpeername({}) !== 0;
}
