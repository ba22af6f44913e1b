import { checkInteger } from '../base/arguments.js';
import { native } from '../base/native.js';
import type { BudgetUsage, Handle } from '../base/native-types.js';

export interface BudgetStats extends BudgetUsage {
  budgetBytes: number;
}

export const maxBudgetMiB = 2 ** 20;

/**
 * Bounds the memory in which frozen pages wait for their drain after their guest has changed them. A guest
 * that finds no room waits until that block is in the layer.
 */
export class SetAsideBudget {
  readonly bytes: number;
  /** @internal */
  readonly handle: Handle<'budget'>;

  constructor(mib: number) {
    this.bytes = checkInteger('mib', mib, 1, maxBudgetMiB) * 2 ** 20;
    this.handle = native().newBudget(this.bytes);
  }

  stats(): BudgetStats {
    return { budgetBytes: this.bytes, ...native().budgetUsage(this.handle) };
  }
}
