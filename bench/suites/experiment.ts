import { type ForkRow, measureFork, type Scenario } from '../fork-trial.js';
import { effort, type Suite } from '../lab.js';
import { type MethodName, methodNames } from '../methods/index.js';

/** Every method, as dirty memory grows. */
export const dirtySuite: Suite = async (lab) => {
  const rows: ForkRow[] = [];
  for (const children of lab.quick ? [16] : [1, 16]) {
    for (const name of methodNames) {
      for (const dirtyMiB of lab.quick ? [0, 32] : [0, 16, 64, 128, 256, 512, 1024, 4096]) {
        // At this size a reply waits for the copy, whatever the number of children.
        if (dirtyMiB > 1024 && children === 1 && name !== 'vmfork live') continue;
        const samples = dirtyMiB <= 128 ? 5 : dirtyMiB <= 512 ? 3 : 1;
        rows.push(await measureFork(lab, { method: name, dirtyMiB, children }, effort(lab, samples)));
      }
    }
  }
  return { tables: [{ title: 'Dirty memory', rows }], targets: [] };
};

const variants: readonly Partial<Scenario>[] = [
  {},
  { scattered: true },
  { idle: true },
  { repeated: true },
  { later: true },
  { awaited: true },
  { emptyPool: true },
  { children: 100 },
  { guestMiB: 128 },
  { guestMiB: 12288 },
];

/** One axis at a time, from 16 children of a 1280 MiB guest with 64 MiB dirty. */
export const axesSuite: Suite = async (lab) => {
  const rows: ForkRow[] = [];
  const base = lab.quick
    ? { dirtyMiB: 8, guestMiB: 128, children: 2 }
    : { dirtyMiB: 64, guestMiB: 1280, children: 16 };
  const names: readonly MethodName[] = lab.quick ? ['best stock', 'vmfork live'] : methodNames;
  for (const variant of lab.quick ? variants.slice(1, 4) : variants) {
    for (const name of names) {
      const writesWholeGuest = name === 'Full snapshot' || name === 'best stock';
      const samples = writesWholeGuest && variant.guestMiB === 12288 ? 1 : 3;
      rows.push(await measureFork(lab, { method: name, ...base, ...variant }, effort(lab, samples)));
    }
  }
  return { tables: [{ title: 'The other axes', rows }], targets: [] };
};
