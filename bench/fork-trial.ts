import { setTimeout as sleep } from 'node:timers/promises';
import type { Probe } from 'vmfork/testing';
import { type Pattern, verifyPattern } from './guest.js';
import type { Lab } from './lab.js';
import { type MethodName, methods } from './methods/index.js';
import type { Subject } from './methods/method.js';
import type { Row } from './results.js';
import { type Effort, type Figures, repeat, summariseEach } from './sampling.js';
import { stolenMs } from './system.js';
import type { TraceName } from './trace.js';
import { StateModel, stateOffsetMiB, verifyDisk, Workload, writerRange } from './workload.js';

/** A method, and the guest that it forks. */
export interface Contender {
  method: MethodName;
  dirtyMiB: number;
  /** Default: 1. */
  children?: number;
  /** How much of a disk the parent has just written. By default it has none. */
  diskMiB?: number;
  /** Default: a quarter more than the dirty memory spans, and at least 128. */
  guestMiB?: number;
  /** What each child replays after its reply, in this order. It needs a disk. */
  replays?: readonly TraceName[];
  /** The parent keeps writing to 4 MiB. So does each child, until its first command stops that. */
  busy?: boolean;
  /** Dirties every fourth page, and so all 64 KiB blocks of four times the memory. */
  scattered?: boolean;
  /** After its first fork, the parent rewrites its dirty memory and forks again. */
  repeated?: boolean;
}

export type ForkFigure =
  | 'pauseMs'
  | 'stallMs'
  | 'repeatedStallMs'
  | 'replyMs'
  | 'firstCommandMs'
  | 'pytestMs'
  | 'heapMs'
  | 'drainedMs'
  | 'stolenMs';

type Sample = Partial<Record<ForkFigure, number>>;

export interface ForkRow extends Row {
  figures: Figures;
}

const figureOf = { 'first-command': 'firstCommandMs', pytest: 'pytestMs', heap: 'heapMs' } as const;
/** A host that is itself a VM hands freed memory back about 2 s later, and may be throttled while it does. */
const restMsPerGiB = 1500;

/** The contenders take turns, one sample each, so that a host whose speed drifts treats them alike. */
export async function measureForks<Key extends string>(
  lab: Lab,
  contenders: Record<Key, Contender>,
  effort: Effort,
): Promise<Record<Key, ForkRow>> {
  const tallies = (Object.entries(contenders) as [Key, Contender][]).map(([key, contender]) => ({
    key,
    contender,
    labels: labelsOf(contender),
    samples: [] as Record<string, number>[],
  }));
  await repeat(effort, async (index) => {
    for (const { contender, labels, samples } of tallies) {
      lab.progress(Object.values(labels).join(' '));
      samples.push(await takeSample(lab, contender, index + 2));
      if (contender.dirtyMiB >= 1024) await sleep((restMsPerGiB * contender.dirtyMiB) / 1024);
    }
  });
  const rows = tallies.map(({ key, labels, samples }) => [key, { labels, figures: summariseEach(samples) }]);
  return Object.fromEntries(rows);
}

export async function measureFork(lab: Lab, contender: Contender, effort: Effort): Promise<ForkRow> {
  return (await measureForks(lab, { contender }, effort)).contender;
}

/** The best median among these rows. */
export function least(figure: ForkFigure, ...rows: ForkRow[]): number {
  return Math.min(...rows.map(({ figures }) => figures[figure]?.p50 ?? Number.NaN));
}

function spanMiBOf({ dirtyMiB, scattered }: Contender): number {
  return scattered ? 4 * dirtyMiB : dirtyMiB;
}

function guestMiBOf(contender: Contender): number {
  return contender.guestMiB ?? Math.max(128, 1.25 * spanMiBOf(contender));
}

function labelsOf(contender: Contender): Row['labels'] {
  const { method, dirtyMiB, diskMiB = 0, children = 1, scattered, busy } = contender;
  const parent = `${busy ? 'busy' : 'idle'}${scattered ? ', scattered' : ''}`;
  return { method, guestMiB: guestMiBOf(contender), dirtyMiB, diskMiB, children, parent };
}

async function takeSample(lab: Lab, contender: Contender, seed: number): Promise<Sample> {
  const { diskMiB, scattered, repeated } = contender;
  const workload = diskMiB ? await Workload.open(contender.dirtyMiB) : undefined;
  await using method = await methods[contender.method](lab);
  await using parent = await method.boot(guestMiBOf(contender), workload?.makeDisk.bind(workload));
  await workload?.install(parent.probe, diskMiB ?? 0);
  const pattern = { offsetMiB: stateOffsetMiB, mib: spanMiBOf(contender), seed, stride: scattered ? 4 : 1 };
  const first = await trial(parent, contender, pattern, workload);
  if (!repeated) return first;
  const again = await trial(parent, contender, { ...pattern, seed: seed + 1000 }, workload);
  return { ...first, repeatedStallMs: again.stallMs };
}

async function trial(
  parent: Subject,
  { children: count = 1, busy, replays = [] }: Contender,
  pattern: Pattern,
  workload: Workload | undefined,
): Promise<Sample> {
  const { probe } = parent;
  const model = new StateModel(pattern.seed);
  const steps: [ForkFigure, (child: Probe) => Promise<unknown>][] = [
    ['replyMs', (child) => (busy ? child.stopWriter() : child.ping())],
  ];
  for (const name of replays) steps.push([figureOf[name], (workload as Workload).plan(name, model)]);
  await parent.prepare(count);
  await probe.fill(pattern);
  await parent.provide();
  if (busy) await probe.startWriter(writerRange);
  const stolenBefore = await stolenMs();
  if (busy) await probe.stall();

  const start = performance.now();
  const { children, pauseMs, freeMs, drained } = await parent.fork(count);
  const sinceStart = (): number => performance.now() - start - freeMs;
  const drainedAt = drained.then(sinceStart);
  const sample: Sample = { pauseMs };
  for (const [figure, step] of steps) {
    await Promise.all(children.map((child) => step(child.probe)));
    sample[figure] = sinceStart();
  }
  sample.drainedMs = await drainedAt;
  if (busy) sample.stallMs = await probe.stall();
  sample.stolenMs = (await stolenMs()) - stolenBefore;

  if (busy) await probe.stopWriter();
  for (const [turn, child] of children.entries()) {
    if (busy && !(await child.probe.verifyWriter()).consistent)
      throw new Error('A child holds no single instant.');
    // A replay has checked the pages that it touched, and changed some.
    if (replays.length === 0) await verifyPattern(child.probe, pattern, turn);
    if (workload) await verifyDisk(child.probe);
  }
  await Promise.all(children.map((child) => child[Symbol.asyncDispose]()));
  return sample;
}
