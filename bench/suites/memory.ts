import type { Host, Snapshot } from 'vmfork';
import { bootVm, probeOf } from '../guest.js';
import { type Lab, openHost, type Suite } from '../lab.js';
import { atMost } from '../results.js';
import { single } from '../sampling.js';
import { footprint, memoryOf } from '../system.js';

/** What children cost in memory. */
export const memorySuite: Suite = async (lab) => {
  const [dirtyMiB, readMiB, idleCount] = lab.quick ? [64, 32, 16] : [1024, 256, 100];
  await using opened = await openHost(lab);
  const { host } = opened;
  const parent = await bootVm(host, lab.guest, 1.25 * dirtyMiB);
  await probeOf(parent).fill({ mib: dirtyMiB, seed: 1 });
  await using snapshot = await parent.checkpoint();
  await parent.close();

  const idle = await idleChild(lab, host, snapshot, idleCount);
  await using fork = await host.restore(snapshot, { count: 16, memory: 'mapped' });
  const sums = await Promise.all(fork.children.map((child) => probeOf(child).checksum({ mib: readMiB })));
  if (new Set(sums).size !== 1) throw new Error('Mapped children read different bytes.');
  const { pssMiB } = await memoryOf(fork.children.map(({ pid }) => pid));
  const rows = [
    {
      labels: { what: `16 mapped children that each read the same ${readMiB} MiB, PSS together` },
      MiB: pssMiB,
    },
    {
      labels: { what: `An idle lazy child, one of ${idleCount}: Firecracker's private memory` },
      MiB: idle.theirs,
    },
    { labels: { what: "The same: its share of vmfork's process" }, MiB: idle.ours },
  ];
  return {
    tables: [
      { title: 'Memory', rows: rows.map(({ labels, MiB }) => ({ labels, figures: { MiB: single(MiB) } })) },
    ],
    targets: [
      atMost(1.25, '16 mapped children over the memory that they read', pssMiB / readMiB),
      atMost(2, 'An idle lazy child with our share, private MiB', idle.theirs + idle.ours),
    ],
  };
};

async function idleChild(
  lab: Lab,
  host: Host,
  snapshot: Snapshot,
  count: number,
): Promise<{ ours: number; theirs: number }> {
  const before = await footprint(lab.dir);
  await using fork = await host.restore(snapshot, { count, memory: 'lazy' });
  await Promise.all(fork.children.map((child) => probeOf(child).ping()));
  const after = await footprint(lab.dir);
  const { privateMiB } = await memoryOf(fork.children.map(({ pid }) => pid));
  return { ours: (after.memoryMiB - before.memoryMiB) / count, theirs: privateMiB / count };
}
