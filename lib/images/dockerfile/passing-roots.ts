import { rm } from 'node:fs/promises';
import { dirname } from 'node:path';
import type { BuildCache } from '../cache.js';

/**
 * Holds the tops and bundles that RUNs boot from. They repeat earlier layers, so the store would grow with the
 * square of the number of steps if it got them all.
 */
export class PassingRoots implements BuildCache {
  readonly #store: BuildCache;
  readonly #held = new Map<string, string>();

  constructor(store: BuildCache) {
    this.#store = store;
  }

  /** For the image's own root, which can take over the bundles of the last RUN. */
  get lasting(): BuildCache {
    const store = this.#store;
    return {
      take: (key, names) => {
        const dir = this.#held.get(key);
        return dir === undefined ? store.take(key, names) : store.share(key, dir, names);
      },
      share: (...args) => store.share(...args),
      discard: (key) => store.discard(key),
    };
  }

  async take(key: string, names: readonly string[]): Promise<string | undefined> {
    return this.#held.get(key) ?? this.#store.take(key, names);
  }

  async share(key: string, dir: string): Promise<string> {
    await this.discard(key);
    this.#held.set(key, dir);
    return dir;
  }

  async discard(key: string): Promise<void> {
    const dir = this.#held.get(key);
    this.#held.delete(key);
    if (dir !== undefined) await rm(dir, { recursive: true });
  }

  async keepOnly(root: readonly { path: string }[]): Promise<void> {
    for (const [key, dir] of this.#held)
      if (!root.some(({ path }) => dirname(path) === dir)) await this.discard(key);
  }
}
