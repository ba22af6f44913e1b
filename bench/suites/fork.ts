import { type ForkFigure, type ForkRow, measureFork, type Scenario } from '../fork-trial.js';
import { effort, type Suite } from '../lab.js';
import type { MethodName } from '../methods/index.js';
import { atLeast, atMost } from '../results.js';

/** The headline: live forks against best stock, with 1 GiB of dirty memory. */
export const forkSuite: Suite = async (lab) => {
  const rows: ForkRow[] = [];
  const dirtyMiB = lab.quick ? 64 : 1024;
  const measure = async (name: MethodName, scenario: Partial<Scenario>, samples = 5): Promise<ForkRow> => {
    rows.push(await measureFork(lab, name, { dirtyMiB, ...scenario }, effort(lab, samples)));
    return rows.at(-1) as ForkRow;
  };
  await measure('stock Diff', {}, 3);
  const [best, best16] = [await measure('best stock', {}), await measure('best stock', { children: 16 })];
  const [live, live16] = [
    await measure('vmfork live', {}, 7),
    await measure('vmfork live', { children: 16 }),
  ];
  const later = await measure('vmfork live', { later: true });
  const later16 = await measure('vmfork live', { later: true, children: 16 });
  const live100 = await measure('vmfork live', { children: lab.quick ? 32 : 100 }, 3);
  const little = await measure('vmfork live', { dirtyMiB: 16, guestMiB: 5 * dirtyMiB }, 100);
  const much = await measure('vmfork live', { dirtyMiB: 4 * dirtyMiB }, 3);

  const ratio = (figure: ForkFigure, a: ForkRow, b: ForkRow): number =>
    a.figures[figure].p50 / b.figures[figure].p50;
  const spread = ({ figures: { stallMs } }: ForkRow): number => stallMs.p99 / stallMs.p50;
  return {
    tables: [{ title: 'Forks against best stock', rows }],
    targets: [
      atLeast(50, 'Stall, times shorter (minimum)', ratio('stallMs', best, live)),
      atLeast(120, 'Stall, times shorter', ratio('stallMs', best, live)),
      atLeast(50, 'Stall with 16 children, times shorter (minimum)', ratio('stallMs', best16, live16)),
      atMost(2, `Stall at ${4 * dirtyMiB} MiB dirty over that at 16 MiB`, ratio('stallMs', much, little)),
      atMost(5, 'Stall, p99 over p50', Math.max(spread(little), spread(live))),
      atLeast(8, 'First reply at once after the writes, times sooner', ratio('firstReplyMs', best, live)),
      atLeast(16, 'First reply a second later, times sooner', ratio('firstReplyMs', best, later)),
      atLeast(4, 'Last reply of 16 at once, times sooner', ratio('lastReplyMs', best16, live16)),
      atLeast(5.5, 'Last reply of 16 a second later, times sooner', ratio('lastReplyMs', best16, later16)),
      atMost(
        7,
        `Last reply of ${live100.labels.children} over that of 16`,
        ratio('lastReplyMs', live100, live16),
      ),
    ],
  };
};
