import { report, reportTiming } from '../../base/diagnostics.js';
import { hasCode } from '../../base/errors.js';
import { abortable, ended } from '../../base/waiting.js';
import type { Drain } from '../../memory/drain.js';
import { type BudgetStats, SetAsideBudget } from '../../memory/index.js';

export interface DrainStats extends BudgetStats {
  /** Captures that are not yet in their layers. */
  pending: number;
}

/** The drains of one host, and the memory that waits for them. */
export class Drains {
  readonly budget: SetAsideBudget;
  /** Oldest first, each with the bytes of Firecracker's dump that it holds. */
  readonly #pending = new Map<Drain, number>();

  constructor(budgetMiB: number) {
    this.budget = new SetAsideBudget(budgetMiB);
  }

  stats(): DrainStats {
    return { pending: this.#pending.size, ...this.budget.stats() };
  }

  /** `id` is its snapshot's. */
  add(id: string, drain: Drain, dumpBytes: number): void {
    const start = performance.now();
    this.#pending.set(drain, dumpBytes);
    drain.ended.then(
      () => {
        this.#pending.delete(drain);
        reportTiming({ name: 'drain', id, timings: { drainMs: performance.now() - start } });
      },
      (error) => {
        this.#pending.delete(drain);
        // A parent's end is told by its own exit.
        if (!hasCode(error, 'PARENT_LOST')) report('draining a capture', error);
      },
    );
  }

  /** A dump lies on tmpfs until it is drained, so a new one waits while those before it fill half the budget. */
  async waitForDumps(signal: AbortSignal): Promise<void> {
    for (;;) {
      const dumps = [...this.#pending].filter(([, bytes]) => bytes > 0);
      const [oldest] = dumps;
      if (!oldest || dumps.reduce((sum, [, bytes]) => sum + bytes, 0) <= this.budget.bytes / 2) return;
      await finish(oldest[0], signal);
    }
  }
}

/** Hurries a drain, and resolves once all who watch it have seen it end. Its failure is theirs. */
export async function finish(drain: Drain, signal: AbortSignal): Promise<void> {
  await abortable(
    ended(drain.hurry(signal)).then(() => ended(drain.ended)),
    signal,
  );
}
