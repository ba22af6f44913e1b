import { setTimeout as sleep } from 'node:timers/promises';
import { mib, type Pattern, pageBytes, verifyPattern } from './guest.js';
import type { Lab } from './lab.js';
import { type MethodName, methods } from './methods/index.js';
import type { Subject } from './methods/method.js';
import type { Row } from './results.js';
import { type Effort, type Figures, sample } from './sampling.js';
import { memoryOf } from './system.js';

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
  /** Forks one parent again and again, rewriting its dirty memory before each. By default each sample boots anew. */
  repeated?: boolean;
  /** Forks a second after the writes, not at once. */
  later?: boolean;
  /** Starts no Firecracker beforehand. */
  emptyPool?: boolean;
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
  | 'writtenMiB';

export interface ForkRow extends Row {
  figures: Figures<ForkFigure>;
}

const writerMiB = 4;
const workingSetMiB = 16;
const rewriteMiB = 16;

export async function measureFork(
  lab: Lab,
  name: MethodName,
  scenario: Scenario,
  effort: Effort,
): Promise<ForkRow> {
  const { dirtyMiB, children = 1, scattered, idle, repeated, later, emptyPool } = scenario;
  const spanMiB = scattered ? 4 * dirtyMiB : dirtyMiB;
  const guestMiB = scenario.guestMiB ?? Math.max(128, spanMiB * 1.25);
  const variant = Object.entries({ scattered, idle, repeated, later, 'empty pool': emptyPool }).filter(
    ([, on]) => on,
  );
  const labels = {
    method: name,
    guestMiB,
    dirtyMiB,
    children,
    variant: variant.map(([key]) => key).join(', '),
  };
  lab.progress(Object.values(labels).join(' '));

  await using method = await methods[name](lab);
  const run = (parent: Subject, seed: number): Promise<Record<ForkFigure, number>> =>
    trial(parent, scenario, { mib: spanMiB, seed, stride: scattered ? 4 : 1 });
  await using regular = repeated ? await method.boot(guestMiB) : undefined;
  if (regular) await run(regular, 1);
  const figures = await sample(effort, async (index) => {
    if (regular) return run(regular, index + 2);
    await using parent = await method.boot(guestMiB);
    return await run(parent, index + 2);
  });
  if (idle) figures.stallMs = { p50: Number.NaN, p99: Number.NaN, n: 0 };
  return { labels, figures };
}

async function trial(
  parent: Subject,
  scenario: Scenario,
  pattern: Pattern,
): Promise<Record<ForkFigure, number>> {
  const { children: count = 1, idle, later, emptyPool } = scenario;
  const { probe } = parent;
  await parent.prepare(emptyPool ? 0 : count);
  await probe.fill(pattern);
  if (!idle) await probe.startWriter({ offsetMiB: pattern.mib, mib: writerMiB });
  if (later) await sleep(1000);
  await probe.stall();

  const children: Subject[] = [];
  const replies: Promise<number>[] = [];
  const start = performance.now();
  const sinceStart = (): number => performance.now() - start;
  // A child inherits the running writer. Stopping it is its first command, so that it leaves the CPU to the rest.
  const { pauseMs, drained } = await parent.fork(count, (child) => {
    children.push(child);
    replies.push((idle ? child.probe.ping() : child.probe.stopWriter()).then(sinceStart));
  });
  const drainedAt = drained.then(sinceStart);
  const replyMs = await Promise.all(replies);
  await children[0]?.probe.touch({ mib: Math.min(workingSetMiB, pattern.mib) });
  const workingSetMs = sinceStart();
  const drainedMs = await drainedAt;
  const stallMs = await probe.stall();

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
    stallMs,
    firstReplyMs: Math.min(...replyMs),
    lastReplyMs: Math.max(...replyMs),
    workingSetMs,
    drainedMs,
    rewriteUsPerPage: (1000 * rewrite) / rewrittenPages,
    hostMiB,
    writtenMiB,
  };
}
