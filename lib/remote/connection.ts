// One signed request to the bucket at a time, with no second try.
import * as http from 'node:http';
import * as https from 'node:https';
import aws4 from 'aws4';
import { VmforkError } from '../base/errors.js';
import { abortable, optional } from '../base/waiting.js';
import { checkCredentials, type RemoteCredentials, type RemoteSettings } from './options.js';

export interface Request {
  method: 'GET' | 'PUT' | 'DELETE';
  /** Below the bucket's URL, and escaped. */
  path: string;
  headers?: Record<string, string>;
  body?: Buffer;
  maxReplyBytes: number;
}

export interface Reply {
  status: number;
  headers: http.IncomingHttpHeaders;
  body: Buffer;
}

const credentialsLastMs = 60_000;
const maxErrorBytes = 64 * 1024;

export class Connection {
  readonly #settings: RemoteSettings;
  readonly #protocol: typeof http | typeof https;
  readonly #agent: http.Agent;
  #credentials: { until: number; value: Promise<RemoteCredentials> } | undefined;

  constructor(settings: RemoteSettings) {
    this.#settings = settings;
    this.#protocol = settings.base.protocol === 'https:' ? https : http;
    this.#agent = new this.#protocol.Agent({ keepAlive: true, maxSockets: 256, maxFreeSockets: 64 });
  }

  /** Fails with a VmforkError only if another try cannot help. `timeout` is for silence, and `onBytes` is called as the reply comes in. */
  async send(request: Request, signal: AbortSignal, timeout: number, onBytes?: () => void): Promise<Reply> {
    const { base, region } = this.#settings;
    const { method, body, maxReplyBytes } = request;
    const own = {
      ...request.headers,
      ...(body && { 'content-type': 'application/octet-stream', 'content-length': `${body.length}` }),
    };
    // The signature covers the body's SHA-256, which the bucket checks.
    const { path, headers } = aws4.sign(
      {
        service: 's3',
        region,
        host: base.host,
        method,
        path: base.pathname + request.path,
        headers: own,
        body,
      },
      await abortable(this.#currentCredentials(), signal),
    );
    const outgoing = this.#protocol.request(base, {
      agent: this.#agent,
      method,
      path,
      headers,
      timeout,
      signal,
    });
    outgoing.on('timeout', () => outgoing.destroy(new Error(`it was silent for ${timeout} ms`)));
    const reply = await new Promise<http.IncomingMessage>((resolve, reject) => {
      outgoing.on('response', resolve).on('error', reject).end(body);
    });
    const status = reply.statusCode as number;
    const limit = status < 300 ? maxReplyBytes : maxErrorBytes;
    const chunks: Buffer[] = [];
    let bytes = 0;
    for await (const chunk of reply as AsyncIterable<Buffer>) {
      onBytes?.();
      bytes += chunk.length;
      if (bytes > limit) throw new Error(`its reply had more than ${limit} bytes`);
      chunks.push(chunk);
    }
    return { status, headers: reply.headers, body: Buffer.concat(chunks) };
  }

  close(): void {
    this.#agent.destroy();
  }

  #currentCredentials(): Promise<RemoteCredentials> {
    if (this.#credentials && performance.now() < this.#credentials.until) return this.#credentials.value;
    const { credentials, url } = this.#settings;
    const ask = async (): Promise<RemoteCredentials> => {
      if (!credentials) {
        const message = `There are no credentials for ${url}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give remote.credentials.`;
        throw new VmforkError('PERMISSION_DENIED', message);
      }
      return checkCredentials(typeof credentials === 'function' ? await credentials() : credentials);
    };
    const value = optional(ask());
    this.#credentials = { until: performance.now() + credentialsLastMs, value };
    value.catch(() => (this.#credentials = undefined));
    return value;
  }
}
