import { type Contender, type ForkRow, measureFork } from '../fork-trial.js';
import { effort, type Suite } from '../lab.js';
import type { MethodName } from '../methods/index.js';

const rivals: readonly MethodName[] = [
  'Full snapshot',
  'best stock',
  'AgentENV, our model',
  'vmfork, by copy',
  'vmfork',
];

/** Every method, as the dirty memory of a busy parent grows. */
export const dirtySuite: Suite = async (lab) => {
  const rows: ForkRow[] = [];
  for (const children of lab.quick ? [4] : [1, 16]) {
    for (const method of rivals) {
      for (const dirtyMiB of lab.quick ? [32] : [16, 64, 128, 256, 512, 1024]) {
        // The headline suites have more samples of the large sizes.
        const samples = dirtyMiB <= 256 ? 3 : 1;
        rows.push(await measureFork(lab, { method, dirtyMiB, children, busy: true }, effort(lab, samples)));
      }
    }
  }
  return { tables: [{ title: 'Dirty memory', rows }], targets: [] };
};

const variants: readonly Partial<Contender>[] = [{ scattered: true }, {}, { busy: false }, { guestMiB: 128 }];

/** One axis at a time, from 16 children of a busy guest of 1280 MiB with 64 MiB dirty. */
export const axesSuite: Suite = async (lab) => {
  const base = lab.quick
    ? { dirtyMiB: 8, guestMiB: 128, children: 2, busy: true }
    : { dirtyMiB: 64, guestMiB: 1280, children: 16, busy: true };
  const contenders: Contender[] = (lab.quick ? variants.slice(0, 1) : variants).flatMap((variant) =>
    (['best stock', 'vmfork'] as const).map((method) => ({ method, ...base, ...variant })),
  );
  contenders.push({ ...base, method: 'vmfork, no shield' }, { ...base, method: 'vmfork, strict shield' });
  if (!lab.quick) contenders.push({ ...base, method: 'vmfork', guestMiB: 12288 });
  const rows: ForkRow[] = [];
  for (const contender of contenders) rows.push(await measureFork(lab, contender, effort(lab, 5)));
  return { tables: [{ title: 'The other axes', rows }], targets: [] };
};
