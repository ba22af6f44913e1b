import type { Socket } from 'node:net';
import { hasCode, rethrow, VmforkError } from './errors.js';
import { connectUnix } from './unix-socket.js';
import { type Deferred, deferred, ignore } from './waiting.js';

export interface ApiRequest {
  method: 'GET' | 'PUT' | 'PATCH';
  path: string;
  body?: object;
}

export interface ApiReply {
  status: number;
  body: string;
}

const maxReplyBytes = 2 ** 20;

/**
 * HTTP as Firecracker speaks it. Node's client cannot pipeline, and a round trip through it would cost more
 * than the rest of a live fork's pause.
 */
export class ApiConnection {
  /** Resolves when the connection has ended, as it does when Firecracker exits. */
  readonly closed: Promise<void>;
  readonly #socket: Socket;
  readonly #waiting: Deferred<ApiReply>[] = [];
  #received: Buffer = Buffer.alloc(0);
  #failure: Error | undefined;

  constructor(socket: Socket) {
    this.#socket = socket.unref();
    socket.on('data', (chunk: Buffer) => this.#receive(chunk)).on('error', ignore);
    this.closed = new Promise((resolve) => socket.once('close', () => resolve(this.close())));
  }

  static async open(path: string): Promise<ApiConnection> {
    const socket = await connectUnix(path).catch((cause) => {
      if (!hasCode(cause, 'ENOENT', 'ECONNREFUSED', 'ENOTSOCK')) rethrow(cause);
      const message = `No Firecracker listens on ${path}. Give the path of a running one's --api-sock.`;
      throw new VmforkError('FIRECRACKER_NOT_FOUND', message, { cause, path });
    });
    return new ApiConnection(socket);
  }

  send(request: ApiRequest): Promise<ApiReply> {
    return this.sendAll([request])[0] as Promise<ApiReply>;
  }

  /** Writes all at once. They run in order, and one that fails does not stop the rest. */
  sendAll(requests: readonly ApiRequest[]): Promise<ApiReply>[] {
    const replies = requests.map(() => deferred<ApiReply>());
    this.#waiting.push(...replies);
    if (this.#failure) this.#fail(this.#failure);
    else this.#socket.ref().write(requests.map(encode).join(''));
    return replies.map(({ promise }) => promise);
  }

  close(): void {
    this.#fail(
      this.#failure ?? new VmforkError('FIRECRACKER_EXITED', 'Firecracker closed its API connection.'),
    );
  }

  #fail(error: Error): void {
    this.#failure = error;
    this.#socket.destroy();
    for (const reply of this.#waiting.splice(0)) reply.reject(error);
  }

  #receive(chunk: Buffer): void {
    this.#received = this.#received.length === 0 ? chunk : Buffer.concat([this.#received, chunk]);
    for (let end = this.#received.indexOf('\r\n\r\n'); end >= 0; end = this.#received.indexOf('\r\n\r\n')) {
      const head = this.#received.toString('latin1', 0, end);
      const status = Number(/^HTTP\/1\.[01] (\d{3})/.exec(head)?.[1]);
      const bodyEnd = end + 4 + Number(/^content-length: *(\d+)/im.exec(head)?.[1] ?? 0);
      if (!status || this.#waiting.length === 0) return void this.#refuse();
      if (this.#received.length < bodyEnd) break;
      this.#waiting.shift()?.resolve({ status, body: this.#received.toString('utf8', end + 4, bodyEnd) });
      this.#received = this.#received.subarray(bodyEnd);
    }
    if (this.#received.length > maxReplyBytes) this.#refuse();
    else if (this.#waiting.length === 0) this.#socket.unref();
  }

  #refuse(): void {
    const message = "The socket does not speak Firecracker's API. Give the path of its --api-sock.";
    this.#fail(new VmforkError('FIRECRACKER_API', message));
  }
}

function encode({ method, path, body }: ApiRequest): string {
  if (body === undefined) return `${method} ${path} HTTP/1.1\r\n\r\n`;
  const json = JSON.stringify(body);
  return `${method} ${path} HTTP/1.1\r\nContent-Length: ${Buffer.byteLength(json)}\r\n\r\n${json}`;
}

/** The error for a reply that is not a success. */
export function refusal({ method, path }: ApiRequest, { status, body }: ApiReply): VmforkError {
  const fault = faultMessage(body);
  const message = `Firecracker refused ${method} ${path}: ${fault}`;
  const facts = { status, request: `${method} ${path}`, faultMessage: fault };
  if (/No space left on device|Disk quota exceeded/.test(fault)) {
    return new VmforkError('DISK_FULL', `${message}. Free some space, or use another directory.`, facts);
  }
  if (/Cannot allocate memory|Too many open files|Resource temporarily unavailable/.test(fault)) {
    return new VmforkError(
      'RESOURCE_LIMIT',
      `${message}. Close some VMs, or raise the host's limits.`,
      facts,
    );
  }
  return new VmforkError('FIRECRACKER_API', message, facts);
}

function faultMessage(body: string): string {
  try {
    return String(JSON.parse(body).fault_message ?? body);
  } catch {
    // Firecracker's errors about HTTP itself are not valid JSON.
    return body;
  }
}
