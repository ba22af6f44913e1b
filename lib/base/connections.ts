import type { Server, Socket } from 'node:net';

/** A set that follows a server's open connections. */
export function connectionsOf(server: Server, event = 'connection'): ReadonlySet<Socket> {
  const sockets = new Set<Socket>();
  server.on(event, (socket: Socket) => sockets.add(socket.once('close', () => sockets.delete(socket))));
  return sockets;
}
