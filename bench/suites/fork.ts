import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { type ForkFigure, type ForkRow, measureFork, measureForks } from '../fork-trial.js';
import { mib } from '../guest.js';
import { effort, type Lab, type Suite, scratch } from '../lab.js';
import { methods } from '../methods/index.js';
import { writeZeros } from '../methods/stock.js';
import { atLeast, atMost, type Row } from '../results.js';
import { sample } from '../sampling.js';

/** The headline: live forks against best stock, with 1 GiB of dirty memory. */
export const forkSuite: Suite = async (lab) => {
  const dirtyMiB = lab.quick ? 32 : 1024;
  const stock = { method: 'best stock', dirtyMiB } as const;
  const ours = { method: 'vmfork live', dirtyMiB } as const;
  const diff = await measureFork(lab, { method: 'stock Diff', dirtyMiB }, effort(lab, 3));
  const headline = await measureForks(
    lab,
    {
      best: stock,
      live: ours,
      later: { ...ours, later: true },
      best16: { ...stock, children: 16 },
      live16: { ...ours, children: 16 },
      later16: { ...ours, children: 16, later: true },
      unshielded16: { method: 'vmfork live, no shield', dirtyMiB, children: 16, later: true },
      strict16: { method: 'vmfork live, strict shield', dirtyMiB, children: 16, later: true },
      bestAwaited16: { ...stock, children: 16, awaited: true },
      awaited16: { ...ours, children: 16, awaited: true },
      live100: { ...ours, children: lab.quick ? 20 : 100 },
    },
    effort(lab, 7),
  );
  const { best, live, later, best16, live16, later16, unshielded16, strict16, live100 } = headline;
  const little = await measureFork(lab, { ...ours, dirtyMiB: 16, guestMiB: 5 * dirtyMiB }, effort(lab, 100));
  const much = await measureFork(lab, { ...ours, dirtyMiB: 4 * dirtyMiB }, effort(lab, 3));

  const floor = await stallsWithoutFork(lab, dirtyMiB);

  const ratio = (figure: ForkFigure, a: ForkRow, b: ForkRow): number =>
    a.figures[figure].p50 / b.figures[figure].p50;
  const spread = ({ figures: { stallMs } }: ForkRow): number => stallMs.p99 / stallMs.p50;
  return {
    tables: [
      { title: 'Forks against best stock', rows: [diff, ...Object.values(headline), little, much] },
      { title: "The host's own noise", rows: floor },
    ],
    targets: [
      atLeast(120, 'Stall with one child, times shorter', ratio('stallMs', best, live)),
      atLeast(120, 'Stall with 16 children, times shorter', ratio('stallMs', best16, live16)),
      atLeast(120, 'The same with a strict shield', ratio('stallMs', best16, strict16)),
      atMost(2, `Stall at ${4 * dirtyMiB} MiB dirty over that at 16 MiB`, ratio('stallMs', much, little)),
      atMost(5, 'Stall, p99 over p50', Math.max(spread(little), spread(live))),
      atLeast(8, 'First reply at once after the writes, times sooner', ratio('firstReplyMs', best, live)),
      atLeast(16, 'First reply a second later, times sooner', ratio('firstReplyMs', best, later)),
      atLeast(4, 'Last reply of 16 at once, times sooner', ratio('lastReplyMs', best16, live16)),
      atLeast(5.5, 'Last reply of 16 a second later, times sooner', ratio('lastReplyMs', best16, later16)),
      atLeast(5.5, 'The same with no shield', ratio('lastReplyMs', best16, unshielded16)),
      atMost(
        7,
        `Last reply of ${live100.labels.children} over that of 16`,
        ratio('lastReplyMs', live100, live16),
      ),
    ],
  };
};

/** The floor under every stall: what a plain VM sees while the host does a drain's work without vmfork. */
async function stallsWithoutFork(lab: Lab, sizeMiB: number): Promise<Row[]> {
  lab.progress('no fork at all');
  await using method = await methods['Full snapshot'](lab);
  await using vm = await method.boot(128);
  await vm.probe.startWriter({ mib: 4 });
  await using dir = await scratch(lab.dir);
  const during = async (what: string, work: (index: number) => Promise<unknown>): Promise<Row> => {
    const figures = await sample(effort(lab, 5), async (index) => {
      await vm.probe.stall();
      await work(index);
      return { stallMs: await vm.probe.stall() };
    });
    return { labels: { 'a plain VM that is not forked, while the host': what }, figures };
  };
  return [
    await during(`idles for ${sizeMiB} ms`, () => sleep(sizeMiB)),
    await during(`writes a file of ${sizeMiB} MiB`, (index) =>
      writeZeros(join(dir.path, `${index}`), sizeMiB * mib),
    ),
  ];
}
