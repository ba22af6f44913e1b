import { type Contender, type ForkRow, least, measureForks } from '../fork-trial.js';
import { effort, type Lab, type Suite } from '../lab.js';
import type { MethodName } from '../methods/index.js';
import { atLeast, atMost } from '../results.js';

/** A sandbox as users have it. */
export function wholeSandbox(lab: Lab): Required<Pick<Contender, 'dirtyMiB' | 'diskMiB' | 'guestMiB'>> {
  return lab.quick
    ? { dirtyMiB: 32, diskMiB: 8, guestMiB: 128 }
    : { dirtyMiB: 1024, diskMiB: 1024, guestMiB: 1280 };
}

/** The headline: from the call until the children have answered, and until they are through real work. */
export const forkSuite: Suite = async (lab) => {
  const [few, many] = lab.quick ? [4, 20] : [16, 100];
  const of = (method: MethodName, children: number, rest: Partial<Contender> = {}): Contender => ({
    method,
    children,
    ...wholeSandbox(lab),
    replays: children === few ? ['first-command', 'pytest'] : ['first-command'],
    ...rest,
  });
  const rivals = (rest?: Partial<Contender>) => ({
    best: of('best stock', 1, rest),
    model: of('AgentENV, our model', 1, rest),
    ours: of('vmfork', 1, rest),
    best16: of('best stock', few, rest),
    model16: of('AgentENV, our model', few, rest),
    ours16: of('vmfork', few, rest),
  });
  const much = await measureForks(
    lab,
    { ...rivals(), floor16: of('no capture', few), ours100: of('vmfork', many) },
    effort(lab, 7),
  );
  const little = await measureForks(lab, rivals({ dirtyMiB: 16, replays: [] }), effort(lab, 9));
  const heap = await measureForks(
    lab,
    { floor: of('no capture', 4, { replays: ['heap'] }), ours: of('vmfork', 4, { replays: ['heap'] }) },
    effort(lab, 3),
  );

  const sooner = (ours: ForkRow, ...baselines: ForkRow[]): number =>
    least('replyMs', ...baselines) / least('replyMs', ours);
  const overFloor = (figure: 'firstCommandMs' | 'pytestMs'): number =>
    least(figure, much.ours16) / least(figure, much.floor16);
  return {
    tables: [
      { title: 'A whole sandbox, and replays of real work', rows: Object.values(much) },
      { title: 'The same with little dirty memory', rows: Object.values(little) },
      { title: 'A replay of Python with a large heap', rows: Object.values(heap) },
    ],
    targets: [
      atLeast(15, "One child's bare reply, times sooner", sooner(much.ours, much.best, much.model)),
      atLeast(6, `The last of ${few}`, sooner(much.ours16, much.best16, much.model16)),
      atLeast(1, 'One child with 16 MiB dirty', sooner(little.ours, little.best, little.model)),
      atLeast(
        1,
        `The last of ${few} with 16 MiB dirty`,
        sooner(little.ours16, little.best16, little.model16),
      ),
      atMost(1.1, `${few} children through the first command, over no capture`, overFloor('firstCommandMs')),
      atMost(1.1, 'The same through pytest', overFloor('pytestMs')),
      atMost(
        6.5,
        `${many} children through the first command, over ${few}`,
        least('firstCommandMs', much.ours100) / least('firstCommandMs', much.ours16),
      ),
    ],
  };
};
