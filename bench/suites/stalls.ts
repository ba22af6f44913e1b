import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { type ForkRow, least, measureFork, measureForks } from '../fork-trial.js';
import { mib } from '../guest.js';
import { effort, type Lab, type Suite, scratch } from '../lab.js';
import { methods } from '../methods/index.js';
import { writeZeros } from '../methods/stock.js';
import { atLeast, atMost, type Row, type Target } from '../results.js';
import { sample } from '../sampling.js';
import { wholeSandbox } from './fork.js';

/** The longest wait that a busy parent sees by its own clock, from the call until its memory is drained. */
export const stallSuite: Suite = async (lab) => {
  const sandbox = { ...wholeSandbox(lab), busy: true };
  const children = lab.quick ? 4 : 16;
  const stock = { ...sandbox, method: 'best stock', repeated: true } as const;
  const live = { ...sandbox, method: 'vmfork', repeated: true } as const;
  const rows = await measureForks(
    lab,
    { best: stock, ours: live, best16: { ...stock, children }, ours16: { ...live, children } },
    effort(lab, 7),
  );
  const large = { method: 'vmfork', guestMiB: 5 * sandbox.dirtyMiB, busy: true } as const;
  const little = await measureFork(lab, { ...large, dirtyMiB: 16 }, effort(lab, 30));
  const much = await measureFork(lab, { ...large, dirtyMiB: 4 * sandbox.dirtyMiB }, effort(lab, 3));

  const shorter = (limit: number, who: string, best: ForkRow, ours: ForkRow): Target[] => [
    atLeast(limit, `Stall with ${who}, times shorter`, least('stallMs', best) / least('stallMs', ours)),
    atLeast(
      limit,
      'The same on a repeated fork',
      least('repeatedStallMs', best) / least('repeatedStallMs', ours),
    ),
  ];
  const spread = ({ figures: { stallMs } }: ForkRow): number =>
    stallMs ? stallMs.p99 / stallMs.p50 : Number.NaN;
  return {
    tables: [
      { title: "A busy parent's stall", rows: [...Object.values(rows), little, much] },
      { title: "The host's own noise", rows: await stallsWithoutFork(lab, sandbox.dirtyMiB) },
    ],
    targets: [
      ...shorter(150, 'one child', rows.best, rows.ours),
      ...shorter(60, `${children} busy children`, rows.best16, rows.ours16),
      atMost(
        2,
        `Stall at ${much.labels.dirtyMiB} MiB dirty over that at 16 MiB`,
        least('stallMs', much) / least('stallMs', little),
      ),
      atMost(5, 'Stall, p99 over p50', Math.max(spread(little), spread(rows.ours))),
    ],
  };
};

/** The floor under every stall: what a plain VM sees while the host does a drain's work without vmfork. */
async function stallsWithoutFork(lab: Lab, sizeMiB: number): Promise<Row[]> {
  lab.progress('no fork at all');
  await using method = await methods['Full snapshot'](lab);
  await using vm = await method.boot(128);
  await vm.probe.startWriter({ mib: 4 });
  await using dir = await scratch(lab.diskDir);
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
