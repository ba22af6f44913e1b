// The daemon's API as a sandbox's owner performs it, for its own router or another host's.
import { reporting } from '../base/diagnostics.js';
import { VmforkError } from '../base/errors.js';
import { newId } from '../base/ids.js';
import type { ResultOf } from '../daemon/client.js';
import type { Call, Operations } from '../daemon/operations/call.js';
import { operations as daemon, type ServedName } from '../daemon/operations/index.js';
import type { Snapshot } from '../index.js';
import type { Child, Handlers, Launch, PeerCalls, Source } from './calls.js';
import type { Held, Owner, OwnerParts } from './owner.js';
import { isRefusal, type Placement } from './placement.js';
import { originKey } from './tables/hosts.js';
import { recordSnapshot } from './tables/lineage.js';
import { beginRun, getSandbox, metadataOf, toEntry } from './tables/sandboxes.js';
import * as snapshots from './tables/snapshots.js';

type Started = ResultOf<'restore'>;

export interface OwnedParts extends OwnerParts {
  owner: Owner;
  placement: Placement;
}

/** They change nothing that the fleet records, so the daemon performs them as they are. */
export const guestNames = [
  ...['metrics', 'readConsole', 'writeConsole', 'connectPort'],
  ...['run', 'listCommands', 'startCommand', 'followCommand', 'sendInput', 'signalCommand', 'resizeTerminal'],
  ...[
    'readFile',
    'writeFile',
    'removeFile',
    'fileInfo',
    'listFiles',
    'makeDir',
    'makeLink',
    'moveFile',
    'watchDir',
  ],
] as const satisfies ServedName[];

/** Routers ask an owner for nothing else, and some operations name this machine's files. */
async function refuse(): Promise<never> {
  throw new VmforkError(
    'UNSUPPORTED',
    'A host does not do this for another. Ask its gateway or its own socket.',
  );
}

export function startHere({ host, owner }: OwnedParts): Handlers<PeerCalls>['start'] {
  return (call, { source, children, launch }) => {
    // An image may have come from another kind of host, but its sandboxes belong to this kind.
    const [{ id, needs }, origin] = [source, originKey(host.origin)];
    const common = { source: id, origin, needs, memoryMiB: launch.options.memoryMiB ?? source.memoryMiB };
    return owner.start(children, common, launch, (each) =>
      daemon.restore(call, { ...launch.options, from: id, children: each }),
    );
  };
}

