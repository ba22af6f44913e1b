import { existsSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { describe } from 'vitest';
import { titleOf } from '../contract/by-hand.js';
import { lazyBenches } from '../vm/setup.js';
import { whyNoMounts } from '../vm/system.js';

/** Declares tests that need the jailer, and so the real Firecracker. */
export function underJailer(declare: (binary: string) => void): void {
  const [, { binary, skip: whyNoFirecracker }] = lazyBenches;
  const hasJailer = existsSync(join(dirname(binary), 'jailer'));
  const skip = whyNoFirecracker ?? (whyNoMounts || (hasJailer ? undefined : 'there is no jailer'));
  describe.skipIf(skip)(titleOf({ name: 'jailed Firecracker', binary, skip }), () => declare(binary));
}
