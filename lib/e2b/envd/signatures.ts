import { createHash } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { ApiError } from '../context.js';
import type { Services } from '../services.js';
import { isSame } from '../tokens.js';

/** Anybody can send a wrong signature, and must not keep the daemon listing. */
const listingGapMs = 500;

/** Signed URLs of files. They may name no sandbox, so each one's token is tried. */
export class Signatures {
  readonly #services: Services;
  #tokens = new Map<string, string>();
  #listedAt = Number.NEGATIVE_INFINITY;
  #waiting: Promise<void> | undefined;
  #listing: Promise<unknown> = Promise.resolve();

  constructor(services: Services) {
    this.#services = services;
  }

  async sandboxFor(
    named: string | undefined,
    operation: 'read' | 'write',
    query: URLSearchParams,
  ): Promise<string> {
    const [signature, expiry] = [query.get('signature') ?? '', query.get('signature_expiration')];
    if (expiry !== null && !(/^\d{1,15}$/.test(expiry) && Number(expiry) >= Math.floor(Date.now() / 1000))) {
      // These are envd's words, which clients compare.
      throw new ApiError(401, 'signature is already expired');
    }
    const [path, user] = [query.get('path') ?? '', query.get('username') ?? ''];
    // Colons divide the signed text, so one in the name could pass a part of the path off as the operation.
    const isWellFormed = /^v1_[A-Za-z0-9+/]{43}$/.test(signature) && !user.includes(':');
    const fits = (token: string): boolean => {
      const text = [path, operation, user, token, ...(expiry === null ? [] : [expiry])].join(':');
      return isSame(signature, `v1_${createHash('sha256').update(text).digest('base64').slice(0, 43)}`);
    };
    const search = (): string | undefined => [...this.#tokens].find(([, token]) => fits(token))?.[0];
    if (isWellFormed && named !== undefined && fits(this.#services.tokens.access(named))) return named;
    const found = isWellFormed && named === undefined && (search() ?? (await this.#refresh().then(search)));
    if (found) return found;
    throw new ApiError(401, 'The signature is wrong, or its sandbox has ended. Make a new URL.');
  }

  /** Requests share a list that has not begun yet. An earlier one could lack their sandbox. */
  #refresh(): Promise<void> {
    const { sandboxes, tokens } = this.#services;
    const list = async (): Promise<void> => {
      await sleep(Math.max(this.#listedAt + listingGapMs - performance.now(), 0));
      this.#waiting = undefined;
      const vms = await sandboxes.list().finally(() => {
        this.#listedAt = performance.now();
      });
      this.#tokens = new Map(vms.map(({ id }) => [id, tokens.access(id)]));
    };
    if (!this.#waiting) this.#listing = this.#waiting = this.#listing.then(list, list);
    return this.#waiting;
  }
}
