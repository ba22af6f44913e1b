import { mib } from '../guest.js';
import { effort, type Lab, type Suite } from '../lab.js';
import { type MethodName, methods } from '../methods/index.js';
import type { Subject } from '../methods/method.js';
import { atLeast, type Row, type Target } from '../results.js';
import { type Figures, sample } from '../sampling.js';
import { memoryOf, sharedFilesMiB } from '../system.js';
import type { TraceName } from '../trace.js';
import { StateModel, stateOffsetMiB, Workload } from '../workload.js';
import { wholeSandbox } from './fork.js';

type LoopFigure = 'rolloutsPerSecond' | 'liveRolloutsPerGiB';

const seed = 1;

/** Fork a whole sandbox, have each child replay real work, keep one, and repeat. */
export const rolloutSuite: Suite = async (lab) => {
  const rows: Row[] = [];
  const targets: Target[] = [];
  for (const replay of ['first-command', 'pytest'] as const) {
    const measure = async (method: MethodName): Promise<Figures<LoopFigure>> => {
      lab.progress(`${method}, ${replay}`);
      const figures = await loop(lab, method, replay);
      rows.push({ labels: { method, replay }, figures });
      return figures;
    };
    const baselines = [await measure('best stock'), await measure('AgentENV, our model')];
    const ours = await measure('vmfork');
    const overBest = (figure: LoopFigure): number =>
      ours[figure].p50 / Math.max(...baselines.map((each) => each[figure].p50));
    targets.push(
      atLeast(
        2,
        `Rollouts a second with the replay of ${replay}, over the best baseline`,
        overBest('rolloutsPerSecond'),
      ),
      atLeast(1, 'The same for live rollouts in a GiB', overBest('liveRolloutsPerGiB')),
    );
  }
  return { tables: [{ title: 'A loop of fork, replay, keep one', rows }], targets };
};

/** Each round is a sample. It counts starting processes and ending the losers, but not what a baseline gets free. */
async function loop(lab: Lab, name: MethodName, replay: TraceName): Promise<Figures<LoopFigure>> {
  const { dirtyMiB, diskMiB, guestMiB } = wholeSandbox(lab);
  const width = lab.quick ? 4 : 16;
  const [workload, model] = [await Workload.open(dirtyMiB), new StateModel(seed)];
  await using method = await methods[name](lab);
  let parent = await method.boot(guestMiB, (dir) => workload.makeDisk(dir));
  await workload.install(parent.probe, diskMiB);
  await parent.probe.fill({ offsetMiB: stateOffsetMiB, mib: dirtyMiB, seed });
  const ownMiB = async (): Promise<number> => (await memoryOf([process.pid])).anonymousMiB;
  const ownAtStartMiB = await ownMiB();

  return await sample(effort(lab, 11), async () => {
    const work = workload.plan(replay, model);
    await parent.provide();
    const start = performance.now();
    const { children, freeMs, drained } = await parent.fork(width);
    await Promise.all(children.map(({ probe }) => work(probe)));
    const filesMiB = (await drained) / mib;

    const beforeLook = performance.now();
    const { anonymousMiB } = await memoryOf(children.map(({ pid }) => pid));
    const servingMiB =
      name === 'vmfork' ? (await sharedFilesMiB()) + Math.max(0, (await ownMiB()) - ownAtStartMiB) : 0;
    const lookMs = performance.now() - beforeLook;

    const [winner, ...losers] = children as [Subject, ...Subject[]];
    await Promise.all([parent, ...losers].map((subject) => subject[Symbol.asyncDispose]()));
    parent = winner;
    return {
      rolloutsPerSecond: (1000 * width) / (performance.now() - start - freeMs - lookMs),
      liveRolloutsPerGiB: (1024 * width) / (anonymousMiB + filesMiB + servingMiB),
    };
  });
}
