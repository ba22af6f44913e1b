import { setTimeout as sleep } from 'node:timers/promises';
import type { Host, Vm } from 'vmfork';
import { currentOrigin, Store } from '#lib/store/index.js';
import { bootVm, mib, pageBytes, probeOf } from '../guest.js';
import { effort, type Lab, openHost, type Suite, scratch } from '../lab.js';
import { atMost, type Row, type Target } from '../results.js';
import { type Figures, type Summary, sample, single, time } from '../sampling.js';

/** What keeping snapshots and lineage costs. */
export const storeSuite: Suite = async (lab) => {
  const rows: Row[] = [];
  const targets: Target[] = [];
  const compare = (limit: number, what: string, measured: Summary, baseline: Summary): void => {
    rows.push({ labels: { what }, figures: { measured, baseline } });
    targets.push(atMost(limit, what, measured.p50 / baseline.p50));
  };
  await using opened = await openHost(lab);
  const { host } = opened;

  const fork = await forkWithAndWithoutLineage(lab, host);
  compare(1.1, 'Last reply of 16 in ms, with the store over without', fork.lastWith, fork.lastWithout);
  compare(1.1, 'First reply in ms, with the store over without', fork.firstWith, fork.firstWithout);
  compare(1.1, 'Pause in ms, with the store over without', fork.pauseWith, fork.pauseWithout);

  const depth = lab.quick ? 20 : 200;
  const chain = await deepAndShallow(lab, host, depth);
  compare(
    1.2,
    `Restore to reply in ms, depth ${depth} over depth 1`,
    chain.deepRestore,
    chain.shallowRestore,
  );
  compare(1.2, `µs per page, depth ${depth} over depth 1`, chain.deepPage, chain.shallowPage);

  for (const [what, ownBytes, changedBytes] of await keptSizes(lab, host)) {
    compare(
      1,
      `KiB of a kept snapshot over its allowance, ${what}`,
      single(ownBytes / 1024),
      single((1.1 * changedBytes) / 1024 + 256),
    );
  }

  const [few, many] = lab.quick ? [100, 2000] : [1000, 100_000];
  const [small, large] = [await lineageCosts(lab, few), await lineageCosts(lab, many)];
  compare(2, `Opening the store in ms, ${many} nodes over ${few}`, large.open, small.open);
  compare(2, `Ancestors in ms, ${many} nodes over ${few}`, large.ancestors, small.ancestors);
  return { tables: [{ title: 'The store', rows }], targets };
};

type ForkFigure = `${'first' | 'last' | 'pause'}${'With' | 'Without'}`;

/** A fork touches the store only to record lineage, so the baseline is the same fork with that cut out. */
async function forkWithAndWithoutLineage(lab: Lab, host: Host): Promise<Figures<ForkFigure>> {
  lab.progress('forks with and without lineage');
  await using parent = await bootVm(host, lab.guest, 256);
  const { record, amend } = Store.prototype;
  const once = async (count: number, records: boolean): Promise<{ replyMs: number; pauseMs: number }> => {
    await probeOf(parent).fill({ mib: 4, seed: 1 });
    await host.warm({ count });
    await sleep(lab.quick ? 0 : 60);
    if (!records) Object.assign(Store.prototype, { record() {}, amend() {} });
    try {
      const start = performance.now();
      await using fork = await parent.fork({ count });
      await Promise.all(fork.children.map((child) => probeOf(child).ping()));
      return { replyMs: performance.now() - start, pauseMs: fork.timings.pauseMs };
    } finally {
      Object.assign(Store.prototype, { record, amend });
    }
  };
  return await sample(effort(lab, 30), async () => {
    const [one, oneWithout] = [await once(1, true), await once(1, false)];
    const [all, allWithout] = [await once(16, true), await once(16, false)];
    return {
      firstWith: one.replyMs,
      firstWithout: oneWithout.replyMs,
      lastWith: all.replyMs,
      lastWithout: allWithout.replyMs,
      pauseWith: one.pauseMs,
      pauseWithout: oneWithout.pauseMs,
    };
  });
}

