import { ended } from './waiting.js';

/** Work on one key runs in the order of its arrival. */
export class Turns {
  readonly #last = new Map<string, Promise<void>>();

  /** Those with work that has not ended. */
  keys(): string[] {
    return [...this.#last.keys()];
  }

  /** Resolves when the work that has arrived so far has ended. */
  async after(key: string): Promise<void> {
    await this.#last.get(key);
  }

  has(key: string): boolean {
    return this.#last.has(key);
  }

  run<Result>(keys: readonly string[], work: () => Promise<Result>): Promise<Result> {
    const result = Promise.all(keys.map((key) => this.#last.get(key))).then(work);
    const turn = ended(result).then(() => {
      for (const key of keys) if (this.#last.get(key) === turn) this.#last.delete(key);
    });
    for (const key of keys) this.#last.set(key, turn);
    return result;
  }
}
