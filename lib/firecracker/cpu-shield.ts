import { wrongType } from '../base/arguments.js';
import { native } from '../base/native.js';
import type { Handle } from '../base/native-types.js';
import { FirecrackerProcess } from './process.js';
import type { Vmm } from './vmm.js';

/** With `true`, a parent's CPUs take their share of many children. With `strict`, they take none. */
export type Shielding = boolean | 'strict';

export function checkShielding(value: unknown): Shielding {
  if (typeof value === 'boolean' || value === 'strict') return value;
  throw wrongType('shieldParents', "true, false or 'strict'", value);
}

/** Children take most of their first faults within this time. */
const settleMs = 40;

/** Keeps starting children off the CPUs of a busy parent, which would otherwise wait behind them. */
export class CpuShield {
  readonly #handle: Handle<'shield'>;

  private constructor(parent: FirecrackerProcess, isStrict: boolean) {
    this.#handle = native().raiseShield(parent.handle, isStrict);
  }

  /** An attached VM gets none, since it would stay confined if this process died. */
  static around(parent: Vmm | undefined, shielding: Shielding): CpuShield | undefined {
    if (!shielding || !(parent instanceof FirecrackerProcess) || parent.hasExited) return undefined;
    return new CpuShield(parent, shielding === 'strict');
  }

  keepOut(child: FirecrackerProcess): void {
    if (!child.hasExited) native().keepOut(this.#handle, child.handle);
  }

  /** For when the last child runs. */
  lowerSoon(): void {
    setTimeout(() => void native().release(this.#handle), settleMs).unref();
  }
}
