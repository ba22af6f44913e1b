import { whyNotRunning } from '../inventory.js';
import { changed } from '../terms.js';
import type { Call, Operations } from './call.js';
import { findSnapshot } from './snapshots.js';

export const vms: Operations<'listVms' | 'getVm' | 'updateVm' | 'kill' | 'suspend' | 'wake' | 'rollback'> = {
  listVms: ({ manager, signal }, { select, ended }) =>
    select ? manager.select(select, signal) : manager.list(signal, ended),

  getVm: ({ manager, signal }, { vm }) => manager.entry(vm, signal),

  async updateVm(call, { vm, network, ...change }) {
    const { manager, signal } = call;
    const id = await idOfOurs(call, vm);
    changed(manager.terms.get(id), change);
    if (network !== undefined) await (await manager.find(id, signal)).setNetwork(network, { signal });
    await manager.changeTerms(id, change);
    return manager.entry(id, signal);
  },

  async kill({ manager, signal }, { vm, force }) {
    const { id, endedAt } = {
      endedAt: undefined,
      ...(manager.runningWithId(vm) ?? (await manager.entry(vm, signal))),
    };
    if (!endedAt) await manager.kill(id, { force, signal });
    return { killed: !endedAt };
  },

  async suspend(call, { vm }) {
    const id = await idOfOurs(call, vm);
    const { interrupted = false } = call.manager.terms.get(id);
    return { suspended: (await call.manager.suspend(id, { signal: call.signal })) || interrupted };
  },

  async wake(call, { vm, memory, lifetimeMs, ...change }) {
    const { manager, signal, binary } = call;
    const id = await idOfOurs(call, vm);
    changed(manager.terms.get(id), change);
    const woken = await manager.wake(id, { binary, memory, lifetimeMs });
    if (woken) await manager.changeTerms(id, change);
    return { ...manager.describe(await manager.find(id, signal)), woken };
  },

  async rollback(call, { vm: word, to, memory }) {
    const { manager, signal } = call;
    const vm = await manager.find(word, signal);
    const { id, reference } = await findSnapshot(call, to);
    await manager.driverOf(vm).rollback(reference, { memory, signal });
    return { ...manager.describe(vm), snapshot: id };
  },
};

/** Of a VM that runs here or is suspended. */
async function idOfOurs({ manager, signal }: Call, word: string): Promise<string> {
  if (manager.runningWithId(word)) return word;
  const entry = await manager.entry(word, signal);
  if (entry.state === 'running' || entry.state === 'suspended') return entry.id;
  throw whyNotRunning(entry);
}
