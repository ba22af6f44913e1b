// What requests have in common, whether they came by HTTP/1.1 or by HTTP/2.
import { once } from 'node:events';
import type { IncomingHttpHeaders, IncomingMessage, OutgoingHttpHeaders, ServerResponse } from 'node:http';
import { type Readable, Transform } from 'node:stream';
import { ApiError } from './context.js';

/** Under HTTP/2 the first two are Node's look-alikes. */
export interface Exchange {
  request: IncomingMessage;
  response: ServerResponse;
  /** Aborted when the reply is complete or the client has gone. */
  signal: AbortSignal;
}

/** One for all, since making an error for each request takes time. */
const closed = new ApiError(499, 'The connection has closed.');

export function whenClosed(client: NodeJS.EventEmitter): AbortSignal {
  const stop = new AbortController();
  client.once('close', () => stop.abort(closed));
  return stop.signal;
}

/** Node never closes a pipelined reply whose connection ends before its turn, so it would keep its stream. */
export function closeWithConnection({ socket }: IncomingMessage, response: ServerResponse): void {
  if (response.socket !== null) return;
  const close = (): void => void response.emit('close');
  socket.setMaxListeners(0).once('close', close);
  response.once('socket', () => socket.off('close', close));
}

export function hostOf(headers: IncomingHttpHeaders): string {
  return String(headers[':authority'] ?? headers.host ?? '');
}

export function splitUrl({ url = '' }: { url?: string }): [path: string, query: string] {
  const at = url.indexOf('?');
  return at < 0 ? [url, ''] : [url.slice(0, at), url.slice(at + 1)];
}

export function sendJson(
  response: ServerResponse,
  status: number,
  value: unknown,
  headers?: OutgoingHttpHeaders,
): void {
  const body = JSON.stringify(value);
  const content = { 'content-type': 'application/json', 'content-length': Buffer.byteLength(body) };
  response.writeHead(status, { ...headers, ...content }).end(body);
}

/** Waits for a slow reader. */
export async function write({ response, signal }: Exchange, bytes: Uint8Array): Promise<void> {
  signal.throwIfAborted();
  if (!response.write(bytes)) await once(response, 'drain', { signal });
}

/** Under HTTP/2, a stream that is destroyed without an error would pass for a whole reply. */
export function cutShort(response: ServerResponse): void {
  response.destroy(closed);
}

/** The request's body, as a stream that can be destroyed while the reply still gets through. */
export function bodyOf({ request, signal }: Exchange, maxBytes: number): Readable {
  signal.throwIfAborted();
  if (Number(request.headers['content-length']) > maxBytes) throw tooLarge(maxBytes);
  const body = limited(maxBytes);
  const abort = (): void => void body.destroy(closed);
  signal.addEventListener('abort', abort);
  // HTTP/2 ends the body of a request that was reset as if it were whole, just after this event.
  request.once('aborted', abort);
  // Its reader gets the error too, but may not have begun.
  body.on('error', () => undefined).once('close', () => request.unpipe(body).resume());
  return request.pipe(body);
}

export function limited(maxBytes: number): Transform {
  let bytes = 0;
  return new Transform({
    transform(chunk: Buffer, _encoding, done): void {
      bytes += chunk.length;
      done(bytes > maxBytes ? tooLarge(maxBytes) : null, chunk);
    },
  });
}

function tooLarge(maxBytes: number): ApiError {
  return new ApiError(413, `This request may carry ${maxBytes} bytes. Send it in parts.`);
}
