import { Agent, type ClientRequest, type IncomingMessage, request } from 'node:http';
import type { Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import { finished, pipeline } from 'node:stream/promises';
import { VmforkError } from '../base/errors.js';
import { connectUnix } from '../base/unix-socket.js';
import { abortError, optional, throwIfAborted, type WaitOptions } from '../base/waiting.js';
import { type Failure, fromFailure } from './api/failures.js';
import { hasJsonBody, type OperationName, parametersOf, type Route, routes } from './api/routes.js';
import type { ArgsOf, ResultOf } from './api/schemas.js';

export type { ArgsOf, OperationName, ResultOf };

type Giving<Kind> = {
  [Name in OperationName]: ((typeof routes)[Name] extends { gives: infer Own } ? Own : 'json') extends Kind
    ? Name
    : never;
}[OperationName];
export type CallName = Giving<'json'>;
export type StreamName = Giving<'events'>;

export interface CallOptions extends WaitOptions {
  /** The body of an operation that takes bytes. */
  input?: AsyncIterable<Uint8Array> | Iterable<Uint8Array>;
  headers?: Record<string, string>;
}

type Connect = () => Promise<Duplex>;

class SocketAgent extends Agent {
  readonly #connect: Connect;

  constructor(connect: Connect) {
    // Node would work out a name for TLS, with a pattern that takes milliseconds to compile.
    const options = { keepAlive: true, maxFreeSockets: 64, servername: '' };
    super(options);
    this.#connect = connect;
  }

  override createConnection(
    _options: unknown,
    done?: (error: Error | null, socket: Duplex) => void,
  ): undefined {
    this.#connect().then(
      (socket) => done?.(null, socket),
      (error) => done?.(error, undefined as never),
    );
  }
}

/**
 * The daemon's API, on its Unix socket. An abort closes the connection, upon which the daemon undoes what it can.
 * A daemon that is gone or goes gives CLOSED, with the system's error as its cause.
 */
export class DaemonClient implements Disposable {
  /** For whoever passes requests on as they are. */
  readonly agent: Agent;
  readonly #headers: Record<string, string>;

  /** `to` is the socket's path, or makes connections of another kind. */
  constructor(to: string | Connect, headers: Record<string, string> = {}) {
    this.agent = new SocketAgent(typeof to === 'string' ? () => connectUnix(to) : to);
    this.#headers = headers;
  }

