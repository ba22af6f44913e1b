import { mib, pageBytes } from '../guest.js';
import { effort, type Lab, type Suite } from '../lab.js';
import { methodNames, methods } from '../methods/index.js';
import type { Subject } from '../methods/method.js';
import type { Row } from '../results.js';
import { type Figures, sample, times } from '../sampling.js';
import { memoryOf, usedMiB } from '../system.js';

const workShare = 0.03;

interface Shape {
  stateMiB: number;
  width: number;
}

/** Fork, let each child work on a few percent of the state, keep one, and repeat. Everything is timed. */
export const rolloutSuite: Suite = async (lab) => {
  const shape = lab.quick ? { stateMiB: 32, width: 4 } : { stateMiB: 256, width: 16 };
  const rows: Row[] = [];
  for (const name of methodNames) {
    lab.progress(name);
    await using method = await methods[name](lab);
    let parent = await prepared(await method.boot(2 * shape.stateMiB), shape);
    const figures = await rounds(lab, shape, async (work) => {
      await parent.prepare(shape.width);
      await (await parent.fork(shape.width, work)).drained;
      return (winner) => {
        const former = parent;
        parent = winner;
        return former;
      };
    });
    rows.push({ labels: { method: name, ...shape }, figures });
  }

  lab.progress('a fresh start for each');
  await using method = await methods['Full snapshot'](lab);
  const figures = await rounds(
    lab,
    shape,
    async (work) => {
      await Promise.all(
        times(shape.width, async () => work(await prepared(await method.boot(2 * shape.stateMiB), shape))),
      );
      return (winner) => winner;
    },
    1,
  );
  rows.push({ labels: { method: 'fresh start', ...shape }, figures });
  return { tables: [{ title: 'Rollout loop', rows }], targets: [] };
};

async function prepared(subject: Subject, { stateMiB }: Shape): Promise<Subject> {
  await subject.probe.fill({ mib: stateMiB, seed: 1 });
  return subject;
}

/** `branch` starts the children, and gives a function that takes the winner and returns what it replaces. */
function rounds(
  lab: Lab,
  { stateMiB, width }: Shape,
  branch: (work: (child: Subject) => void) => Promise<(winner: Subject) => Subject>,
  samples = 7,
): Promise<Figures> {
  const workMiB = Math.max(1, Math.round(stateMiB * workShare));
  return sample(effort(lab, samples), async (round) => {
    const start = performance.now();
    const children: Subject[] = [];
    const working: Promise<unknown>[] = [];
    const keep = await branch((child) => {
      const range = {
        offsetMiB: ((round * width + children.push(child)) * workMiB) % (stateMiB - workMiB),
        mib: workMiB,
      };
      working.push(
        child.probe.touch({ ...range, write: true, order: 'random' }).then(({ pages }) => {
          if (pages !== (workMiB * mib) / pageBytes) throw new Error('A child did not do its work.');
        }),
      );
    });
    await Promise.all(working);
    const beforeLook = performance.now();
    const { anonymousMiB } = await memoryOf(children.map(({ pid }) => pid));
    const heldMiB = anonymousMiB + (await usedMiB(lab.dir)) - lab.usedAtStartMiB;
    const lookMs = performance.now() - beforeLook;
    const [winner, ...losers] = children;
    await Promise.all([keep(winner as Subject), ...losers].map((subject) => subject[Symbol.asyncDispose]()));
    return {
      rolloutsPerSecond: (1000 * width) / (performance.now() - start - lookMs),
      liveRolloutsPerGiB: (1024 * width) / heldMiB,
    };
  });
}
