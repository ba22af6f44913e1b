import { once, setMaxListeners } from 'node:events';
import { open, rm } from 'node:fs/promises';
import type { AddressInfo, Server } from 'node:net';
import { totalmem } from 'node:os';
import { basename } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { connectionsOf } from '../base/connections.js';
import { report, reporting } from '../base/diagnostics.js';
import { VmforkError } from '../base/errors.js';
import { version } from '../base/version.js';
import { ended } from '../base/waiting.js';
import type { Call } from '../daemon/operations/call.js';
import { daemonPaths } from '../daemon/paths.js';
import { ApiServer } from '../daemon/server.js';
import type { VmManager } from '../daemon/vm-manager.js';
import type { Host } from '../index.js';
import { Bucket } from './bucket.js';
import { type AdminCalls, addCalls, type PeerCalls, type ShelfCalls } from './calls.js';
import { drain } from './drain.js';
import { adminCallsOf, peerCallsOf } from './handlers.js';
import { Jobs } from './jobs.js';
import { Locator } from './locator.js';
import { Membership, timing } from './membership.js';
import { type OwnedParts, ownedOperations } from './owned-operations.js';
import { Owner } from './owner.js';
import { createPeerServer } from './peer-link.js';
import { Peers, type Target } from './peers.js';
import { Placement } from './placement.js';
import { routedOperations } from './router.js';
import type { FleetLog, FleetSettings } from './settings.js';
import { shelfCallsOf } from './shelf.js';
import { Database, isUnavailable } from './tables/database.js';
import { declareExpiredDead, originKey, setState } from './tables/hosts.js';
import { expirePaused } from './tables/sandboxes.js';

/** Forks share most of their memory, and a host that is really full refuses a start anyway. */
const defaultOvercommit = 4;
const mib = 2 ** 20;

/** One host's part in a fleet. It serves the daemon's API for all hosts, on the store's fleet socket. */
export class Fleet {
  readonly #parts: OwnedParts;
  readonly #log: FleetLog;
  readonly #peers: Peers;
  readonly #routerApi: ApiServer;
  readonly #peerApi: ApiServer;
  readonly #stop = new AbortController();
  /** Run last to first. */
  readonly #endings: (() => unknown)[] = [];
  #port = 0;

