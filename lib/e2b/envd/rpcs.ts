// Serves Connect's protocol. Node's adapter for it would wait for ever on a slow reader that hangs up.
import type { IncomingHttpHeaders } from 'node:http';
import {
  Code,
  ConnectError,
  type ConnectRouter,
  createConnectRouter,
  createContextValues,
  type Interceptor,
} from '@connectrpc/connect';
import type { UniversalHandler } from '@connectrpc/connect/protocol';
import { hasCode } from '../../base/errors.js';
import { guestFailure, toRefusal } from '../failures.js';
import { bodyOf, type Exchange, write } from '../http.js';
import { MissingSandbox } from '../sandboxes.js';
import type { Services } from '../services.js';
import { type Guest, guestKey } from './guest.js';
import { type ServerStream, serveStream, timeoutIn } from './server-streams.js';

const passedHeaders = ['content-type', 'content-encoding', 'connect-content-encoding'];

const codes: Readonly<Record<number, Code>> = {
  400: Code.InvalidArgument,
  401: Code.Unauthenticated,
  403: Code.PermissionDenied,
  404: Code.NotFound,
  409: Code.FailedPrecondition,
  413: Code.InvalidArgument,
  429: Code.ResourceExhausted,
  499: Code.Canceled,
  502: Code.Unavailable,
  503: Code.Unavailable,
  507: Code.FailedPrecondition,
};

export class Rpcs {
  readonly #services: Services;
  readonly #handlers: Map<string, UniversalHandler>;
  readonly #streams: Map<unknown, ServerStream>;

  constructor(services: Services, streams: ServerStream[], register: (router: ConnectRouter) => void) {
    this.#services = services;
    this.#streams = new Map(streams.map((stream) => [stream.method, stream]));
    const router = createConnectRouter({
      ...{ grpc: false, grpcWeb: false, readMaxBytes: services.limits.bodyBytes },
      interceptors: [this.#translating],
    });
    register(router);
    this.#handlers = new Map(router.handlers.map((handler) => [handler.requestPath, handler]));
  }

  has(path: string): boolean {
    return this.#handlers.has(path);
  }

  async serve(path: string, guest: Guest, exchange: Exchange): Promise<void> {
    const { request, response, signal } = exchange;
    const handler = this.#handlers.get(path) as UniversalHandler;
    if (handler.method.methodKind !== 'unary') this.#services.streams.hold(signal);
    const stream = this.#streams.get(handler.method);
    if (stream) {
      const translate = (error: unknown, hasBegun: boolean): ConnectError =>
        this.#translate(guest.id, error, hasBegun);
      return serveStream(
        stream,
        { guest, maxMessageBytes: this.#services.limits.bodyBytes, translate },
        exchange,
      );
    }
    const reply = await handler({
      httpVersion: request.httpVersion,
      method: 'POST',
      url: `http://envd${path}`,
      signal,
      header: headersOf(request.headers),
      body: bodyOf(exchange, this.#services.limits.uploadBytes),
      contextValues: createContextValues().set(guestKey, guest),
    });
    // The SDKs know a sandbox that is gone by a 502.
    response.writeHead(reply.status === 503 ? 502 : reply.status, Object.fromEntries(reply.header ?? []));
    for await (const chunk of reply.body ?? []) await write(exchange, chunk);
    response.end();
  }

  readonly #translating: Interceptor = (next) => (call) =>
    next(call).catch((error) => {
      if (call.signal.aborted && call.signal.reason instanceof ConnectError) throw call.signal.reason;
      throw this.#translate((call.contextValues.get(guestKey) as Guest).id, error, false);
    });

  #translate(id: string, error: unknown, hasBegun: boolean): ConnectError {
    const failure = this.#toConnectError(guestFailure(id, error));
    if (!hasBegun || !failure.rawMessage.includes(new MissingSandbox(id).message)) return failure;
    // Without the words "was not found", the SDKs ask /health, and say that it ended during the call.
    return new ConnectError(
      `The sandbox ${id} ended or was paused before this stream did.`,
      Code.Unavailable,
    );
  }

  #toConnectError(error: unknown): ConnectError {
    if (error instanceof ConnectError) return error;
    const { code: status, message } = toRefusal(error);
    if (hasCode(error, 'TIMEOUT')) return new ConnectError(message, Code.DeadlineExceeded);
    if (status === 500) this.#services.log.error({ err: error }, 'A call to a guest failed');
    return new ConnectError(message, codes[status] ?? Code.Internal);
  }
}

function headersOf(given: IncomingHttpHeaders): Headers {
  const headers = new Headers();
  for (const name of passedHeaders) if (given[name]) headers.set(name, String(given[name]));
  const timeout = timeoutIn(given);
  if (timeout) headers.set('connect-timeout-ms', timeout);
  return headers;
}
