// The daemon's API for the whole fleet: each operation is answered from the database, or sent where it belongs.
import { VmforkError } from '../base/errors.js';
import { type Route, routes } from '../daemon/api/routes.js';
import type { ResultOf } from '../daemon/client.js';
import { endedError } from '../daemon/inventory.js';
import { pickAll, preferringLatest, withFormer } from '../daemon/names.js';
import type { Call, Operations, Outlet } from '../daemon/operations/call.js';
import { operations as daemon, type ServedName } from '../daemon/operations/index.js';
import { changed } from '../daemon/terms.js';
import type { LineageFilter } from '../index.js';
import type { Bucket } from './bucket.js';
import { again, type Locator, type LocatorParts, type Visit } from './locator.js';
import { guestNames } from './owned-operations.js';
import { cutOff, notOwner } from './owner.js';
import type { Target } from './peers.js';
import type { Placement } from './placement.js';
import { isUnavailable } from './tables/database.js';
import { originKey } from './tables/hosts.js';
import * as lineage from './tables/lineage.js';
import * as rows from './tables/sandboxes.js';
import * as snapshots from './tables/snapshots.js';

export interface RouterParts extends Pick<LocatorParts, 'db' | 'targetOf'> {
  locator: Locator;
  placement: Placement;
  bucket: Pick<Bucket, 'publish' | 'name'>;
  isFenced(): boolean;
}

const defaultLimit = 10_000;
const wakingNames = [...guestNames, 'changes', 'fork', 'checkpoint', 'snapshot', 'rollback'] as const;

