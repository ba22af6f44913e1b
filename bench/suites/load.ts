import { readdir, stat } from 'node:fs/promises';
import { join } from 'node:path';
import type { Host, Vm } from 'vmfork';
import { bootVm, mib, probeOf, verifyPattern } from '../guest.js';
import { type Lab, openHost, type Suite } from '../lab.js';
import { atMost, type Row, type SuiteResult } from '../results.js';
import { elapsedMs, single } from '../sampling.js';
import { type Footprint, footprint, memoryOf } from '../system.js';

const pattern = { mib: 8, seed: 1 };
const guestMiB = 64;

/** Many VMs alive at once, and many forks in a row with random kills. */
export const loadSuite: Suite = async (lab) => {
  const [crowd, forks] = lab.quick ? [20, 40] : [500, 10_000];
  await using opened = await openHost(lab);
  const root = await bootVm(opened.host, lab.guest, guestMiB);
  await probeOf(root).fill(pattern);
  const crowded = await manyAtOnce(lab, root, crowd);

  // A family of eight: any member may be forked, and any killed, also in the middle of a drain.
  const random = seededRandom();
  const family = [root];
  const steady = await staysFlat(
    lab,
    opened.host,
    `${forks} forks with random kills`,
    forks,
    async (turn) => {
      const parent = family[random(family.length)] as Vm;
      await probeOf(parent).fill({ offsetMiB: pattern.mib + random(16), length: 65536, seed: turn + 2 });
      await using fork = await parent.fork();
      const child = fork.take(fork.children[0] as Vm);
      await (turn % 50 === 0 ? verifyPattern(probeOf(child), pattern, turn) : probeOf(child).ping());
      if (family.push(child) > 8) await family.splice(random(family.length), 1)[0]?.kill();
    },
  );
  return { tables: [{ title: 'Many at once', rows: [crowded] }, ...steady.tables], targets: steady.targets };
};

/** The loop of a search: fork 8, keep the winner, close the rest. It never calls gc. */
export const loopSuite: Suite = async (lab) => {
  const rounds = lab.quick ? 10 : 2000;
  await using opened = await openHost(lab);
  let best = await bootVm(opened.host, lab.guest, guestMiB);
  await probeOf(best).fill(pattern);
  const result = await staysFlat(
    lab,
    opened.host,
    `${rounds} rounds of fork 8, keep one`,
    rounds,
    async (round) => {
      await using fork = await best.fork({ count: 8 });
      const winner = fork.take(fork.children[round % 8] as Vm);
      const offset = (pattern.mib * 16 + (round % 128)) * 65536;
      await probeOf(winner).fill({ offset, length: 65536, seed: round + 2 });
      await best.close();
      best = winner;
    },
  );
  await verifyPattern(probeOf(best), pattern, 0);
  return result;
};

async function manyAtOnce(lab: Lab, root: Vm, count: number): Promise<Row> {
  lab.progress(`${count} VMs at once`);
  const before = await footprint(lab.dir);
  const start = performance.now();
  await using fork = await root.fork({ count });
  await Promise.all(fork.children.map((child) => probeOf(child).ping()));
  const lastReplyMs = performance.now() - start;
  const after = await footprint(lab.dir);
  const { pssMiB } = await memoryOf(fork.children.map(({ pid }) => pid));
  for (const [turn, child] of fork.children.entries()) await verifyPattern(probeOf(child), pattern, turn);
  const figures = {
    lastReplyMs: single(lastReplyMs),
    MiBEach: single((pssMiB + after.memoryMiB - before.memoryMiB) / count),
    descriptorsEach: single((after.descriptors - before.descriptors) / count),
    ourThreads: single(after.threads),
    closeMs: single(await elapsedMs(() => fork.close())),
  };
  return { labels: { VMs: count }, figures };
}

/** Flat means that the end holds at most a quarter more than the first two fifths did. */
async function staysFlat(
  lab: Lab,
  host: Host,
  title: string,
  steps: number,
  step: (index: number) => Promise<void>,
): Promise<SuiteResult> {
  const looks: (Footprint & { lineageMiB: number; msEach: number })[] = [];
  for (let part = 0; part < 5; part++) {
    lab.progress(`${title}: ${20 * part}%`);
    const ms = await elapsedMs(async () => {
      for (let index = (part * steps) / 5; index < ((part + 1) * steps) / 5; index++) await step(index);
    });
    const look = await footprint(lab.dir);
    const lineageMiB = await databaseMiB(host.dir);
    looks.push({
      ...look,
      diskMiB: look.diskMiB - lab.usedAtStartMiB - lineageMiB,
      lineageMiB,
      msEach: (5 * ms) / steps,
    });
  }
  const rows = looks.map((look, part) => ({
    labels: { after: ((part + 1) * steps) / 5 },
    figures: Object.fromEntries(Object.entries(look).map(([name, value]) => [name, single(value)])),
  }));
  const growth = (name: keyof Footprint): number =>
    (looks.at(-1)?.[name] ?? 0) / Math.max(...looks.slice(0, 2).map((look) => look[name]));
  const names = ['descriptors', 'threads', 'memoryMiB', 'diskMiB'] as const;
  return {
    tables: [{ title, rows }],
    targets: names.map((name) => atMost(1.25, `${title}: growth of ${name}`, growth(name))),
  };
}

/** Lineage keeps a record of every run until it is pruned, so it is counted apart from pages. */
async function databaseMiB(dir: string): Promise<number> {
  const records = join(dir, 'records');
  const files = await Promise.all((await readdir(records)).map((name) => stat(join(records, name))));
  return files.reduce((sum, { blocks }) => sum + blocks * 512, 0) / mib;
}

function seededRandom(): (below: number) => number {
  let state = 1;
  return (below) => {
    state = (state * 48271) % 0x7fff_ffff;
    return state % below;
  };
}