  private constructor(
    manager: VmManager,
    host: Host,
    db: Database,
    settings: FleetSettings,
    peerSecret: string,
    log: FleetLog,
  ) {
    const { name, address, leaseMs } = settings;
    const leaseDb = new Database(settings.database, { connections: 1, timeoutMs: Math.ceil(leaseMs / 2) });
    const limit = process.constrainedMemory() || Number.POSITIVE_INFINITY;
    const capacityMiB =
      settings.capacityMiB ?? Math.floor((defaultOvercommit * Math.min(totalmem(), limit)) / mib);
    const membership = new Membership(leaseDb, leaseMs, () => ({
      ...{ name, address, port: this.#port, version, origin: originKey(host.origin), capacityMiB },
      availableMiB: Math.floor(host.availableBytes / mib),
    }));
    const peers = new Peers(db, peerSecret);
    const targetOf = async (id: string): Promise<Target> => (id === membership.id ? here : peers.get(id));
    const bucket = new Bucket(db, host, membership);
    const owner = new Owner({ db, manager, host, membership, bucket });
    const placement = new Placement(db, targetOf);
    const parts = { db, manager, host, membership, bucket, owner, placement };
    const [owned, peerCalls] = [ownedOperations(parts), peerCallsOf(parts)];
    const here: Target = {
      perform: (name, call, args, outlet) => owned[name](call, args as never, outlet as never),
      ask: (name, call, args) => peerCalls[name](call, args as never) as Promise<never>,
    };
    const locator = new Locator({ db, membership, peers, targetOf, isHere: (id) => owner.has(id) });
    const isFenced = (): boolean => owner.isFenced;

    setMaxListeners(0, this.#stop.signal);
    this.#parts = parts;
    this.#log = log;
    this.#peers = peers;
    this.#peerApi = new ApiServer(manager, owned);
    this.#routerApi = new ApiServer(
      manager,
      routedOperations({ db, locator, placement, bucket, targetOf, isFenced }),
    );
    addCalls<PeerCalls>(this.#peerApi, peerCalls);
    addCalls<AdminCalls>(this.#routerApi, adminCallsOf(parts, targetOf));
    this.#endings.push(() => Promise.all([db.close(), leaseDb.close()]));
  }

  /** The daemon must have been opened with the fleet's bucket. */
  static async join(manager: VmManager, settings: FleetSettings, log: FleetLog): Promise<Fleet> {
    const host = await manager.hosts.for(undefined);
    const db = new Database(settings.database);
    let fleet: Fleet | undefined;
    try {
      await db.migrate();
      const secret = await db.secret('peers');
      fleet = new Fleet(manager, host, db, settings, secret, log);
      await fleet.#start(settings, secret);
      return fleet;
    } catch (error) {
      await (fleet ? fleet.#close() : db.close());
      throw error;
    }
  }

  /** The same on every host. */
  secret(name: 'api-key' | 'tokens'): Promise<string> {
    return this.#parts.db.secret(name);
  }

  /** Moves its sandboxes to other hosts, and goes on routing. */
  async drain(): Promise<void> {
    const call: Call = {
      ...{ manager: this.#parts.manager, signal: this.#stop.signal, binary: undefined, openRequests: 0 },
      input: async function* () {},
    };
    const { moved, paused, failed } = await drain(this.#parts, call);
    for (const { id, message } of failed)
      this.#log.warn({ sandbox: id }, `It could not be moved. ${message}`);
    this.#log.info({ moved: moved.length, paused: paused.length, failed: failed.length }, 'Drained');
  }

  /** The fleet calls the sandboxes that are still here lost. */
  async leave(): Promise<void> {
    const { db, membership, owner } = this.#parts;
    this.#stop.abort();
    const sign = async (): Promise<void> => {
      membership.checkDatabase();
      await owner.reconcile();
      await setState(db, membership.id, 'dead');
    };
    await sign().catch(reporting('leaving the fleet'));
    await this.#close();
  }

  async #start({ address, port }: FleetSettings, secret: string): Promise<void> {
    const { db, host, membership, owner, bucket } = this.#parts;
    const peerHttp = await this.#peerApi.ready();
    const peerServer = createPeerServer(
      secret,
      () => membership.id,
      (socket) => peerHttp.emit('connection', socket),
    );
    await this.#listen(peerServer, { host: address, port }).catch((cause: Error) => {
      const message = `Cannot listen for other hosts on ${address}:${port} (${cause.message}). Give --advertise an address of this machine, and --peer-port a free port.`;
      throw new VmforkError('SYSTEM_ERROR', message, { cause });
    });
    this.#port = (peerServer.address() as AddressInfo).port;

    const jobs = await Jobs.start(db, bucket);
    this.#endings.push(() => jobs.close());
    addCalls<ShelfCalls>(this.#routerApi, shelfCallsOf(db, jobs, membership));
    await membership.renew();
    await this.#peers.refresh();
    this.#endings.push(() => this.#peers[Symbol.dispose]());
    this.#endings.push(() => owner.close());

    const paths = daemonPaths(host.dir);
    await rm(paths.fleetSocket, { force: true });
    // A socket's path may have only 107 bytes, and the store's can be longer.
    const directory = await open(paths.dir, 'r');
    this.#endings.push(() => directory.close());
    const path = `/proc/self/fd/${directory.fd}/${basename(paths.fleetSocket)}`;
    await this.#listen(await this.#routerApi.ready(), { path });

    // Each has a loop of its own, so that one which waits for the database delays no other.
    const loops = [
      this.#everyTick('renewing the lease', () => this.#renew()),
      this.#everyTick('watching the lease', () => this.#watch()),
      this.#everyTick("doing the fleet's chores", () => this.#doChores()),
    ];
    this.#endings.push(() => Promise.all(loops));
    this.#log.info({ host: membership.id, address, port: this.#port }, 'Joined the fleet');
  }

  async #listen(server: Server, where: { host: string; port: number } | { path: string }): Promise<void> {
    const sockets = connectionsOf(server);
    await once(server.listen({ ...where, backlog: 4096 }), 'listening');
    server.on('error', reporting('accepting a connection'));
    this.#endings.push(() => {
      server.close();
      for (const socket of sockets) socket.destroy();
    });
  }

  /** An outage of the database is reported once. */
  async #everyTick(during: string, work: () => Promise<void>): Promise<void> {
    const { signal } = this.#stop;
    const tickMs = timing.tick * this.#parts.membership.leaseMs;
    for (let wasAway = false; ; ) {
      await ended(sleep(tickMs, undefined, { signal }));
      if (signal.aborted) return;
      try {
        await work();
        wasAway = false;
      } catch (error) {
        if (!(wasAway && isUnavailable(error))) report(during, error);
        wasAway = isUnavailable(error);
      }
    }
  }

  async #renew(): Promise<void> {
    const { membership, owner } = this.#parts;
    if (await membership.renew()) return;
    this.#log.warn({}, 'This host was declared dead. It kills its sandboxes, and joins again');
    owner.fence(owner.isFenced);
    await membership.renew();
  }

  async #watch(): Promise<void> {
    const { membership, owner } = this.#parts;
    const isCutOff = await membership.isCutOff(this.#peers);
    if (isCutOff !== owner.isFenced)
      this.#log.warn(
        {},
        isCutOff ? 'This host is cut off, and pauses its sandboxes' : 'This host is back in touch',
      );
    owner.fence(isCutOff);
  }

  async #doChores(): Promise<void> {
    const { db, membership, owner } = this.#parts;
    membership.checkDatabase();
    for (const name of membership.mayJudgeOthers ? await declareExpiredDead(db) : [])
      this.#log.warn({ host: name }, 'Declared a host dead');
    await this.#peers.refresh();
    await owner.reconcile();
    await expirePaused(db, new Date());
  }

  async #close(): Promise<void> {
    this.#stop.abort();
    const why = new VmforkError('CLOSED', 'This host is leaving the fleet. Try again, on another.');
    for (const api of [this.#routerApi, this.#peerApi]) api.cancelAll(why);
    for (const end of this.#endings.splice(0).reverse())
      await Promise.resolve().then(end).catch(reporting('leaving the fleet'));
  }
}
