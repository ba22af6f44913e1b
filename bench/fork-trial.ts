import { setTimeout as sleep } from 'node:timers/promises';
import { mib, type Pattern, pageBytes, verifyPattern } from './guest.js';
import type { Lab } from './lab.js';
import { type MethodName, methods } from './methods/index.js';
import type { Subject } from './methods/method.js';
import type { Row } from './results.js';
import { type Effort, type Figures, repeat, single, summariseEach } from './sampling.js';
import { memoryOf, stolenMs } from './system.js';

/** A point on the experiment's axes. */
export interface Scenario {
  dirtyMiB: number;
  /** Default: 1. */
  children?: number;
  /** Default: a quarter more than the dirty memory spans, and at least 128. */
  guestMiB?: number;
  /** Dirties every fourth page, and so all 64 KiB blocks of four times the memory. */
  scattered?: boolean;
  /** By default the parent keeps writing to 4 MiB. */
  idle?: boolean;
  /** Measures the parent's second fork, after its dirty memory was rewritten, and not its first. */
  repeated?: boolean;
  /** Forks a second after the writes, not at once. */
  later?: boolean;
  /** Starts no Firecracker beforehand. */
  emptyPool?: boolean;
  /** Sends the children their commands only when the call has returned, and not as each is loaded. */
  awaited?: boolean;
}

export type ForkFigure =
  | 'pauseMs'
  | 'stallMs'
  | 'firstReplyMs'
  | 'lastReplyMs'
  | 'drainedMs'
  | 'workingSetMs'
  | 'rewriteUsPerPage'
  | 'hostMiB'
  | 'writtenMiB'
  | 'stolenMs';

type Sample = Record<ForkFigure, number>;

export interface ForkRow extends Row {
  figures: Figures<ForkFigure>;
}

const writerMiB = 4;
const workingSetMiB = 16;
const rewriteMiB = 16;
/** A hypervisor that takes this much has stopped the whole host, which says nothing about any method. */
const maxStolenMs = 20;
const maxRetakes = 2;
/** A host that is itself a VM hands freed memory back about 2 s later, and may be throttled while it does. */
const restMsPerGiB = 1500;

/** A method at a point on the axes. */
export interface Contender extends Scenario {
  method: MethodName;
}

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
    samples: [] as Sample[],
    retaken: 0,
  }));
  await repeat(effort, async (index) => {
    for (const tally of tallies) {
      lab.progress(Object.values(tally.labels).join(' '));
      const { figures, retakes } = await takeUndisturbed(lab, tally.contender, index + 2);
      tally.samples.push(figures);
      tally.retaken += retakes;
    }
  });
  const rows = tallies.map(({ key, labels, samples, retaken }) => [
    key,
    { labels, figures: { ...summariseEach(samples), retaken: single(retaken) } },
  ]);
  return Object.fromEntries(rows);
}

export async function measureFork(lab: Lab, contender: Contender, effort: Effort): Promise<ForkRow> {
  return (await measureForks(lab, { contender }, effort)).contender;
}

function spanMiBOf({ dirtyMiB, scattered }: Scenario): number {
  return scattered ? 4 * dirtyMiB : dirtyMiB;
}

function guestMiBOf(scenario: Scenario): number {
  return scenario.guestMiB ?? Math.max(128, 1.25 * spanMiBOf(scenario));
}

function labelsOf(contender: Contender): Row['labels'] {
  const { method, dirtyMiB, children = 1, scattered, idle, repeated, later, emptyPool, awaited } = contender;
  const variants = Object.entries({ scattered, idle, repeated, later, awaited, 'empty pool': emptyPool });
  const variant = variants.flatMap(([name, isOn]) => (isOn ? [name] : [])).join(', ');
  return { method, guestMiB: guestMiBOf(contender), dirtyMiB, children, variant };
}

async function takeUndisturbed(
  lab: Lab,
  contender: Contender,
  seed: number,
): Promise<{ figures: Sample; retakes: number }> {
  for (let retakes = 0; ; retakes++) {
    const figures = await takeSample(lab, contender, seed);
    if (contender.dirtyMiB >= 1024) await sleep((restMsPerGiB * contender.dirtyMiB) / 1024);
    const mayRetake = retakes < maxRetakes && !lab.quick;
    if (!(mayRetake && figures.stolenMs > maxStolenMs)) return { figures, retakes };
  }
}

async function takeSample(lab: Lab, contender: Contender, seed: number): Promise<Sample> {
  await using method = await methods[contender.method](lab);
  await using parent = await method.boot(guestMiBOf(contender));
  const pattern = { mib: spanMiBOf(contender), seed, stride: contender.scattered ? 4 : 1 };
  if (contender.repeated) await trial(parent, contender, { ...pattern, seed: 1 });
  return await trial(parent, contender, pattern);
}

async function trial(parent: Subject, scenario: Scenario, pattern: Pattern): Promise<Sample> {
  const { children: count = 1, idle, later, emptyPool, awaited } = scenario;
  const { probe } = parent;
  await parent.prepare(emptyPool ? 0 : count);
  await probe.fill(pattern);
  if (!idle) await probe.startWriter({ offsetMiB: pattern.mib, mib: writerMiB });
  if (later) await sleep(1000);
  const stolenBefore = await stolenMs();
  await probe.stall();

  const children: Subject[] = [];
  const replies: Promise<number>[] = [];
  const start = performance.now();
  const sinceStart = (): number => performance.now() - start;
  // A child inherits the running writer. Stopping it is its first command, so that it leaves the CPU to the rest.
  const command = ({ probe }: Subject): void => {
    replies.push((idle ? probe.ping() : probe.stopWriter()).then(sinceStart));
  };
  const { pauseMs, drained } = await parent.fork(count, (child) => {
    children.push(child);
    if (!awaited) command(child);
  });
  if (awaited) children.forEach(command);
  const drainedAt = drained.then(sinceStart);
  const replyMs = await Promise.all(replies);
  await children[0]?.probe.touch({ mib: Math.min(workingSetMiB, pattern.mib) });
  const workingSetMs = sinceStart();
  const drainedMs = await drainedAt;
  const stallMs = await probe.stall();
  const stolenAfter = await stolenMs();

  if (!idle) await probe.stopWriter();
  const writtenMiB = (await drained) / mib;
  const hostMiB = writtenMiB + (await memoryOf(children.map(({ pid }) => pid))).anonymousMiB;
  const rewrite = await probe.fill({ ...pattern, mib: Math.min(rewriteMiB, pattern.mib) });
  const rewrittenPages = (Math.min(rewriteMiB, pattern.mib) * mib) / pageBytes / (pattern.stride ?? 1);
  for (const [turn, child] of children.entries()) {
    if (!idle && !(await child.probe.verifyWriter()).consistent)
      throw new Error('A child holds no single instant.');
    await verifyPattern(child.probe, pattern, turn);
  }
  await Promise.all(children.map((child) => child[Symbol.asyncDispose]()));
  return {
    pauseMs,
    stallMs: idle ? Number.NaN : stallMs,
    firstReplyMs: Math.min(...replyMs),
    lastReplyMs: Math.max(...replyMs),
    workingSetMs,
    drainedMs,
    rewriteUsPerPage: (1000 * rewrite) / rewrittenPages,
    hostMiB,
    writtenMiB,
    stolenMs: stolenAfter - stolenBefore,
  };
}
