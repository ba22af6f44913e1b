import type { Host, MemoryMode, Snapshot, Vm } from 'vmfork';
import { bootVm, probeOf } from '../guest.js';
import { effort, type Lab, openHost } from '../lab.js';
import { atMost, type Row, type SuiteResult } from '../results.js';
import { type Effort, type Figures, repeat, summariseEach } from '../sampling.js';

type Sweep = 'firstReadUs' | 'laterReadUs' | 'firstWriteUs' | 'laterWriteUs' | 'writeAfterReadUs';

/** The modes take turns, and each goes first as often as the others. */
async function byMode<Mode extends MemoryMode, Name extends string>(
  modes: readonly Mode[],
  samples: Effort,
  trial: (memory: Mode) => Promise<Record<Name, number>>,
): Promise<Record<Mode, Figures<Name>>> {
  const tallies = modes.map((mode) => ({ mode, taken: [] as Record<Name, number>[] }));
  await repeat(samples, async (turn) => {
    const first = turn % modes.length;
    for (const { mode, taken } of [...tallies.slice(first), ...tallies.slice(0, first)])
      taken.push(await trial(mode));
  });
  return Object.fromEntries(tallies.map(({ mode, taken }) => [mode, summariseEach(taken)])) as Record<
    Mode,
    Figures<Name>
  >;
}

/** Each sample has a new image, of which no earlier guest has left a trail or shared pages. */
async function sweeps(
  host: Host,
  parent: Vm,
  mib: number,
  memory: MemoryMode,
): Promise<Record<Sweep, number>> {
  const inTurn = async (...writes: boolean[]): Promise<number[]> => {
    await using snapshot = await parent.checkpoint();
    await snapshot.drained;
    await using fork = await host.restore(snapshot, { count: writes.length, memory });
    const costs: number[] = [];
    for (const child of fork.children) await probeOf(child).ping();
    for (const [index, child] of fork.children.entries()) {
      const { ms, pages } = await probeOf(child).touch({ mib, write: writes[index] });
      costs.push((1000 * ms) / pages);
    }
    return costs;
  };
  const [firstReadUs = 0, laterReadUs = 0, writeAfterReadUs = 0] = await inTurn(false, false, true);
  const [firstWriteUs = 0, laterWriteUs = 0] = await inTurn(true, true);
  return { firstReadUs, laterReadUs, firstWriteUs, laterWriteUs, writeAfterReadUs };
}

/** The parent's memory is of that mode too. It has read some, written more, and keeps writing. */
async function forkOf16(
  host: Host,
  snapshot: Snapshot,
  mib: number,
  memory: MemoryMode,
): Promise<Record<'pauseMs' | 'lastReplyMs', number>> {
  await using restored = await host.restore(snapshot, { memory });
  const [parent] = restored.children as [Vm];
  await host.warm({ count: 16 });
  const probe = probeOf(parent);
  await probe.touch({ mib: mib / 4 });
  await probe.fill({ offsetMiB: mib / 4, mib: mib / 2, seed: 2 });
  await probe.startWriter({ offsetMiB: mib, mib: 4 });
  const replies: Promise<unknown>[] = [];
  const command = (child: Vm): void => void replies.push(probeOf(child).stopWriter());
  host.on('start', command);
  const start = performance.now();
  await using fork = await parent.fork({ count: 16, memory }).finally(() => host.off('start', command));
  await Promise.all(replies);
  const lastReplyMs = performance.now() - start;
  for (const child of fork.children) {
    if (!(await probeOf(child).verifyWriter()).consistent)
      throw new Error('A child holds no single instant.');
  }
  return { pauseMs: fork.timings.pauseMs, lastReplyMs };
}

/** What sharing costs in time. */
export async function measureSpeed(lab: Lab): Promise<SuiteResult> {
  const mib = lab.quick ? 16 : 256;
  await using opened = await openHost(lab);
  const { host } = opened;
  const parent = await bootVm(host, lab.guest, mib + 16);
  await probeOf(parent).fill({ mib, seed: 1 });
  await using snapshot = await parent.checkpoint();
  await snapshot.drained;

  lab.progress('forks of 16');
  const forks = await byMode(['shared', 'lazy'], effort(lab, 60), (memory) =>
    forkOf16(host, snapshot, mib, memory),
  );
  lab.progress('sweeps');
  const swept = await byMode(['shared', 'lazy', 'mapped'], effort(lab, 5), (memory) =>
    sweeps(host, parent, mib, memory),
  );

  const rowsOf = (figures: Record<string, Figures>): Row[] =>
    Object.entries(figures).map(([memory, each]) => ({ labels: { memory }, figures: each }));
  const over = (rival: 'lazy' | 'mapped', sweep: Sweep): number =>
    swept.shared[sweep].p50 / swept[rival][sweep].p50;
  return {
    tables: [
      { title: 'Forks of 16, by the memory of parent and children', rows: rowsOf(forks) },
      { title: `Sweeps over ${mib} MiB, for each page`, rows: rowsOf(swept) },
    ],
    targets: [
      atMost(1, "The parent's pause, over lazy", forks.shared.pauseMs.p50 / forks.lazy.pauseMs.p50),
      atMost(
        1.15,
        'The last reply of 16, over lazy',
        forks.shared.lastReplyMs.p50 / forks.lazy.lastReplyMs.p50,
      ),
      atMost(
        1.1,
        "The first sibling's sweep of reads, over the File back end",
        over('mapped', 'firstReadUs'),
      ),
      atMost(1.1, "A later sibling's sweep of reads", over('mapped', 'laterReadUs')),
      atMost(1.5, "The first sibling's sweep of writes, over lazy", over('lazy', 'firstWriteUs')),
      atMost(1.5, "A later sibling's sweep of writes", over('lazy', 'laterWriteUs')),
      atMost(1.5, 'The same, over pages that its siblings share', over('lazy', 'writeAfterReadUs')),
    ],
  };
}
