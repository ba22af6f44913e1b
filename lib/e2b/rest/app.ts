// E2B's REST API.
import type { IncomingMessage } from 'node:http';
import { type FastifyInstance, type FastifyReply, fastify } from 'fastify';
import { ApiError } from '../context.js';
import { notOffered, toRefusal, wrongKey } from '../failures.js';
import { splitUrl, whenClosed } from '../http.js';
import type { Metrics } from '../metrics.js';
import type { Services } from '../services.js';
import { registerTemplates } from '../templates/index.js';
import { registerLifeCycle } from './life-cycle.js';
import { registerQueries } from './queries.js';
import { registerSnapshots } from './snapshots.js';
import { registerStarts } from './starts.js';

const absent: readonly [paths: RegExp, what: string, remedy: string][] = [
  [/^\/volume(s|content)(\/|$)/, 'volumes', 'Put the files in a template or a snapshot.'],
  [/^\/secrets(\/|$)/, 'secrets', 'Pass them as envVars.'],
  [
    /^\/sandboxes\/[^/]+\/paused-retention$/,
    'paused retention',
    'A paused sandbox stays until it is killed.',
  ],
  [/^(\/v2)?\/sandboxes\/[^/]+\/logs$/, 'sandbox logs', 'Use "vmfork logs".'],
];

const matched = new WeakMap<IncomingMessage, string | undefined>();

/** The pattern of the route that took this request. */
export function routeOf(request: IncomingMessage): string | undefined {
  return matched.get(request);
}

export function createRestApi(services: Services, metrics: Metrics): FastifyInstance {
  const { daemon, tokens, limits, log } = services;
  const refuse = (error: unknown, reply: FastifyReply): FastifyReply => {
    const { code, message, headers = {} } = toRefusal(error);
    if (code === 500) log.error({ err: error, route: reply.request.routeOptions.url }, 'A request failed');
    // Fastify sets it after a bad body. HTTP/2 has no such header, and Node would warn beside the log.
    if (reply.request.raw.httpVersionMajor > 1) reply.removeHeader('connection');
    return reply.code(code).headers(headers).send({ code, message });
  };
  const app = fastify({
    bodyLimit: limits.bodyBytes,
    routerOptions: { maxParamLength: 1024 },
    frameworkErrors: (error, _request, reply) => refuse(error, reply as FastifyReply),
  });

  const parseJson = app.getDefaultJsonParser('error', 'error');
  // Clients name this type for calls without a body too.
  app.addContentTypeParser<string>('application/json', { parseAs: 'string' }, (request, text, done) =>
    text === '' ? done(null) : parseJson(request, text, done),
  );
  app.addHook('onRequest', async ({ raw, routeOptions, headers }) => {
    matched.set(raw, routeOptions.url);
    if (!routeOptions.config.needsNoKey && !tokens.hasKey(headers)) throw wrongKey();
  });
  app.setErrorHandler((error, _request, reply) => refuse(error, reply));
  app.setNotFoundHandler(async (request) => {
    const [path] = splitUrl(request);
    const [, what, remedy] = absent.find(([paths]) => paths.test(path)) ?? [];
    if (what) throw notOffered(what, remedy);
    // An SDK would read a 404 as a missing sandbox.
    throw new ApiError(
      400,
      `vmfork does not offer ${request.method} ${path.slice(0, 200)}. See docs/e2b.md.`,
    );
  });

  app.get('/health', { config: { needsNoKey: true } }, async (_request, reply) => {
    await daemon.call('health', {}, { signal: whenClosed(reply.raw) });
    return reply.code(204).send();
  });
  app.get('/metrics', async (_request, reply) =>
    reply.type(metrics.contentType).send(await metrics.render(whenClosed(reply.raw))),
  );
  for (const register of [registerStarts, registerLifeCycle, registerQueries, registerSnapshots]) {
    register(app, services);
  }
  void app.register(async (scope) => registerTemplates(scope, services));
  return app;
}
