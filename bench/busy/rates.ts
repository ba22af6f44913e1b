import { setTimeout as sleep } from 'node:timers/promises';
import type { Vm } from 'vmfork';
import { bootVm, probeOf } from '../guest.js';
import { effort, type Lab, openDefaultHost } from '../lab.js';
import { atLeast, type SuiteResult } from '../results.js';
import { elapsedMs, inTurns, sample, single, summarise, times } from '../sampling.js';
import { beside, bootMany, forking, type Step } from './loops.js';

const arrivalMs = 50;

/** Forks a second with many parents at once, against one of them alone. */
export async function forkRates(lab: Lab): Promise<SuiteResult> {
  lab.progress('forks a second');
  const [count, windowMs] = lab.quick ? [3, 100] : [20, 2000];
  await using opened = await openDefaultHost(lab);
  const steps = (await bootMany(lab, opened.host, count, 64)).map((parent) => forking(parent));
  const rateOf = async (some: Step[]): Promise<number> => {
    await opened.host.warm();
    let forks = 0;
    const counted = some.map((step) => () => step().then(() => forks++));
    const ms = await elapsedMs(() => beside(counted, () => sleep(windowMs)));
    return (1000 * forks) / ms;
  };
  const figures = await sample(effort(lab, 6), async (turn) => {
    const [many, one] = await inTurns(
      turn,
      () => rateOf(steps),
      () => rateOf(steps.slice(0, 1)),
    );
    return { many, one };
  });
  return {
    tables: [{ title: 'Forks a second', rows: [{ labels: { parents: count }, figures }] }],
    targets: [atLeast(0.9, 'Forks a second with 20 parents, over one', figures.many.p50 / figures.one.p50)],
  };
}

/** Restores arrive by the clock, whether or not the earlier ones have ended. */
export async function poolHits(lab: Lab): Promise<SuiteResult> {
  lab.progress(`a start every ${arrivalMs} ms`);
  const starts = lab.quick ? 5 : 400;
  await using opened = await openDefaultHost(lab);
  const { host } = opened;
  await using snapshot = await (await bootVm(host, lab.guest, 64)).checkpoint();
  await host.warm();

  const before = (await host.stats()).pool;
  const replyMs = await Promise.all(
    times(starts, async (index) => {
      await sleep(index * arrivalMs);
      const start = performance.now();
      await using fork = await host.restore(snapshot);
      await probeOf(fork.children[0] as Vm).ping();
      return performance.now() - start;
    }),
  );
  const hits = (await host.stats()).pool.hits - before.hits;
  const figures = { hits: single(hits), replyMs: summarise(replyMs) };
  return {
    tables: [{ title: 'The pool', rows: [{ labels: { starts, everyMs: arrivalMs }, figures }] }],
    targets: [atLeast(0.95, `Starts that find a ready process, one every ${arrivalMs} ms`, hits / starts)],
  };
}
