// Clients that use random hosts at random, and remember what each answer has promised them.
import { setTimeout as sleep } from 'node:timers/promises';
import { expect } from 'vitest';
import type { DaemonClient } from '#lib/daemon/client.js';
import type { History } from './checker.js';
import { read, write } from './probe.js';

interface Model {
  id: string;
  /** The seed of its latest acknowledged write, and those of writes that may yet arrive. */
  acknowledged: number;
  unanswered: number[];
  /** What its saved state may hold, once a pause has been acknowledged. */
  saved?: number[];
  isPaused?: boolean;
}

export type Random = <Item>(items: readonly Item[]) => Item;

const requestTimeoutMs = 4000;
const patiently = { timeout: 100_000, interval: 100 };
/** What faults may cause. Any other failure is a bug. */
const expectedCodes = [
  'CLOSED',
  'ABORTED',
  'NOT_FOUND',
  'INVALID_STATE',
  'RESOURCE_LIMIT',
  'TIMEOUT',
  'REMOTE_FAILED',
];

export function seeded(seed: number): Random {
  let state = Math.imul(seed, 0x9e3779b1) | 1;
  return (items) => {
    state ^= state << 13;
    state ^= state >>> 17;
    state ^= state << 5;
    return items[(state >>> 0) % items.length];
  };
}

export class Workload {
  readonly reads: History['reads'] = [];
  readonly stored: string[] = [];
  readonly succeeded: Record<string, number> = {};
  readonly surprises: string[] = [];
  readonly #clients: DaemonClient[];
  readonly #models: Model[] = [];
  readonly #snapshots = new Map<string, number[]>();
  #seeds = 0;

  constructor(clients: DaemonClient[]) {
    this.#clients = clients;
  }

  async runClient(pick: Random, stop: AbortSignal): Promise<void> {
    const own: Model[] = [];
    while (!stop.aborted) {
      const model = own.length < 2 ? undefined : pick(own);
      const steps = model?.isPaused
        ? ['wake']
        : ['write', 'write', 'read', 'pause', 'pause', 'snapshot', 'fork', 'leave'];
      const step = model ? pick(steps) : 'start';
      try {
        await this.#perform(step, model, own, pick);
        this.succeeded[step] = (this.succeeded[step] ?? 0) + 1;
      } catch (error) {
        if (!expectedCodes.includes(error.code) && !/stopped before it answered/.test(error.message))
          this.surprises.push(`${step}: ${error.code} ${error.message}`);
        if (model && error.code === 'NOT_FOUND') own.splice(own.indexOf(model), 1);
        if (model && error.state === 'suspended') model.isPaused = true;
      }
      await sleep(100);
    }
  }

  /** Once all faults are mended: reads every sandbox and snapshot, and what lost sandboxes were saved as. */
  async readBack(client: DaemonClient): Promise<void> {
    const readSnapshot = async (what: string, from: string, allowed: number[]) => {
      const [{ id }] = (await client.call('restore', { from })).vms;
      this.reads.push({ what, allowed, found: await read(client, id) });
      await client.call('kill', { vm: id });
    };
    const readSandbox = async (model: Model) => {
      const { id: vm, saved } = model;
      if (saved) this.stored.push(`the end of ${vm}`);
      // A pause that its client gave up on may still be under way.
      await expect
        .poll(async () => {
          const { state, error } = await client.call('getVm', { vm });
          const last = /saved as (\S+)/.exec(error ?? '')?.[1];
          if (state === 'lost')
            return saved && last ? readSnapshot(`the end of ${vm}`, last, saved) : undefined;
          await client.call('wake', { vm });
          this.reads.push({
            what: `the end of ${vm}`,
            allowed: allowedIn(model),
            found: await read(client, vm),
          });
        }, patiently)
        .toBeUndefined();
    };
    this.stored.push(...this.#snapshots.keys());
    await Promise.all([
      (async () => {
        for (const model of this.#models) await readSandbox(model);
      })(),
      (async () => {
        for (const [id, allowed] of this.#snapshots)
          await expect.poll(() => readSnapshot(id, id, allowed), patiently).toBeUndefined();
      })(),
    ]);
  }

  async #perform(step: string, model: Model, own: Model[], pick: Random): Promise<void> {
    const [client, signal, vm] = [pick(this.#clients), AbortSignal.timeout(requestTimeoutMs), model?.id];
    const add = ({ vms: [{ id }] }, acknowledged: number, unanswered: number[]) => {
      own.push({ id, acknowledged, unanswered });
      this.#models.push(own.at(-1));
    };
    if (step === 'start') add(await client.call('restore', { from: 'probe' }, { signal }), 0, []);
    if (step === 'fork')
      add(await client.call('fork', { vm }, { signal }), model.acknowledged, [...model.unanswered]);
    if (step === 'leave') own.splice(own.indexOf(model), 1);
    if (step === 'read')
      this.reads.push({ what: vm, allowed: allowedIn(model), found: await read(client, vm, signal) });
    if (step === 'snapshot')
      this.#snapshots.set((await client.call('snapshot', { vm }, { signal })).id, allowedIn(model));
    if (step === 'write') {
      const seed = ++this.#seeds;
      model.unanswered.push(seed);
      // A drain, or a pause that was given up on, may save this too.
      model.saved?.push(seed);
      await write(client, vm, seed, signal);
      model.acknowledged = model.unanswered.pop();
    }
    if (step === 'pause') {
      await client.call('suspend', { vm }, { signal });
      Object.assign(model, { saved: allowedIn(model), isPaused: true });
    }
    if (step === 'wake') {
      // Through every host at once, so that their claims race.
      const tries = await Promise.allSettled(
        this.#clients.map((each) => each.call('wake', { vm }, { signal })),
      );
      if (tries.filter(({ value }) => value?.woken).length > 1) this.surprises.push(`${vm} was woken twice`);
      if (!tries.some(({ value }) => value)) throw pick(tries).reason;
      model.isPaused = false;
    }
  }
}

function allowedIn({ acknowledged, unanswered }: Model): number[] {
  return [acknowledged, ...unanswered];
}
