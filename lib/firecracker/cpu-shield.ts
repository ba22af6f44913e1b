import { native } from '../native.js';
import type { Handle } from '../native-types.js';
import { FirecrackerProcess } from './process.js';
import type { Vmm } from './vmm.js';

/** Children take most of their first faults within this time. */
const settleMs = 40;

/** Keeps starting children off the CPUs of a busy parent, which would otherwise wait behind them. */
export class CpuShield {
  readonly #handle: Handle<'shield'>;

  private constructor(parent: FirecrackerProcess) {
    this.#handle = native().raiseShield(parent.handle);
  }

  /** An attached VM gets none, since it would stay confined if this process died. */
  static around(parent: Vmm): CpuShield | undefined {
    return parent instanceof FirecrackerProcess && !parent.hasExited ? new CpuShield(parent) : undefined;
  }

  keepOut(child: FirecrackerProcess): void {
    if (!child.hasExited) native().keepOut(this.#handle, child.handle);
  }

  /** For when the last child runs. */
  lowerSoon(): void {
    setTimeout(() => native().drop(this.#handle), settleMs).unref();
  }
}
