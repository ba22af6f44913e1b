import { attemptAll } from '../base/diagnostics.js';
import { hasCode, VmforkError } from '../base/errors.js';
import { newId } from '../base/ids.js';
import type { ArgsOf, ResultOf } from '../daemon/client.js';
import type { HeldVm } from '../daemon/inventory.js';
import { numbered, stemOf } from '../daemon/numbering.js';
import type { Call } from '../daemon/operations/call.js';
import { countOf } from '../daemon/operations/starts.js';
import { changed, type Terms } from '../daemon/terms.js';
import type { Metadata } from '../index.js';
import type { Child, Launch, Source } from './calls.js';
import type { Target } from './peers.js';
import type { Queries } from './tables/database.js';
import { choose, type Demand, listHosts } from './tables/hosts.js';
import { namesUnder, type SandboxRow } from './tables/sandboxes.js';
import { isPortable } from './tables/snapshots.js';

type Started = ResultOf<'restore'>;
export type FanOut = Omit<ArgsOf<'restore'>, 'from'>;

/** What a fork's children take from their parent. */
export interface Heritage {
  name?: string;
  metadata?: Metadata;
  terms?: Terms;
}

const maxRefusals = 8;
const maxNamings = 64;
const undoTimeoutMs = 10_000;

/** Finds hosts for sandboxes. A host that is chosen claims them itself, and if it cannot, the next is tried. */
export class Placement {
  readonly #db: Queries;
  readonly #targetOf: (host: string) => Promise<Target>;

  constructor(db: Queries, targetOf: (host: string) => Promise<Target>) {
    this.#db = db;
    this.#targetOf = targetOf;
  }

  /** Gives the children their ids and names. `start` is called again if another request took one of the numbers. */
  async withChildren(
    args: FanOut,
    heritage: Heritage,
    start: (children: Child[], launch: Launch) => Promise<Started>,
  ): Promise<Started> {
    const { count: _count, children: given = [], name, metadata, ...rest } = args;
    const { expiresInMs, onExpiry, wakesOnRequest, wakesForMs, annotations, ...options } = rest;
    const change = { expiresInMs, onExpiry, wakesOnRequest, wakesForMs, annotations };
    const launch = { options, inherited: heritage.terms ?? {}, change };
    changed(launch.inherited, change);
    const count = countOf(args);
    const wanted = Array.from(
      { length: count },
      (_, index) => given[index]?.name ?? (count === 1 ? name : undefined),
    );
    const stem = wanted.includes(undefined) ? stemOf(name ?? heritage.name ?? '') : '';
    for (let attempt = 1; ; attempt++) {
      const names = stem ? numbered(wanted, stem, await namesUnder(this.#db, stem)) : wanted;
      const children = names.map((own, index): Child => {
        const child = given[index];
        const merged = child?.metadata ? { ...metadata, ...child.metadata } : (metadata ?? heritage.metadata);
        return { ...child, id: newId('vm'), name: own, metadata: merged };
      });
      try {
        return await start(children, launch);
      } catch (error) {
        const mayBeNumber = stem !== '' && !wanted.some(Boolean) && hasCode(error, 'ALREADY_EXISTS');
        if (!mayBeNumber || attempt === maxNamings) throw error;
      }
    }
  }

  /** Starts all of them from a snapshot in the bucket, on as few hosts as have room, or none. */
  async start(
    call: Call,
    source: Source,
    children: readonly Child[],
    launch: Launch,
    beside?: string,
  ): Promise<Started> {
    const memoryMiB = launch.options.memoryMiB ?? source.memoryMiB;
    const demand = { origin: source.origin, memoryMiB, snapshot: source.id, ancestors: source.needs, beside };
    const sent = new Map<string, Target>();
    const parts: Started[] = [];
    try {
      for (let done = 0; done < children.length; ) {
        const part = await this.#onBestHost(demand, async (target, room) => {
          const batch = children.slice(done, done + room);
          for (const { id } of batch) sent.set(id, target);
          return target.ask('start', call, { source, children: batch, launch }).catch((error) => {
            if (isRefusal(error)) for (const { id } of batch) sent.delete(id);
            throw error;
          });
        });
        parts.push(part);
        done += part.vms.length;
      }
    } catch (error) {
      await this.#undo(call, sent);
      throw error;
    }
    return { ...parts[0], vms: parts.flatMap(({ vms }) => vms) };
  }

  /** Before an upload that a full fleet would waste. */
  async checkRoomBeside(host: string, { id, origin, memoryMiB }: Source): Promise<void> {
    const demand = { origin, memoryMiB, snapshot: id };
    if (!(await choose(this.#db, demand, [host]))) throw await this.#whyNoHost(demand);
  }

  /** Gives nothing if it is no longer paused. */
  async wake(call: Call, row: SandboxRow, args: Omit<ArgsOf<'wake'>, 'vm'>): Promise<HeldVm | undefined> {
    const demand = {
      origin: row.origin,
      memoryMiB: row.memoryMiB,
      snapshot: row.saved as string,
      ancestors: row.source ? [row.source] : [],
    };
    return (await this.#onBestHost(demand, (target) => target.ask('claim', call, { ...args, vm: row.id })))
      .vm;
  }

  async #onBestHost<Result>(
    demand: Demand,
    use: (target: Target, room: number) => Promise<Result>,
  ): Promise<Result> {
    const refused: string[] = [];
    for (let refusal: unknown; ; ) {
      const best = refused.length < maxRefusals ? await choose(this.#db, demand, refused) : undefined;
      if (!best) throw refusal ?? (await this.#whyNoHost(demand));
      try {
        return await use(await this.#targetOf(best.id), best.room);
      } catch (error) {
        if (!isRefusal(error)) throw error;
        refusal = error;
        refused.push(best.id);
      }
    }
  }

  async #whyNoHost({ origin, memoryMiB, snapshot }: Demand): Promise<VmforkError> {
    const hosts = await listHosts(this.#db);
    if (
      hosts.length > 0 &&
      hosts.every((host) => host.origin !== origin) &&
      !(await isPortable(this.#db, snapshot))
    ) {
      const message = `No host matches this snapshot's ${origin}. Add one that does, or build the image again. See "vmfork hosts".`;
      return new VmforkError('INCOMPATIBLE', message);
    }
    const message = `No host that matches has room for ${memoryMiB} MiB more. Kill some sandboxes, or add a host. See "vmfork hosts".`;
    return new VmforkError('RESOURCE_LIMIT', message);
  }

  /** Also for those whose start gave no answer. */
  async #undo(call: Call, sent: ReadonlyMap<string, Target>): Promise<void> {
    const patient = { ...call, signal: AbortSignal.timeout(undoTimeoutMs) };
    const kill = async ([vm, target]: [string, Target]): Promise<unknown> =>
      target.perform('kill', patient, { vm }).catch((error) => error.unstarted || Promise.reject(error));
    await attemptAll('killing the children of a start that failed', Array.from(sent, kill));
  }
}

/** Nothing was started, and another host may do better. */
export function isRefusal(error: unknown): boolean {
  return hasCode(error, 'RESOURCE_LIMIT') || (error as VmforkError).unstarted === true;
}