export function routedOperations(parts: RouterParts): Operations<ServedName> {
  const { db, locator, placement, bucket, targetOf } = parts;

  async function atOwner<Name extends ServedName>(
    name: Name,
    call: Call,
    args: { vm: string },
    withoutOwner: Visit<ResultOf<Name>>['withoutOwner'],
    outlet?: Outlet<unknown>,
  ): Promise<ResultOf<Name>> {
    const [id, { takes }]: [string, Route] = [await locator.idOf(args.vm), routes[name]];
    const perform = (target: Target): Promise<ResultOf<Name>> =>
      target.perform(name, call, { ...args, vm: id }, outlet) as Promise<ResultOf<Name>>;
    if (!takes) return locator.visit(id, call.signal, { atOwner: perform, withoutOwner });
    // A body can be sent only once, so the owner is made sure of first.
    const found = await locator.visit<() => Promise<ResultOf<Name>>>(id, call.signal, {
      async atOwner(target) {
        if (!(await target.ask('owns', call, { id })).owns) throw notOwner(id);
        return () => perform(target);
      },
      withoutOwner: (row) => wakeIfItMay(call, row),
    });
    return found();
  }

  async function wakeIfItMay(call: Call, row: rows.SandboxRow): Promise<typeof again> {
    const { interrupted, wakesOnRequest, wakesForMs } = row.facts;
    if (row.endedAt || !(interrupted || wakesOnRequest)) throw notRunning(row);
    await placement.wake(call, row, { expiresInMs: interrupted ? undefined : wakesForMs });
    return again;
  }

  async function hostOfCheckpoint(word: string): Promise<Target | undefined> {
    const checkpoint = await snapshots.findCheckpoint(db, word);
    return checkpoint && targetOf(checkpoint.host);
  }

  function remember(started: ResultOf<'restore'>): ResultOf<'restore'> {
    for (const { id, host } of started.vms) locator.remember(id, host as string);
    return started;
  }

  const waking = Object.fromEntries(
    wakingNames.map((name) => [
      name,
      (call: Call, args: { vm: string }, outlet?: Outlet<unknown>): Promise<unknown> =>
        atOwner(name, call, args, (row) => wakeIfItMay(call, row), outlet),
    ]),
  ) as unknown as Operations<(typeof wakingNames)[number]>;

  return {
    ...waking,
    stats: daemon.stats,

    health: async (call, args) => (parts.isFenced() ? Promise.reject(cutOff()) : daemon.health(call, args)),

    async boot() {
      throw new VmforkError(
        'UNSUPPORTED',
        'A fleet boots no kernel. Boot it on one host, and publish a snapshot.',
      );
    },

    async build(call, args, events) {
      await daemon.build(call, args, {
        ...events,
        send: async (event) => ('image' in event ? undefined : events.send(event)),
      });
      const image = await bucket
        .publish(args.name, { replace: args.replace }, call.signal)
        .finally(() => call.manager.store.snapshots.delete(args.name));
      await events.send({ image });
    },

    async listVms(_call, { select, ended = false }) {
      const list = async (withEnded: boolean): Promise<ResultOf<'listVms'>> =>
        (await rows.listSandboxes(db, withEnded)).map(rows.toEntry);
      const vms = await list(ended && !select);
      if (!select) return vms;
      return withFormer(
        (former: readonly ResultOf<'getVm'>[]) => pickAll(select, vms, 'VM', former),
        async () => preferringLatest(await list(true)),
      );
    },

    async getVm(call, args) {
      const id = await locator.idOf(args.vm);
      const row = await locator
        .row(id)
        .catch((error) => (isUnavailable(error) ? undefined : Promise.reject(error)));
      if (row && row.state !== 'starting') return rows.toEntry(row);
      return atOwner('getVm', call, args, async (row) => rows.toEntry(row));
    },

    async restore(call, { from, ...args }) {
      const info = await snapshots.findSnapshot(db, from);
      if (!info) {
        const target = await hostOfCheckpoint(from);
        if (!target) throw snapshots.noSuchSnapshot(from);
        return remember((await target.perform('restore', call, { from, ...args })) as ResultOf<'restore'>);
      }
      const { id, memoryBytes, origin } = info;
      const source = {
        id,
        memoryMiB: Math.ceil(memoryBytes / 2 ** 20),
        origin: originKey(origin),
        needs: [id],
      };
      return remember(
        await placement.withChildren(args, {}, (children, launch) =>
          placement.start(call, source, children, launch),
        ),
      );
    },

    fork: async (call, args) => remember(await waking.fork(call, args)),

    updateVm: (call, args) =>
      atOwner('updateVm', call, args, async (row) => {
        const { vm: _vm, network, ...change } = args;
        if (network !== undefined || row.endedAt) return wakeIfItMay(call, row);
        const facts = changed(row.facts, change);
        return (await rows.changePaused(db, row, facts)) ? rows.toEntry({ ...row, facts }) : again;
      }),

    kill: (call, args) =>
      atOwner('kill', call, args, async ({ id, endedAt }) => {
        if (endedAt) return { killed: false };
        return (await rows.discard(db, id)) ? { killed: true } : again;
      }),

    suspend: (call, args) =>
      atOwner('suspend', call, args, async (row) => {
        if (row.endedAt) throw notRunning(row);
        const facts = { ...row.facts, expiresAt: undefined, interrupted: undefined };
        return (await rows.changePaused(db, row, facts))
          ? { suspended: row.facts.interrupted ?? false }
          : again;
      }),

    wake: (call, args) =>
      atOwner('wake', call, args, async (row) => {
        if (row.endedAt) throw notRunning(row);
        const vm = await placement.wake(call, row, args);
        if (vm) locator.remember(vm.id, vm.host as string);
        return vm ? { ...vm, woken: true } : again;
      }),

    listSnapshots: () => snapshots.listSnapshots(db),

    async getSnapshot(call, args) {
      const info = await snapshots.findSnapshot(db, args.snapshot);
      const target = info ? undefined : await hostOfCheckpoint(args.snapshot);
      if (target) return (await target.perform('getSnapshot', call, args)) as snapshots.SnapshotInfo;
      return info ?? Promise.reject(snapshots.noSuchSnapshot(args.snapshot));
    },

    async nameSnapshot(call, args) {
      const info = await snapshots.findSnapshot(db, args.snapshot);
      const target = info ? undefined : await hostOfCheckpoint(args.snapshot);
      if (target) return (await target.perform('nameSnapshot', call, args)) as snapshots.SnapshotInfo;
      return info ? bucket.name(info.id, args) : Promise.reject(snapshots.noSuchSnapshot(args.snapshot));
    },

    async pushSnapshot(call, args) {
      const target = await hostOfCheckpoint(args.snapshot);
      if (target) return (await target.perform('pushSnapshot', call, args)) as ResultOf<'pushSnapshot'>;
      const { id, name } = await snapshots.getSnapshot(db, args.snapshot);
      return daemon.pushSnapshot(call, { ...args, snapshot: id, name: args.name ?? name ?? id });
    },

    async deleteSnapshot(call, args) {
      const target = await hostOfCheckpoint(args.snapshot);
      await target?.perform('deleteSnapshot', call, args);
      if (!(await snapshots.removeNames(db, args.snapshot)) && !target)
        throw snapshots.noSuchSnapshot(args.snapshot);
      // A later sweep frees its bytes.
      return { freedBytes: 0 };
    },

    findRecords: (_call, filter) =>
      lineage.findRecords(db, { limit: defaultLimit, ...filter } as LineageFilter),
    getRecord: (_call, { record }) => lineage.getRecord(db, record),
    updateRecord: (_call, { record, metadata, replace }) =>
      lineage.updateRecord(db, record, metadata, replace),
    ancestors: (_call, { record }) => lineage.ancestors(db, record),
    descendants: (_call, { record, maxDepth }) => lineage.descendants(db, record, maxDepth),
  };
}

function notRunning(row: rows.SandboxRow): VmforkError {
  if (row.endedAt) return endedError(rows.toEntry(row));
  const message = `${row.id} is suspended. Wake it with POST /v1/vms/${row.id}/wake.`;
  return new VmforkError('INVALID_STATE', message, { vm: row.id, state: 'suspended' });
}
