// Passes the daemon's own API on, for clients that have the key.
import { once } from 'node:events';
import { type IncomingHttpHeaders, type IncomingMessage, request as send } from 'node:http';
import { VmforkError } from '../base/errors.js';
import type { Failure } from '../daemon/api/failures.js';
import { type Route, routes } from '../daemon/api/routes.js';
import { ApiError } from './context.js';
import { type Refusal, wrongKey } from './failures.js';
import { bodyOf, type Exchange, splitUrl, write } from './http.js';
import type { Services } from './services.js';

/** It has no character at which the daemon's router could end or split a path. */
const parameter = "[\\w.~!$&'()*+,=:@%-]+";

const offered = [...Object.values<Route>(routes), { method: 'GET', path: '/v1/openapi.json' } as Route]
  .filter(({ isLocal }) => !isLocal)
  .map((route) => ({
    route,
    pattern: new RegExp(`^${route.path.replaceAll('.', '\\.').replace(/\{\w+\}/g, () => parameter)}$`),
  }));

const failureCodes: Readonly<Record<number, string>> = {
  400: 'INVALID_ARGUMENT',
  401: 'PERMISSION_DENIED',
  404: 'NOT_FOUND',
  413: 'INVALID_ARGUMENT',
  429: 'RESOURCE_LIMIT',
  503: 'CLOSED',
};

export function offeredRoute(request: { method?: string; url?: string }): Route | undefined {
  const [path] = splitUrl(request);
  return offered.find(({ route, pattern }) => route.method === request.method && pattern.test(path))?.route;
}

/** The gateway's own refusals there look like the daemon's. */
export function asDaemonFailure({ code, message }: Refusal): Failure {
  return { error: { code: failureCodes[code] ?? 'SYSTEM_ERROR', message } };
}

export async function proxyToDaemon(services: Services, exchange: Exchange): Promise<void> {
  const { daemon, tokens, streams, limits } = services;
  const { request, response, signal } = exchange;
  if (!tokens.hasKey(request.headers)) throw wrongKey();
  const route = offeredRoute(request);
  if (!route) {
    const asked = `${request.method} ${splitUrl(request)[0].slice(0, 200)}`;
    throw new ApiError(
      404,
      `There is no ${asked}, or it is only on the daemon's socket. See /v1/openapi.json.`,
    );
  }
  if (route.takes || route.gives) streams.hold(signal);

  const { method } = route;
  // Node would send the body of a GET or DELETE without framing, and the daemon would read it as a request.
  const hasBody = method !== 'GET' && method !== 'DELETE';
  const body = hasBody ? bodyOf(exchange, route.takes ? limits.uploadBytes : limits.bodyBytes) : undefined;
  const headers = hasBody ? pick(request.headers, 'content-type', 'content-length') : {};
  const outgoing = send({ agent: daemon.agent, method, path: request.url, headers });
  // A request that is done has given up its connection, and ignores this.
  signal.addEventListener('abort', () => outgoing.destroy());
  // After the reply has begun, its own stream tells of a failure.
  outgoing.on('error', () => body?.destroy());
  if (body) body.on('error', (error) => outgoing.destroy(error)).pipe(outgoing);
  else outgoing.end();

  const [reply] = (await once(outgoing, 'response').catch(lost)) as [IncomingMessage];
  response.writeHead(
    reply.statusCode as number,
    pick(reply.headers, 'content-type', 'content-length', 'retry-after'),
  );
  // Most replies have arrived whole, and then take one write.
  if (reply.complete) return void response.end(reply.read() ?? undefined);
  // A watch has begun once its headers arrive.
  if (route.gives === 'events') response.flushHeaders();
  for await (const chunk of reply) await write(exchange, chunk);
  response.end();
}

function lost(cause: unknown): never {
  if (cause instanceof ApiError) throw cause;
  throw new VmforkError('CLOSED', "vmfork's daemon is not there, or has just ended. Its log may say why.", {
    cause,
  });
}

function pick(headers: IncomingHttpHeaders, ...names: string[]): IncomingHttpHeaders {
  return Object.fromEntries(names.filter((name) => name in headers).map((name) => [name, headers[name]]));
}
