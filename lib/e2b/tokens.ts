import { createHash, createHmac, timingSafeEqual } from 'node:crypto';
import type { IncomingHttpHeaders } from 'node:http';
import type { GatewaySettings } from './settings.js';

/** The key and the tokens. A token is derived from its sandbox's id, so none is stored. */
export class Tokens {
  readonly #key: string;
  readonly #secret: string;

  constructor({ apiKey, secret }: GatewaySettings) {
    if (!apiKey || !secret)
      throw new TypeError('The gateway needs an apiKey and a secret that are not empty.');
    this.#key = apiKey;
    this.#secret = secret;
  }

  hasKey({ 'x-api-key': key, authorization }: IncomingHttpHeaders): boolean {
    return this.isKey(key) || this.isKey(bearerOf(authorization));
  }

  isKey(text: unknown): boolean {
    return isSame(text, this.#key);
  }

  /** For commands and files. It starts with the id, because some SDKs send nothing else. */
  access(id: string): string {
    return `${id}_${this.derive('access', id)}`;
  }

  /** The id of the sandbox that this token opens, if any. */
  openedBy(token: unknown): string | undefined {
    const [id = ''] = String(token).split('_', 1);
    return isSame(token, this.access(id)) ? id : undefined;
  }

  /** For ports. */
  traffic(id: string): string {
    return this.derive('traffic', id);
  }

  derive(purpose: string, text: string): string {
    return createHmac('sha256', this.#secret).update(`${purpose}\0${text}`).digest('hex');
  }
}

export function bearerOf(authorization: unknown): string | undefined {
  return /^Bearer +(\S+)$/i.exec(String(authorization))?.[1];
}

/** In constant time. The digests hide the length too. */
export function isSame(given: unknown, expected: string): boolean {
  const digest = (text: string): Buffer => createHash('sha256').update(text).digest();
  return typeof given === 'string' && timingSafeEqual(digest(given), digest(expected));
}
