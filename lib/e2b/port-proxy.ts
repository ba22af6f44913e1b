// Passes HTTP and WebSocket on to the ports of a guest.
import { once } from 'node:events';
import {
  type ClientRequest,
  type IncomingHttpHeaders,
  type IncomingMessage,
  type OutgoingHttpHeaders,
  STATUS_CODES,
  request as send,
} from 'node:http';
import type { Http2ServerRequest } from 'node:http2';
import type { Duplex } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import { VmforkError } from '../base/errors.js';
import { ApiError } from './context.js';
import { guestFailure } from './failures.js';
import { bodyOf, type Exchange, hostOf, write } from './http.js';
import type { Services } from './services.js';
import { bearerOf, isSame, type Tokens } from './tokens.js';

interface Port {
  id: string;
  port: number;
}

const trafficHeader = 'e2b-traffic-access-token';
const hopByHop =
  /^(:.*|connection|keep-alive|proxy-connection|te|trailer|transfer-encoding|upgrade|http2-settings|expect)$/;

export async function proxyToPort(services: Services, target: Port, exchange: Exchange): Promise<void> {
  const { request, response, signal } = exchange;
  const framing = isChunked(request) ? { 'transfer-encoding': 'chunked' } : {};
  const outgoing = await open(services, target, request, signal, { connection: 'close', ...framing });
  bodyOf(exchange, services.limits.uploadBytes)
    .on('error', (error) => outgoing.destroy(error))
    .pipe(outgoing);
  const reply = await replyTo(outgoing, target);
  try {
    if ((reply.statusCode as number) < 200) throw new RangeError('The status is not final.');
    response.writeHead(reply.statusCode as number, endToEnd(reply.headers));
  } catch {
    for (const name of response.getHeaderNames()) response.removeHeader(name);
    throw badReply(target);
  }
  if (!reply.headers['content-length']) response.flushHeaders();
  for await (const chunk of reply) await write(exchange, chunk);
  response.end();
}

/** It throws only while the client has been sent nothing. */
export async function upgradeToPort(
  services: Services,
  target: Port,
  request: IncomingMessage,
  client: Duplex,
  signal: AbortSignal,
): Promise<number> {
  const upgrading = { connection: 'upgrade', upgrade: request.headers.upgrade, 'content-length': undefined };
  const outgoing = await open(services, target, request, signal, upgrading);
  const reply = await replyTo(outgoing.end(), target);
  const status = reply.statusCode as number;
  const hop =
    status === 101 ? { connection: 'upgrade', upgrade: reply.headers.upgrade } : { connection: 'close' };
  client.write(headOf(status, { ...endToEnd(reply.headers), ...hop }), 'latin1');
  // After a refusal, the client's later bytes would be requests that nobody has checked.
  const flows =
    status === 101
      ? [pipeline(client, reply.socket), pipeline(reply.socket, client)]
      : [pipeline(reply, client.resume())];
  // Either end may hang up at any time, and the other then learns of it.
  await Promise.all(flows).catch(() => client.destroy());
  return status;
}

export function headOf(status: number, headers: OutgoingHttpHeaders): string {
  const lines = Object.entries(headers).flatMap(([name, values]) =>
    [values ?? []].flat().map((value) => `${name}: ${value}\r\n`),
  );
  return `HTTP/1.1 ${status} ${STATUS_CODES[status] ?? ''}\r\n${lines.join('')}\r\n`;
}

async function open(
  { daemon, sandboxes, tokens, streams }: Services,
  { id, port }: Port,
  request: IncomingMessage,
  signal: AbortSignal,
  own: OutgoingHttpHeaders,
): Promise<ClientRequest> {
  try {
    const { isPublic, maskRequestHost } = await sandboxes.notes(id, signal);
    if (!isPublic && !isSame(request.headers[trafficHeader], tokens.traffic(id))) {
      const message = `The ports of ${id} are not public. Send its trafficAccessToken as E2B-Traffic-Access-Token.`;
      throw new ApiError(403, message);
    }
    streams.holdPort(id, signal);
    const socket = await daemon.connectPort({ vm: id, port }, { signal });
    socket.on('error', () => socket.destroy());
    if (signal.aborted) socket.destroy();
    signal.addEventListener('abort', () => socket.destroy());
    const host = maskRequestHost?.replace(/\$\{PORT\}/g, String(port)) ?? hostOf(request.headers);
    const all = { ...withoutSecrets(tokens, endToEnd(request.headers)), host, ...own };
    const headers = Object.fromEntries(Object.entries(all).filter(([, value]) => value !== undefined));
    const outgoing = send({
      createConnection: () => socket,
      method: request.method,
      path: request.url,
      headers,
    });
    // Whoever waits for the reply, or reads it, learns of a failure there.
    return outgoing.on('error', () => undefined);
  } catch (error) {
    if (!(error instanceof VmforkError && error.systemCode === 'ECONNREFUSED')) throw guestFailure(id, error);
    // The SDKs look for "port is not open".
    throw new ApiError(502, `The sandbox is running but its port is not open. Start a server on ${port}.`);
  }
}

async function replyTo(outgoing: ClientRequest, target: Port): Promise<IncomingMessage> {
  outgoing.once('close', () => outgoing.emit('error', badReply(target)));
  outgoing.once('upgrade', (reply, socket, head) => {
    socket.unshift(head);
    outgoing.emit('response', reply);
  });
  const [reply] = await once(outgoing, 'response').catch((error) => {
    throw error instanceof ApiError ? error : badReply(target);
  });
  return reply;
}

function badReply({ id, port }: Port): ApiError {
  return new ApiError(502, `The server on port ${port} of ${id} gave no valid HTTP reply. See its output.`);
}

function isChunked(request: IncomingMessage): boolean {
  if (request.httpVersionMajor < 2) return 'transfer-encoding' in request.headers;
  return !(
    'content-length' in request.headers || (request as unknown as Http2ServerRequest).stream.endAfterHeaders
  );
}

function endToEnd(headers: IncomingHttpHeaders): IncomingHttpHeaders {
  return Object.fromEntries(Object.entries(headers).filter(([name]) => !hopByHop.test(name)));
}

/** A guest's server may use the same headers for secrets of its own, so the values decide. */
function withoutSecrets(tokens: Tokens, headers: IncomingHttpHeaders): IncomingHttpHeaders {
  const kept = { ...headers, [trafficHeader]: undefined } as IncomingHttpHeaders;
  if (tokens.isKey(headers['x-api-key'])) delete kept['x-api-key'];
  if (tokens.isKey(bearerOf(headers.authorization))) delete kept.authorization;
  if (tokens.openedBy(headers['x-access-token'])) delete kept['x-access-token'];
  return kept;
}
