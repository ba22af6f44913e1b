import { z } from 'zod/v3';
import { VmforkError } from '../base/errors.js';
import type { Reply } from './connection.js';
import type { RemoteSettings } from './options.js';
import { Requests } from './requests.js';

export interface Listed {
  key: string;
  bytes: number;
  /** By the bucket's own clock. */
  ageMs: number;
}

const maxListBytes = 8 * 2 ** 20;
const listing = z.object({
  ListBucketResult: z.object({
    IsTruncated: z.enum(['true', 'false']),
    NextContinuationToken: z.string().optional(),
    Contents: z
      .array(z.object({ Key: z.string(), Size: z.coerce.number(), LastModified: z.coerce.date() }))
      .default([]),
  }),
});

/** The objects below one prefix of an S3 bucket. Keys are relative to it. */
export class Bucket {
  readonly url: string;
  readonly #prefix: string;
  readonly #requests: Requests;

  constructor(settings: RemoteSettings) {
    this.url = settings.url;
    this.#prefix = settings.prefix;
    this.#requests = new Requests(settings);
  }

  /** Nothing if it is missing. */
  async get(key: string, maxBytes: number, signal: AbortSignal): Promise<Buffer | undefined> {
    const reply = await this.#requests.send(
      { method: 'GET', path: this.#pathOf(key), maxReplyBytes: maxBytes },
      signal,
    );
    if (reply.status === 200) return reply.body;
    if (isMissing(reply)) return undefined;
    throw this.#refusal(`read ${key}`, reply);
  }

  async getRange(key: string, offset: number, length: number, signal: AbortSignal): Promise<Buffer> {
    const headers = { range: `bytes=${offset}-${offset + length - 1}` };
    const reply = await this.#requests.send(
      { method: 'GET', path: this.#pathOf(key), headers, maxReplyBytes: length },
      signal,
    );
    if (isMissing(reply)) throw this.#lacks(key);
    if (reply.status >= 300 && reply.status !== 416) throw this.#refusal(`read ${key}`, reply);
    if (reply.status < 300 && reply.body.length === length) return reply.body;
    throw new VmforkError(
      'LAYER_DAMAGED',
      `${this.url}/${key} is cut off. Delete it, and push its snapshot again.`,
    );
  }

  /** With `onlyNew`, gives false if there is one already. Some stores ignore that condition. */
  async put(key: string, body: Buffer, signal: AbortSignal, onlyNew = false): Promise<boolean> {
    const headers = onlyNew ? { 'if-none-match': '*' } : undefined;
    const reply = await this.#requests.send(
      { method: 'PUT', path: this.#pathOf(key), headers, body, maxReplyBytes: 4096 },
      signal,
    );
    if (onlyNew && reply.status === 501) return this.put(key, body, signal);
    if (reply.status >= 300 && reply.status !== 412) throw this.#refusal(`write ${key}`, reply);
    return reply.status !== 412;
  }

  async delete(key: string, signal: AbortSignal): Promise<void> {
    const reply = await this.#requests.send(
      { method: 'DELETE', path: this.#pathOf(key), maxReplyBytes: 4096 },
      signal,
    );
    if (reply.status >= 300 && !isMissing(reply)) throw this.#refusal(`delete ${key}`, reply);
  }

  async list(folder: string, signal: AbortSignal): Promise<Listed[]> {
    const { XMLParser } = await import('fast-xml-parser');
    const parser = new XMLParser({
      parseTagValue: false,
      trimValues: false,
      htmlEntities: true,
      isArray: (name) => name === 'Contents',
    });
    const prefix = `${this.#prefix}${folder}/`;
    const found: Listed[] = [];
    for (let token: string | undefined; ; ) {
      const path = `?list-type=2&prefix=${encodeURIComponent(prefix)}${token ? `&continuation-token=${encodeURIComponent(token)}` : ''}`;
      const reply = await this.#requests.send({ method: 'GET', path, maxReplyBytes: maxListBytes }, signal);
      const page =
        reply.status === 200 ? listing.safeParse(parser.parse(reply.body)).data?.ListBucketResult : undefined;
      const now = Date.parse(reply.headers.date ?? '');
      const next = page?.NextContinuationToken;
      // A list that is not whole would have gc free what is still needed.
      if (!page || Number.isNaN(now) || (page.IsTruncated === 'true' && (!next || next === token))) {
        throw this.#refusal(`list ${folder}`, reply);
      }
      for (const { Key, Size, LastModified } of page.Contents) {
        if (!Key.startsWith(prefix)) throw this.#refusal(`list ${folder}`, reply);
        found.push({ key: Key.slice(this.#prefix.length), bytes: Size, ageMs: now - LastModified.getTime() });
      }
      if (page.IsTruncated === 'false') return found;
      token = next;
    }
  }

  #lacks(key: string): VmforkError {
    const message = `${this.url} lacks ${key}, so its snapshot has been deleted or is damaged. Push it again.`;
    return new VmforkError('REMOTE_FAILED', message);
  }

  close(): void {
    this.#requests.close();
  }

  #pathOf(key: string): string {
    return (this.#prefix + key).split('/').map(encodeURIComponent).join('/');
  }

  #refusal(what: string, reply: Reply): VmforkError {
    const { status, headers } = reply;
    const region = /^[\w-]{1,32}$/.exec(String(headers['x-amz-bucket-region'] ?? ''))?.[0];
    const isDenied = status === 401 || status === 403;
    const remedy = isDenied
      ? 'Check the credentials, their rights and the clock.'
      : region && status !== 404
        ? `Set AWS_REGION to ${region}.`
        : 'Check that the bucket exists, and that the endpoint speaks S3.';
    const message = `Cannot ${what} in ${this.url}: ${codeOf(reply) ?? 'its reply is not understood'} (status ${status}). ${remedy}`;
    return new VmforkError(isDenied ? 'PERMISSION_DENIED' : 'REMOTE_FAILED', message, { status });
  }
}

/** The rest of an error may repeat the request's signature. */
function codeOf({ body }: Reply): string | undefined {
  return /<Code>(\w{1,64})</.exec(body.toString())?.[1];
}

function isMissing(reply: Reply): boolean {
  return reply.status === 404 && codeOf(reply) === 'NoSuchKey';
}
