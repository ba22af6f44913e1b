import { setTimeout as sleep } from 'node:timers/promises';
import { startPostgres, whyNoPostgres } from '../fleet/postgres.js';
import { SimulatedFleet } from '../fleet/simulated.js';
import type { Suite } from '../lab.js';
import { atMost } from '../results.js';
import { elapsedMs, inTurns, summariseEach } from '../sampling.js';

type Sample = Record<'placeMs' | 'routeMs' | 'rememberedUs', number>;

/** With the default lease of 15 s. */
const tickMs = 1500;
const rounds = 4;

/** Placing and routing in a large fleet, against a small one. Each has a PostgreSQL of its own. */
export const fleetSuite: Suite = async (lab) => {
  if (whyNoPostgres) return { tables: [], targets: [], skipped: [`The fleet: ${whyNoPostgres}`] };
  const [hosts, sandboxes] = lab.quick ? [10, 1000] : [100, 30_000];
  lab.progress(`filling a fleet with ${sandboxes} sandboxes`);
  await using smallServer = await startPostgres();
  await using largeServer = await startPostgres();
  await using small = await SimulatedFleet.open(smallServer.url, 3, 300);
  await using large = await SimulatedFleet.open(largeServer.url, hosts, sandboxes);

  lab.progress('placing and routing');
  const [few, many]: [Sample[], Sample[]] = [[], []];
  const forMs = lab.quick ? 50 : 2 * tickMs;
  for (let round = 0; round < rounds; round++) {
    const [one, other] = await inTurns(
      round,
      () => measure(small, forMs),
      () => measure(large, forMs),
    );
    few.push(...one);
    many.push(...other);
  }
  const [base, scaled] = [summariseEach(few), summariseEach(many)];
  const against = `${hosts} hosts and ${sandboxes} sandboxes over 3 and 300`;
  return {
    tables: [
      {
        title: 'Placing and routing, with simulated hosts',
        rows: [
          { labels: { hosts: 3, sandboxes: 300 }, figures: base },
          { labels: { hosts, sandboxes }, figures: scaled },
        ],
      },
    ],
    targets: [
      atMost(2, `Placing a sandbox, ${against}`, scaled.placeMs.p50 / base.placeMs.p50),
      atMost(2, `Finding a sandbox's host, ${against}`, scaled.routeMs.p50 / base.routeMs.p50),
    ],
  };
};

/** Every host renews its lease and does its chores meanwhile, at the rate of a real one. */
async function measure(fleet: SimulatedFleet, forMs: number): Promise<Sample[]> {
  const began = performance.now();
  const isRunning = (): boolean => performance.now() < began + forMs;
  const ticking = async (): Promise<void> => {
    for (let turn = 0; isRunning(); turn++) {
      await fleet.tick(turn);
      await sleep(Math.max(0, began + ((turn + 1) * tickMs) / fleet.hosts.length - performance.now()));
    }
  };
  const sampling = async (): Promise<Sample[]> => {
    const samples: Sample[] = [];
    for (let turn = 0; turn === 0 || isRunning(); turn++) {
      const start = performance.now();
      const placed = await fleet.place(turn);
      const placeMs = performance.now() - start;
      const [route, id] = [
        fleet.newRouter(),
        fleet.sandboxes[(turn * 7919) % fleet.sandboxes.length] as string,
      ];
      const routeMs = await elapsedMs(() => route(id));
      samples.push({ placeMs, routeMs, rememberedUs: 1000 * (await elapsedMs(() => route(id))) });
      if ((await route(placed.id)) !== placed.host)
        throw new Error(`${placed.id} was routed to the wrong host.`);
      await fleet.remove(placed);
      // A fleet keeps the rows of ended sandboxes, and without a rest they would soon outnumber the others.
      await sleep(20);
    }
    return samples;
  };
  return (await Promise.all([sampling(), ticking()]))[0];
}
