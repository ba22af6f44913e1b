// Decides which of the services on the one port a request is for.
import type { IncomingHttpHeaders } from 'node:http';
import { ApiError } from './context.js';
import { hostOf, splitUrl } from './http.js';
import { idPattern } from './sandboxes.js';

export type Destination =
  | { to: 'rest' | 'daemon' }
  /** Without an id, the token or the signature tells the sandbox. */
  | { to: 'envd'; id: string | undefined }
  | { to: 'port'; id: string; port: number };

/** Where the SDKs expect E2B's guest daemon. */
const envdPort = 49_983;
const guestHost = new RegExp(`^(\\d{1,5})-(${idPattern})(?:[.:]|$)`);
const envdPath = /^\/(files$|process\.Process\/|filesystem\.Filesystem\/)/;

export function destinationOf(request: { url?: string; headers: IncomingHttpHeaders }): Destination {
  const { headers } = request;
  const [path] = splitUrl(request);
  const [, hostPort, hostId] = guestHost.exec(hostOf(headers).toLowerCase()) ?? [];
  const id = hostId ?? headers['e2b-sandbox-id']?.toString();
  const port = id === undefined ? envdPort : toPort(hostPort ?? headers['e2b-sandbox-port'] ?? envdPort);
  if (id !== undefined && port !== envdPort) return { to: 'port', id, port };
  // Some SDKs name the sandbox in REST calls too, so the path decides.
  const isGuestHealth = path === '/health' && (id ?? headers['x-access-token']) !== undefined;
  if (hostId || isGuestHealth || envdPath.test(path)) return { to: 'envd', id };
  return { to: path.startsWith('/v1/') ? 'daemon' : 'rest' };
}

function toPort(text: unknown): number {
  const port = /^\d{1,5}$/.test(String(text)) ? Number(text) : 0;
  if (port >= 1 && port <= 65_535) return port;
  throw new ApiError(400, "The sandbox's port must be a number from 1 to 65535.");
}
