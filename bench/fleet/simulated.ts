// A fleet whose rows, statements, placement and look-ups are real, and whose hosts start no VM and need no network.
import { newId } from '#lib/base/ids.js';
import type { Call } from '#lib/daemon/operations/call.js';
import type { ArgsIn, PeerCalls } from '#lib/fleet/calls.js';
import { Locator } from '#lib/fleet/locator.js';
import { Peers, type Target } from '#lib/fleet/peers.js';
import { Placement } from '#lib/fleet/placement.js';
import { Database } from '#lib/fleet/tables/database.js';
import { declareExpiredDead, join, listHosts, renew } from '#lib/fleet/tables/hosts.js';
import { claimNew, end, expirePaused, markStarted, ownedBy } from '#lib/fleet/tables/sandboxes.js';
import { addObject, type SnapshotInfo } from '#lib/fleet/tables/snapshots.js';
import { times } from '../sampling.js';

export interface Placed {
  id: string;
  host: string;
}

const leaseMs = 3_600_000;
const memoryMiB = 512;
const availableMiB = 2 ** 18;
const origin = 'simulated';
const templates = 20;
const perBatch = 100;
const call = { signal: new AbortController().signal } as Call;

export class SimulatedFleet implements AsyncDisposable {
  readonly hosts: string[];
  readonly sandboxes: string[] = [];
  readonly #db: Database;
  readonly #snapshots = times(templates, () => newId('snap'));
  readonly #placement: Placement;
  readonly #peers: Peers;

  private constructor(db: Database, hosts: number) {
    this.#db = db;
    this.hosts = times(hosts, () => newId('host'));
    this.#placement = new Placement(db, async (host) => this.#targetOf(host));
    this.#peers = new Peers(db, 'unused');
  }

  /** Every host has as many sandboxes, and has cached a quarter of the templates. */
  static async open(url: string, hosts: number, sandboxes: number): Promise<SimulatedFleet> {
    const db = new Database(url, { timeoutMs: 60_000 });
    const fleet = new SimulatedFleet(db, hosts);
    await db.migrate();
    for (const [index, id] of fleet.hosts.entries()) {
      const member = { id, name: id, address: '127.0.0.1', port: 1, version: '0', origin };
      await join(db, { ...member, capacityMiB: 4 * availableMiB, availableMiB }, leaseMs);
      const cached = fleet.#snapshots.filter((_, at) => at % 4 === index % 4);
      for (const snapshot of cached) await addObject(db, id, { id: snapshot } as SnapshotInfo);
      for (let left = sandboxes / hosts; left > 0; left -= perBatch) {
        const children = times(Math.min(left, perBatch), () => ({ id: newId('vm') }));
        await fleet.#start(id, cached[0] as string, children);
        fleet.sandboxes.push(...children.map((child) => child.id));
      }
    }
    await db.query('VACUUM ANALYZE');
    await fleet.#peers.refresh();
    return fleet;
  }

  /** Chooses a host, which claims the sandbox and records its start. */
  async place(turn: number): Promise<Placed> {
    const id = this.#snapshots[turn % templates] as string;
    const source = { id, memoryMiB, origin, needs: [id] };
    const { vms } = await this.#placement.withChildren({}, {}, (children, launch) =>
      this.#placement.start(call, source, children, launch),
    );
    return vms[0] as Placed;
  }

  async remove(placed: Placed): Promise<void> {
    if (!(await end(this.#db, { ...placed, epoch: 1 }, 'killed')))
      throw new Error(`${placed.id} was not placed.`);
  }

  /** Gives a function that finds a sandbox's host, and remembers nothing yet. */
  newRouter(): (id: string) => Promise<string> {
    const locator = new Locator({
      ...{ db: this.#db, peers: this.#peers, isHere: () => false },
      membership: { id: 'none', checkDatabase: () => undefined },
      targetOf: async (host) => host as never,
    });
    return (id) =>
      locator.visit<string>(id, call.signal, {
        atOwner: async (host) => host as never,
        withoutOwner: () => Promise.reject(new Error(`${id} has no owner.`)),
      });
  }

  /** The statements that a host makes ten times in each lease. */
  async tick(turn: number): Promise<void> {
    const host = this.hosts[turn % this.hosts.length] as string;
    await renew(this.#db, host, availableMiB, leaseMs);
    await declareExpiredDead(this.#db);
    await listHosts(this.#db);
    await ownedBy(this.#db, host);
    await expirePaused(this.#db, new Date());
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.#peers[Symbol.dispose]();
    await this.#db.close();
  }

  #targetOf(host: string): Target {
    const start = async ({ source, children }: ArgsIn<PeerCalls, 'start'>): Promise<object> => {
      await this.#start(host, source.id, children);
      return { vms: children.map(({ id }) => ({ id, host })) };
    };
    return {
      ask: (_name, _call, args) => start(args as never) as Promise<never>,
      perform: (name) => Promise.reject(new Error(`A simulated host cannot ${name}.`)),
    };
  }

  async #start(host: string, source: string, children: readonly { id: string }[]): Promise<void> {
    const common = { memoryMiB, origin, source, needs: [source], facts: { vcpus: 2, sandbox: true } };
    const rows = await claimNew(this.#db, host, children, common);
    await markStarted(
      this.#db,
      host,
      rows.map(({ id }) => id),
      common,
    );
  }
}
