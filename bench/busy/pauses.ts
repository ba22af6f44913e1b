import { writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { setImmediate as nextTurn, setTimeout as sleep } from 'node:timers/promises';
import type { Host } from 'vmfork';
import { bootVm, mib, probeOf } from '../guest.js';
import { effort, type Lab, openDefaultHost, scratch } from '../lab.js';
import { atMost, type Row, type SuiteResult, type Target } from '../results.js';
import { inTurns, repeat, summarise } from '../sampling.js';
import { SecondProcess } from '../second-process.js';
import { Bystander, type Pause, type PauseRequest } from './bystander.js';
import { beside, bootMany, forking, type Step } from './loops.js';

/** Takes one sample in each process. */
type TakePair = () => Promise<void>;

interface Load extends PauseRequest {
  name: string;
  /** Takes pairs while the load lasts. It says how much of the load they met. */
  run(lab: Lab, host: Host, takePair: TakePair): Promise<string>;
}

const blockMs = 20;

const loads: readonly Load[] = [
  { name: 'while 20 parents fork without rest', kind: 'idle', run: manyParents },
  { name: 'behind 12 drains', kind: 'idle', run: manyDrains },
  { name: 'with the event loop blocked', kind: 'idle', run: blockedLoop },
  { name: 'beside a parent that forks 16 with a 128 MiB disk', kind: 'idle', run: diskCopies },
  { name: 'with the event loop blocked, of a guest that writes', kind: 'writing', run: blockedLoop },
  { name: 'behind 12 drains, by copy with 4 MiB dirty', kind: 'copy', run: manyDrains },
];

/** One VM's pause in the process that bears a load, against the same VM's in a second process. */
export async function pausesUnderLoad(lab: Lab): Promise<SuiteResult> {
  await using opened = await openDefaultHost(lab);
  const { host } = opened;
  {
    await using original = await bootVm(host, lab.guest, 128);
    await probeOf(original).fill({ mib: 8, seed: 1 });
    await (await original.snapshot({ name: Bystander.snapshotName })).close();
  }
  const here = await Bystander.restore(host);
  const residents = new Set(host.vms.list());
  await using second = new SecondProcess<PauseRequest, Pause>('./busy/bystander-main.js', [
    lab.firecracker,
    host.dir,
  ]);
  // The first capture of each warms its code up, under no load.
  await Promise.all([here.pause({ kind: 'idle' }), second.ask({ kind: 'idle' })]);

  const rows: Row[] = [];
  const targets: Target[] = [];
  for (const { name, kind, run } of loads) {
    lab.progress(`a pause ${name}`);
    const pairs: [Pause, Pause][] = [];
    const load = await run(lab, host, async () => {
      const pause = (): Promise<Pause> => here.pause({ kind });
      pairs.push(await inTurns(pairs.length, pause, () => second.ask({ kind })));
    });
    await Promise.all(host.vms.list().map((vm) => residents.has(vm) || vm.close()));

    const of = (side: 0 | 1, figure: keyof Pause) =>
      summarise(pairs.flatMap((pair) => pair[side][figure] ?? []));
    const figures = {
      pauseMs: of(0, 'pauseMs'),
      secondPauseMs: of(1, 'pauseMs'),
      captureMs: of(0, 'captureMs'),
      secondCaptureMs: of(1, 'captureMs'),
      stallMs: of(0, 'stallMs'),
      secondStallMs: of(1, 'stallMs'),
    };
    rows.push({ labels: { pause: name, load }, figures });
    const ratio = figures.pauseMs.p50 / figures.secondPauseMs.p50;
    if (kind !== 'writing')
      targets.push(atMost(1.5, `An idle VM's pause ${name}, over that in a second process`, ratio));
  }
  return { tables: [{ title: 'Pauses under load', rows }], targets };
}

/** Gives the rate at which the steps ran. */
async function pairsBeside(
  lab: Lab,
  steps: readonly Step[],
  takePair: TakePair,
  forMs: number,
): Promise<string> {
  let done = 0;
  const counted = steps.map((step) => () => step().then(() => done++));
  const start = performance.now();
  await beside(counted, async () => {
    await sleep(lab.quick ? 0 : 500);
    await repeat(effort(lab, 30, forMs), takePair);
  });
  return ((1000 * done) / (performance.now() - start)).toPrecision(3);
}

async function manyParents(lab: Lab, host: Host, takePair: TakePair): Promise<string> {
  const parents = await bootMany(lab, host, lab.quick ? 3 : 20, 64);
  const steps = parents.map((parent) => forking(parent));
  return `${await pairsBeside(lab, steps, takePair, 25_000)} forks a second`;
}

/** Each round queues the drains anew. Its pairs are few, so that they end before the drains do. */
async function manyDrains(lab: Lab, host: Host, takePair: TakePair): Promise<string> {
  const [count, dirtyMiB, pairsEach] = lab.quick ? [3, 4, 1] : [12, 48, 4];
  const parents = await bootMany(lab, host, count, 64);
  const stillDraining: number[] = [];
  await repeat(effort(lab, 12), async (round) => {
    await Promise.all(parents.map((parent) => probeOf(parent).fill({ mib: dirtyMiB, seed: round + 1 })));
    const snapshots = await Promise.all(parents.map((parent) => parent.checkpoint()));
    let pending = count;
    const sampling = async (): Promise<void> => {
      for (let pair = 0; pair < pairsEach; pair++) {
        await takePair();
        stillDraining.push(pending);
      }
    };
    await Promise.all([sampling(), ...snapshots.map(({ drained }) => drained.then(() => pending--))]);
    await Promise.all(snapshots.map((snapshot) => snapshot.close()));
  });
  return `a median of ${summarise(stillDraining).p50} still draining after a pair`;
}

async function blockedLoop(lab: Lab, _host: Host, takePair: TakePair): Promise<string> {
  const compute = async (): Promise<void> => {
    await nextTurn();
    for (const end = performance.now() + blockMs; performance.now() < end; );
  };
  return `${await pairsBeside(lab, [compute], takePair, 10_000)} turns a second`;
}

async function diskCopies(lab: Lab, host: Host, takePair: TakePair): Promise<string> {
  const [count, diskMiB] = lab.quick ? [2, 4] : [16, 128];
  await using dir = await scratch(lab.dir);
  const path = join(dir.path, 'disk');
  await writeFile(path, Buffer.alloc(diskMiB * mib, 0xa5));
  await using parent = await bootVm(host, lab.guest, 64, [{ path }]);
  return `${await pairsBeside(lab, [forking(parent, count)], takePair, 15_000)} forks a second`;
}