export function ownedOperations(parts: OwnedParts): Operations<ServedName> {
  const { db, manager, host, membership, bucket, owner, placement } = parts;

  /** Gives the sandbox, for work that will need the database. */
  async function prepare({ signal }: Call, id: string): Promise<Held> {
    const held = await owner.find(id, signal);
    membership.checkDatabase();
    return held;
  }

  function checkpointOf(id: string): Snapshot {
    const found = manager.checkpoints.get(id);
    if (found) return found.snapshot;
    throw snapshots.noSuchSnapshot(id);
  }

  /** A checkpoint of this host's, or a snapshot of the fleet's. */
  async function open({ signal }: Call, word: string): Promise<{ snapshot: Snapshot; needs: string[] }> {
    const checkpoint = await snapshots.findCheckpoint(db, word);
    if (checkpoint && checkpoint.host !== membership.id && !(await snapshots.findSnapshot(db, word))) {
      const message = `The checkpoint ${word} is on another host. Give it a name, and every host can use it.`;
      throw new VmforkError('INVALID_STATE', message);
    }
    const isHere = checkpoint?.host === membership.id;
    const id = isHere ? word : (await snapshots.getSnapshot(db, word)).id;
    return { snapshot: await host.snapshots.get(id, { signal }), needs: isHere ? checkpoint.needs : [id] };
  }

  /** For children that do not all fit beside the snapshot. Those that do stay here. */
  async function spill(call: Call, snapshot: Snapshot, children: Child[], launch: Launch): Promise<Started> {
    const source = sourceOf(snapshot, [snapshot.id]);
    await placement.checkRoomBeside(membership.id, source);
    await bucket.upload(snapshot, null, call.signal);
    return placement.start(call, source, children, launch, membership.id);
  }

  function sourceOf({ id, memoryBytes }: Snapshot, needs: string[]): Source {
    return { id, memoryMiB: Math.ceil(memoryBytes / 2 ** 20), origin: originKey(host.origin), needs };
  }

  const guests = guestNames.map((name) => [
    name,
    async (call: Call, args: { vm: string }, outlet: unknown): Promise<unknown> => {
      await owner.find(args.vm, call.signal);
      return daemon[name](call, args as never, outlet as never);
    },
  ]);

  return {
    ...(Object.fromEntries(Object.keys(daemon).map((name) => [name, refuse])) as unknown as typeof daemon),
    pushSnapshot: daemon.pushSnapshot,
    ...Object.fromEntries(guests),
    ...({
      async getVm({ signal }, { vm }) {
        const held = await owner.find(vm, signal);
        return { ...toEntry(held.row), ...owner.describe(held) };
      },

      async updateVm(call, { vm, network, ...change }) {
        const held = await prepare(call, vm);
        if (network !== undefined) await held.vm.setNetwork(network, { signal: call.signal });
        await owner.change(vm, change);
        return { ...toEntry((await getSandbox(db, vm)) ?? held.row), ...owner.describe(held) };
      },

      async kill(_call, { vm, force }) {
        await owner.kill(vm, force);
        return { killed: true };
      },

      async suspend(_call, { vm }) {
        await owner.pause(vm);
        return { suspended: true };
      },

      wake: async ({ signal }, { vm }) => ({ ...owner.describe(await owner.find(vm, signal)), woken: false }),

      async fork(call, { vm, strategy, ...args }) {
        const { row, vm: parent } = await prepare(call, vm);
        // Another host may have changed its metadata.
        const metadata = row.facts.sandbox ? metadataOf((await getSandbox(db, vm)) ?? row) : undefined;
        const heritage = { name: row.name ?? undefined, metadata, terms: row.facts };
        return placement.withChildren(args, heritage, async (children, launch) => {
          const common = { memoryMiB: row.memoryMiB, origin: row.origin, needs: row.needs, source: null };
          try {
            return await owner.start(children, common, launch, async (each) => {
              const started = await daemon.fork(call, { ...launch.options, vm, strategy, children: each });
              const record = { id: started.snapshot as string, parent: row.run, timings: started.timings };
              await owner.record(() => recordSnapshot(db, record));
              return started;
            });
          } catch (error) {
            if (!isRefusal(error)) throw error;
            await placement.checkRoomBeside(membership.id, { ...common, id: row.id });
            await using snapshot = await parent.checkpoint({ strategy, signal: call.signal });
            await recordSnapshot(db, { id: snapshot.id, parent: row.run });
            return { ...(await spill(call, snapshot, children, launch)), parent: vm };
          }
        });
      },

      /** From a checkpoint. */
      async restore(call, { from, ...args }) {
        const { snapshot: opened, needs } = await open(call, from);
        await using snapshot = opened;
        return await placement.withChildren(args, {}, (children, launch) =>
          startHere(parts)(call, { source: sourceOf(snapshot, needs), children, launch }).catch((error) =>
            isRefusal(error) ? spill(call, snapshot, children, launch) : Promise.reject(error),
          ),
        );
      },

      async checkpoint(call, args) {
        const { row } = await prepare(call, args.vm);
        const { id, expiresAt } = await daemon.checkpoint(call, args);
        try {
          await recordSnapshot(db, { id, parent: row.run });
          await snapshots.addCheckpoint(db, { id, host: row.host as string, needs: row.needs }, expiresAt);
        } catch (error) {
          await manager.checkpoints.remove(id);
          throw error;
        }
        return { id, expiresAt };
      },

      async snapshot(call, { vm, strategy, ...keeping }) {
        const [held, { signal }] = [await prepare(call, vm), call];
        await bucket.checkName(keeping);
        // Unlike a checkpoint, this leaves out what the guest has freed. Only the fleet is to keep it.
        await using snapshot = await held.vm.snapshot({ strategy, signal });
        await bucket
          .upload(snapshot, held.row.run, signal)
          .finally(() => host.snapshots.delete(snapshot).catch(reporting('deleting a local copy')));
        return await bucket.name(snapshot.id, keeping);
      },

      async nameSnapshot(call, { snapshot: id, ...keeping }) {
        await bucket.checkName(keeping, id);
        await bucket.upload(checkpointOf(id), null, call.signal);
        return bucket.name(id, keeping);
      },

      getSnapshot: ({ signal }, { snapshot }) => checkpointOf(snapshot).info({ signal }),

      async deleteSnapshot(_call, { snapshot }) {
        await snapshots.removeCheckpoint(db, snapshot);
        await manager.checkpoints.remove(snapshot);
        return { freedBytes: 0 };
      },

      async rollback(call, { vm, to, memory }) {
        const held = await prepare(call, vm);
        const { snapshot: opened, needs } = await open(call, to);
        await using snapshot = opened;
        await owner.change(vm, {}, needs);
        await manager.driverOf(held.vm).rollback(snapshot, { memory, signal: call.signal });
        const run = newId('run');
        held.row.run = run;
        await owner.record(() => beginRun(db, held.row, run, snapshot.id));
        return { ...owner.describe(held), snapshot: snapshot.id };
      },

      async changes(call, { vm, since }) {
        await prepare(call, vm);
        await using snapshot = (await open(call, since)).snapshot;
        return await (await manager.sandbox(vm, call.signal)).changesSince(snapshot, { signal: call.signal });
      },
    } satisfies Partial<Operations<ServedName>>),
  };
}