  async call<Name extends CallName>(
    name: Name,
    args: ArgsOf<Name>,
    options: CallOptions = {},
  ): Promise<ResultOf<Name>> {
    return JSON.parse(await textOf(await this.#send(routes[name], args, options), options));
  }

  /** For a call that was added with `ApiServer.addCall`. */
  async post(path: string, args: object, options: CallOptions = {}): Promise<unknown> {
    return JSON.parse(await textOf(await this.#send({ method: 'POST', path }, args, options), options));
  }

  /** Resolves once the stream has begun. Read it to its end, leave its loop, or abort it. */
  async events<Name extends StreamName>(
    name: Name,
    args: ArgsOf<Name>,
    options: CallOptions = {},
  ): Promise<AsyncGenerator<ResultOf<Name>, void>> {
    return parseEvents(await this.#send(routes[name], args, options), options);
  }

  /** As `events`. A failure midway cuts the stream short, and gives CLOSED. */
  async readFile(args: ArgsOf<'readFile'>, options: CallOptions = {}): Promise<AsyncGenerator<Buffer, void>> {
    return guarded(await this.#send(routes.readFile, args, options), options);
  }

  /** A connection that can be half closed. The signal is only for its opening. */
  async connectPort(args: ArgsOf<'connectPort'>, options: CallOptions = {}): Promise<Socket> {
    const headers = { ...options.headers, connection: 'upgrade', upgrade: 'tcp' };
    const { socket } = await this.#send(routes.connectPort, args, { ...options, headers });
    socket.allowHalfOpen = true;
    return socket;
  }

  close(): void {
    this.agent.destroy();
  }

  [Symbol.dispose](): void {
    this.close();
  }

  async #send(route: Route, args: object, options: CallOptions): Promise<IncomingMessage> {
    const { signal, input = [] } = options;
    throwIfAborted(signal);
    const { path, body } = encode(route, args);
    const type = body ? 'application/json' : route.takes && 'application/octet-stream';
    const headers = Object.assign({}, this.#headers, options.headers, type && { 'content-type': type });
    const outgoing = request({ agent: this.agent, method: route.method, path, headers });
    const abort = (): void => void outgoing.destroy();
    signal?.addEventListener('abort', abort);
    outgoing.once('close', () => signal?.removeEventListener('abort', abort));

    let inputFailure: unknown;
    async function* watched(): AsyncGenerator<Uint8Array> {
      try {
        yield* input;
      } catch (error) {
        inputFailure = error;
        throw error;
      }
    }
    if (route.takes) optional(pipeline(watched(), outgoing));
    else outgoing.end(body);
    const reply = await replyTo(outgoing).catch((cause) => {
      throw inputFailure ?? lost(cause, options);
    });
    // A refusal can come before the end of the input, which nobody will then read.
    if (!outgoing.writableEnded) reply.once('end', abort);
    if ((reply.statusCode as number) < 400) return reply;
    throw fromFailure(JSON.parse(await textOf(reply, options)));
  }
}

function encode(route: Route, args: object): { path: string; body: string | undefined } {
  const rest: Record<string, unknown> = { ...args };
  let { path } = route;
  for (const name of parametersOf(route)) {
    if (rest[name] === '')
      throw new VmforkError(
        'NOT_FOUND',
        `There is no ${name === 'vm' ? 'VM' : name} "". Give its id or name.`,
      );
    path = path.replace(`{${name}}`, () => encodeURIComponent(String(rest[name])));
    delete rest[name];
  }
  if (hasJsonBody(route)) return { path, body: JSON.stringify(rest) };
  const pairs = Object.entries(rest).flatMap(([name, values]) =>
    [values ?? []].flat().map((value): [string, string] => [name, String(value)]),
  );
  return { path: pairs.length > 0 ? `${path}?${new URLSearchParams(pairs)}` : path, body: undefined };
}

function replyTo(outgoing: ClientRequest): Promise<IncomingMessage> {
  return new Promise((resolve, reject) => {
    outgoing.on('response', resolve).on('error', reject);
    outgoing.on('upgrade', (reply, socket, head) => {
      if (head.length > 0) socket.unshift(head);
      resolve(reply);
    });
  });
}

async function* guarded(reply: IncomingMessage, options: WaitOptions): AsyncGenerator<Buffer, void> {
  try {
    yield* reply;
  } catch (cause) {
    throw lost(cause, options);
  }
}

async function textOf(reply: IncomingMessage, options: WaitOptions): Promise<string> {
  let text = '';
  reply.setEncoding('utf8').on('data', (chunk) => {
    text += chunk;
  });
  await finished(reply).catch((cause) => Promise.reject(lost(cause, options)));
  return text;
}

async function* parseEvents<Event>(
  reply: IncomingMessage,
  options: WaitOptions,
): AsyncGenerator<Event, void> {
  let rest = '';
  try {
    for await (const chunk of reply.setEncoding('utf8')) {
      const lines = (rest + chunk).split('\n');
      rest = lines.pop() as string;
      for (const line of lines) {
        const event = JSON.parse(line) as Event | Failure;
        if (Object.hasOwn(event as object, 'error')) throw fromFailure(event as Failure);
        yield event as Event;
      }
    }
  } catch (error) {
    const isDaemons = error instanceof VmforkError || error instanceof TypeError;
    throw isDaemons ? error : lost(error, options);
  }
}

function lost(cause: unknown, { signal }: WaitOptions): Error {
  if (signal?.aborted) return abortError(signal);
  return new VmforkError(
    'CLOSED',
    "vmfork's daemon is not there, or broke off this request. Its log may say why.",
    { cause },
  );
}