/** Each kept snapshot changes its own slice of 64 MiB, so the deepest needs pages from all of them. */
async function deepAndShallow(
  lab: Lab,
  host: Host,
  depth: number,
): Promise<Figures<`${'deep' | 'shallow'}${'Restore' | 'Page'}`>> {
  lab.progress(`a chain ${depth} deep`);
  const keep = async (vm: Vm, name: string): Promise<void> => (await vm.snapshot({ name })).close();
  const spanMiB = lab.quick ? 8 : 64;
  const vm = await bootVm(host, lab.guest, 256);
  const probe = probeOf(vm);
  await probe.fill({ mib: spanMiB, seed: 1 });
  await keep(vm, 'depth 1');
  const length = Math.floor((spanMiB * mib) / depth / pageBytes) * pageBytes;
  for (let level = 2; level <= depth; level++) {
    await probe.fill({ offset: (level - 1) * length, length, seed: level });
    await keep(vm, `depth ${level}`);
  }
  await vm.close();
  const once = async (name: string): Promise<[number, number]> => {
    await host.warm({ count: 1 });
    await sleep(10);
    const start = performance.now();
    await using fork = await host.restore(name, { replay: false });
    const child = probeOf(fork.children[0] as Vm);
    await child.ping();
    const restoreMs = performance.now() - start;
    const { ms, pages } = await child.touch({ mib: spanMiB });
    return [restoreMs, (1000 * ms) / pages];
  };
  return sample(effort(lab, 21), async () => {
    const [[shallowRestore, shallowPage], [deepRestore, deepPage]] = [
      await once('depth 1'),
      await once(`depth ${depth}`),
    ];
    return { shallowRestore, shallowPage, deepRestore, deepPage };
  });
}

/** Gives each case with the snapshot's own bytes, and the bytes that the guest was told to change. */
async function keptSizes(lab: Lab, host: Host): Promise<[string, number, number][]> {
  lab.progress('sizes of kept snapshots');
  await using vm = await bootVm(host, lab.guest, 256);
  const ownBytesAfter = async (fill: { seed: number; stride?: number }): Promise<number> => {
    await probeOf(vm).fill({ mib: 64, ...fill });
    await using snapshot = await vm.snapshot();
    return (await snapshot.info()).ownBytes;
  };
  await ownBytesAfter({ seed: 1 });
  return [
    ['contiguous', await ownBytesAfter({ seed: 2 }), 64 * mib],
    ['rewritten with the same bytes', await ownBytesAfter({ seed: 2 }), 0],
    ['every 16th page', await ownBytesAfter({ seed: 3, stride: 16 }), 4 * mib],
  ];
}

/** The tree is a chain 20 deep with all other nodes beside it, so both sizes have the same ancestors. */
async function lineageCosts(lab: Lab, nodes: number): Promise<Figures<'open' | 'ancestors'>> {
  lab.progress(`a lineage of ${nodes}`);
  await using dir = await scratch(lab.dir);
  const options = { dir: dir.path, origin: await currentOrigin('bench') };
  {
    await using store = await Store.open(options);
    for (let i = 0; i < nodes; i++) {
      const parent = i === 0 ? null : `node-${i < 20 ? i - 1 : i % 20}`;
      store.record({
        id: `node-${i}`,
        kind: 'snapshot',
        parent,
        metadata: { reward: i },
        timings: { pauseMs: 1 },
      });
      if (i % 5000 === 0) await store.lineage.get(`node-${i}`);
    }
  }
  const open = await time(effort(lab, 15), async () => (await Store.open(options)).close());
  await using store = await Store.open(options);
  const ancestors = await time(effort(lab, 100, 300), () => store.lineage.ancestors(`node-${nodes - 1}`));
  return { open, ancestors };
}
