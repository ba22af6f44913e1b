import { hasCode, unless, VmforkError } from '../base/errors.js';
import { abortable } from '../base/waiting.js';
import { type Route, routes } from '../daemon/api/routes.js';
import { type ArgsOf, type CallName, DaemonClient, type StreamName } from '../daemon/client.js';
import type { Call, Outlet } from '../daemon/operations/call.js';
import type { ServedName } from '../daemon/operations/index.js';
import { type ArgsIn, askPeer, type PeerCalls, type ResultIn } from './calls.js';
import { connectPeer, unreached } from './peer-link.js';
import type { Queries } from './tables/database.js';
import { type HostRow, listHosts } from './tables/hosts.js';

/** A host as the router sees it, whether it is this one or another. */
export interface Target {
  /** An operation of the daemon's API. */
  perform(name: ServedName, call: Call, args: object, outlet?: Outlet<unknown>): Promise<unknown>;
  ask<Name extends keyof PeerCalls>(
    name: Name,
    call: Call,
    args: ArgsIn<PeerCalls, Name>,
  ): Promise<ResultIn<PeerCalls, Name>>;
}

class Peer implements Target {
  readonly client: DaemonClient;
  readonly #name: string;

  constructor(secret: string, row: HostRow) {
    this.client = new DaemonClient(() => connectPeer(secret, row));
    this.#name = row.name;
  }

  perform(name: ServedName, call: Call, args: object, outlet?: Outlet<unknown>): Promise<unknown> {
    return this.#relay(name, call, args, outlet as Outlet<unknown>).catch((error) => this.#explain(error));
  }

  ask<Name extends keyof PeerCalls>(
    name: Name,
    { signal }: Pick<Call, 'signal'>,
    args: ArgsIn<PeerCalls, Name>,
  ): Promise<ResultIn<PeerCalls, Name>> {
    return askPeer(this.client, name, args, { signal }).catch((error) => this.#explain(error));
  }

  async #relay(name: ServedName, call: Call, args: object, outlet: Outlet<unknown>): Promise<unknown> {
    const [{ client }, { takes, gives }, { signal }]: [Peer, Route, Call] = [this, routes[name], call];
    if (!gives) return client.call(name as CallName, args, { signal, input: takes && call.input() });
    if (gives === 'tunnel') return client.connectPort(args as ArgsOf<'connectPort'>, { signal });
    const pieces = await (gives === 'bytes'
      ? client.readFile(args as ArgsOf<'readFile'>, { signal })
      : client.events(name as StreamName, args as never, { signal }));
    outlet.begin();
    for await (const piece of pieces) await outlet.send(piece);
    return undefined;
  }

  /** The client's own words are about a daemon on this machine. */
  #explain(error: VmforkError): never {
    if (!hasCode(error, 'CLOSED') || !error.cause) throw error;
    if ((error.cause as VmforkError).unstarted) throw error.cause;
    const message = `The host ${this.#name} broke off this request, which may have taken effect. See "vmfork hosts".`;
    throw new VmforkError('CLOSED', message, { cause: error.cause });
  }
}

/** The hosts that were alive when the database last answered. */
export class Peers implements Disposable {
  readonly #db: Queries;
  readonly #secret: string;
  readonly #peers = new Map<string, Peer>();

  constructor(db: Queries, secret: string) {
    this.#db = db;
    this.#secret = secret;
  }

  /** Dropping a dead host also ends the requests that wait for it. */
  async refresh(): Promise<void> {
    const known = [...this.#peers];
    const rows = new Map((await listHosts(this.#db)).map((row) => [row.id, row]));
    for (const [id, peer] of known.filter(([id]) => !rows.has(id))) {
      peer.client.close();
      this.#peers.delete(id);
    }
    for (const [id, row] of rows) if (!this.#peers.has(id)) this.#peers.set(id, new Peer(this.#secret, row));
  }

  async get(id: string): Promise<Target> {
    if (!this.#peers.has(id)) await this.refresh();
    return this.#peers.get(id) ?? Promise.reject(unreached(id));
  }

  has(id: string): boolean {
    return this.#peers.has(id);
  }

  /** Asks all the others at once. One that gives no answer in time has none. */
  askAll<Name extends 'owns' | 'status'>(
    ownId: string,
    name: Name,
    args: ArgsIn<PeerCalls, Name>,
    timeoutMs: number,
  ): Promise<{ id: string; answer: ResultIn<PeerCalls, Name> | undefined }>[] {
    return [...this.#peers]
      .filter(([id]) => id !== ownId)
      .map(async ([id, peer]) => {
        const signal = AbortSignal.timeout(timeoutMs);
        // A request outlasts its signal for as long as it is connecting.
        const asking = abortable(peer.ask(name, { signal }, args), signal);
        return { id, answer: await asking.catch(unless('CLOSED', 'ABORTED')) };
      });
  }

  [Symbol.dispose](): void {
    for (const { client } of this.#peers.values()) client.close();
    this.#peers.clear();
  }
}
