import { once, setMaxListeners } from 'node:events';
import { type IncomingMessage, type Server, type ServerResponse, STATUS_CODES } from 'node:http';
import type { Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import Fastify, { type FastifyError, type FastifyReply, type FastifyRequest } from 'fastify';
import { report, reporting } from '../base/diagnostics.js';
import { VmforkError } from '../base/errors.js';
import { Scope } from '../base/scope.js';
import { version } from '../base/version.js';
import { abortable, abortError, throwIfAborted } from '../base/waiting.js';
import { readArguments } from './api/arguments.js';
import { otherVersion, statusOf, toFailure } from './api/failures.js';
import { describeApi } from './api/openapi.js';
import { headers, type OperationName, type Route, routes } from './api/routes.js';
import type { Call, Operations, Outlet } from './operations/call.js';
import { operations, type ServedName } from './operations/index.js';
import type { VmManager } from './vm-manager.js';

const maxBodyBytes = 16 * 2 ** 20;
/** A command can name a thousand VMs in one query. */
const maxHeaderBytes = 2 ** 20;
const maxOpenRequests = 16_384;
const retryAfterSeconds = 2;
const probeMs = 3000;
const tunnelPath = /^\/v1\/vms\/([^/?]+)\/ports\/(\d+)$/;

/** The daemon's API over HTTP. */
export class ApiServer {
  readonly #manager: VmManager;
  readonly #app = Fastify({
    bodyLimit: maxBodyBytes,
    // Clients are local, and one that finds its connection closed cannot tell whether its request was run.
    keepAliveTimeout: 0,
    http: { maxHeaderSize: maxHeaderBytes },
    routerOptions: { maxParamLength: 4096 },
    frameworkErrors: (error, _request, reply) => refuse(reply as FastifyReply, new TypeError(error.message)),
  });
  /** Each with the id that its client gave it, if any. */
  readonly #open = new Map<AbortController, unknown>();
  readonly #work = new Scope('daemon');
  readonly #operations: Operations<OperationName>;
  #whyClosed: Error | undefined;

  constructor(manager: VmManager, served: Operations<ServedName> = operations) {
    this.#manager = manager;
    this.#operations = {
      ...served,
      cancel: async (_call, { request }) => {
        const [stop] = [...this.#open].find(([, id]) => id === request) ?? [];
        stop?.abort();
        return { found: stop !== undefined };
      },
    };
    const app = this.#app;
    app.setErrorHandler((error: FastifyError, _request, reply) =>
      refuse(
        reply,
        (error.statusCode ?? 500) < 500 ? new TypeError(`${error.message}. See /v1/openapi.json.`) : error,
      ),
    );
    app.setNotFoundHandler(({ method, url }, reply) =>
      refuse(
        reply,
        new VmforkError('NOT_FOUND', `There is no ${method} ${url.slice(0, 200)}. See /v1/openapi.json.`),
      ),
    );
    app.get('/v1/openapi.json', async () => describeApi());
    for (const [name, route] of Object.entries<Route>(routes)) {
      void app.register(async (scope) => {
        if (route.takes) scope.removeAllContentTypeParsers();
        if (route.takes) scope.addContentTypeParser('*', (_request, _body, done) => done(null));
        const url = route.path.replace(/\{(\w+)\}/g, ':$1');
        scope.route({
          method: route.method,
          url,
          handler: (request, reply) => this.#answer(name as OperationName, request, reply),
        });
      });
    }
    app.server.on('upgrade', (request, socket, head) => {
      this.#tunnel(request, socket, head).catch(reporting("forwarding a guest's port"));
    });
  }

  /** A POST of JSON beside the documented API, which no gateway passes on. Add it before `ready`. */
  addCall(path: string, work: (call: Call, body: unknown) => Promise<unknown>): void {
    this.#app.post(path, ({ raw, body }, reply) =>
      this.#perform(raw, reply.raw, (call) => work(call, body)).catch((error) => refuse(reply, error)),
    );
  }

  /** For the caller to listen with. */
  async ready(): Promise<Server> {
    await this.#app.ready();
    return this.#app.server;
  }

  /** Aborts what is under way, and refuses all later requests. Each gets this error. */
  cancelAll(why: Error): void {
    this.#whyClosed = why;
    for (const stop of this.#open.keys()) stop.abort();
  }

  idle(): Promise<void> {
    return this.#work.idle();
  }

  async #answer(name: OperationName, request: FastifyRequest, reply: FastifyReply): Promise<unknown> {
    const { gives }: Route = routes[name];
    const response = reply.raw;
    const operation = this.#operations[name] as (
      call: Call,
      args: unknown,
      outlet: unknown,
    ) => Promise<unknown>;
    try {
      const result = await this.#perform(request.raw, response, (call) => {
        if (gives === 'tunnel')
          throw new TypeError('This needs the headers "Connection: upgrade" and "Upgrade: tcp".');
        const args = readArguments(name, request);
        if (!gives) return operation(call, args, undefined);
        const outlet = outletFor(reply, gives, call.signal);
        return operation(call, args, outlet).then(outlet.begin);
      });
      return gives ? void response.end() : result;
    } catch (error) {
      if (!response.headersSent) return refuse(reply, error);
      // Bytes have no place for an error, and an orderly end would pass for the whole file.
      return void (gives === 'events'
        ? response.end(`${JSON.stringify(toFailure(error))}\n`)
        : response.destroy());
    }
  }

  async #perform<Result>(
    request: IncomingMessage,
    client: ServerResponse | Duplex,
    work: (call: Call) => Promise<Result>,
  ): Promise<Result> {
    if (this.#whyClosed) throw new VmforkError('CLOSED', this.#whyClosed.message, { unstarted: true });
    const { [headers.version]: theirs = version, [headers.binary]: binary } = request.headers;
    if (theirs !== version) throw otherVersion(String(theirs), { version, pid: process.pid });
    if (this.#open.size >= maxOpenRequests && request.method !== 'DELETE') {
      throw new VmforkError(
        'RESOURCE_LIMIT',
        `The daemon has ${maxOpenRequests} open requests. Close some streams.`,
      );
    }
    const stop = new AbortController();
    const [{ signal }, abort] = [stop, (): void => stop.abort()];
    setMaxListeners(0, signal);
    client.once('close', abort);
    const probing = setInterval(closeIfAbandoned, probeMs, request.socket).unref();
    this.#open.set(stop, request.headers[headers.request]);
    const call: Call = {
      manager: this.#manager,
      signal,
      openRequests: this.#open.size,
      binary: binary && JSON.parse(decodeURIComponent(String(binary))),
      input: () => abortableChunks(request, signal),
    };
    try {
      return await this.#work.finish(() => work(call));
    } catch (error) {
      throw signal.aborted ? (this.#whyClosed ?? abortError(signal)) : error;
    } finally {
      if (request.headers[headers.sync]) await this.#manager.flush();
      clearInterval(probing);
      client.off('close', abort);
      this.#open.delete(stop);
    }
  }

  async #tunnel(request: IncomingMessage, socket: Duplex, head: Buffer): Promise<void> {
    // Its two pipelines listen for more events than Node takes for sound.
    socket.setMaxListeners(0).on('error', () => socket.destroy());
    let hasBegun = false;
    try {
      await this.#perform(request, socket, async (call) => {
        const [, vm, port] = tunnelPath.exec(request.url ?? '') ?? [];
        if (!vm || request.headers.upgrade !== 'tcp')
          throw new TypeError('Only a port can be upgraded, and only to tcp.');
        const args = readArguments('connectPort', { params: { vm: decodeURIComponent(vm), port } });
        const guest = await this.#operations.connectPort(call, args);
        hasBegun = true;
        socket.write('HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: tcp\r\n\r\n');
        if (head.length > 0) socket.unshift(head);
        const { signal } = call;
        await Promise.all([pipeline(socket, guest, { signal }), pipeline(guest, socket, { signal })]).finally(
          () => guest.destroy(),
        );
      });
    } catch (error) {
      if (hasBegun) return void socket.destroy();
      const failure = toFailure(error);
      const [status, body] = [statusOf(failure), JSON.stringify(failure)];
      const fields = `Content-Type: application/json\r\nContent-Length: ${Buffer.byteLength(body)}\r\nConnection: close`;
      socket.resume().end(`HTTP/1.1 ${status} ${STATUS_CODES[status]}\r\n${fields}\r\n\r\n${body}`);
    }
  }
}

