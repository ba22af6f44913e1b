import { unless } from '../../base/errors.js';
import type { Host, Snapshot, SnapshotReference } from '../../index.js';
import { Sandbox } from '../../sandbox/index.js';
import { pickSnapshot } from '../names.js';
import type { Call, Operations } from './call.js';

const checkpointMs = 3_600_000;

export const snapshots: Operations<
  | 'checkpoint'
  | 'snapshot'
  | 'listSnapshots'
  | 'getSnapshot'
  | 'nameSnapshot'
  | 'pushSnapshot'
  | 'deleteSnapshot'
> = {
  async checkpoint({ manager, signal }, { vm: word, strategy, expiresInMs = checkpointMs }) {
    manager.checkpoints.checkRoom();
    const vm = await manager.find(word, signal);
    const host = manager.hosts.of(vm) as Host;
    const snapshot = await vm.checkpoint({ strategy, signal });
    manager.checkpoints.add({ snapshot, host }, expiresInMs);
    return { id: snapshot.id, expiresAt: new Date(Date.now() + expiresInMs).toISOString() };
  },

  async snapshot({ manager, signal }, { vm, ...options }) {
    await using kept = await (await manager.find(vm, signal)).snapshot({ ...options, signal });
    return await kept.info();
  },

  listSnapshots: ({ manager, signal }) => manager.store.snapshots.list({ signal }),

  getSnapshot: (call, { snapshot }) =>
    withSnapshot(call, snapshot, (handle) => handle.info({ signal: call.signal })),

  nameSnapshot: (call, { snapshot, ...options }) =>
    withSnapshot(call, snapshot, async (handle) =>
      (await handle.keep({ ...options, signal: call.signal })).info(),
    ),

  async pushSnapshot({ manager, binary, signal }, { snapshot: word, rehearse = true, ...naming }) {
    const options = { ...naming, signal, ...(!rehearse && { rehearse }) };
    const checkpoint = manager.checkpoints.get(word);
    const host = checkpoint?.host ?? (await manager.hosts.for(binary));
    await using opened = checkpoint ? undefined : await host.snapshots.get(word, { signal });
    const snapshot = checkpoint?.snapshot ?? (opened as Snapshot);
    return await (Sandbox.isSandbox(snapshot)
      ? Sandbox.push(host, snapshot, options)
      : host.snapshots.push(snapshot, options));
  },

  async deleteSnapshot({ manager, signal }, { snapshot }) {
    const wasCheckpoint = await manager.checkpoints.remove(snapshot);
    const deleting = manager.store.snapshots.delete(snapshot, { signal });
    return (await (wasCheckpoint ? deleting.catch(unless('NOT_FOUND')) : deleting)) ?? { freedBytes: 0 };
  },
};

/** A checkpoint, or a kept snapshot by any word for it. */
export async function findSnapshot(
  { manager, signal }: Call,
  word: string,
): Promise<{ id: string; reference: SnapshotReference }> {
  const { snapshot } = manager.checkpoints.get(word) ?? {};
  return snapshot
    ? { id: snapshot.id, reference: snapshot }
    : pickSnapshot(word, await manager.store.snapshots.list({ signal }));
}

async function withSnapshot<Result>(
  { manager, signal }: Call,
  reference: string,
  use: (handle: Snapshot) => Promise<Result>,
): Promise<Result> {
  const { snapshot } = manager.checkpoints.get(reference) ?? {};
  await using opened = snapshot ? undefined : await manager.store.snapshots.get(reference, { signal });
  return await use(snapshot ?? (opened as Snapshot));
}