/**
 * Node does not read a connection while a guest holds its bytes back, and so misses its end.
 * A write of nothing fails once the client has gone, and that closes it.
 */
function closeIfAbandoned(socket: Socket): void {
  if (socket.isPaused() && socket.writable && socket.writableLength === 0) socket.write('');
}

function refuse(reply: FastifyReply, error: unknown): FastifyReply {
  const failure = toFailure(error);
  const status = statusOf(failure);
  if (status === 500) report(`answering ${reply.request.method} ${reply.request.routeOptions.url}`, error);
  if (status === 429) reply.header('retry-after', retryAfterSeconds);
  return reply.code(status).send(failure);
}

function outletFor(reply: FastifyReply, gives: 'bytes' | 'events', signal: AbortSignal): Outlet<unknown> {
  const response = reply.raw.setMaxListeners(0);
  const writeHead = (): void => {
    reply.hijack();
    response.writeHead(200, {
      'content-type': gives === 'bytes' ? 'application/octet-stream' : 'application/x-ndjson',
    });
  };
  return {
    get unsentBytes(): number {
      return response.writableLength;
    },
    begin(): void {
      if (response.headersSent) return;
      writeHead();
      response.flushHeaders();
    },
    async send(piece: unknown): Promise<void> {
      throwIfAborted(signal);
      if (response.writableEnded) return;
      if (!response.headersSent) writeHead();
      if (response.write(gives === 'bytes' ? piece : `${JSON.stringify(piece)}\n`)) return;
      await once(response, 'drain', { signal }).catch(() => Promise.reject(abortError(signal)));
    },
  };
}

/** The request is not destroyed when its reader gives up, since that would take the reply with it. */
async function* abortableChunks(request: IncomingMessage, signal: AbortSignal): AsyncGenerator<Buffer, void> {
  const chunks = request.iterator({ destroyOnReturn: false });
  for (
    let next = await abortable(chunks.next(), signal);
    !next.done;
    next = await abortable(chunks.next(), signal)
  ) {
    yield next.value;
  }
}
