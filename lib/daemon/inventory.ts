import { VmforkError } from '../base/errors.js';
import { abortable } from '../base/waiting.js';
import type { LineageRecord, Store, SuspendedVm, WaitOptions } from '../index.js';
import type { ResultOf } from './api/schemas.js';
import { byName, labelOf, preferringLatest } from './names.js';

/** What only the process that runs a VM knows of it. */
export type HeldVm = ResultOf<'boot'>['vms'][number];
export type VmEntry = ResultOf<'getVm'>;

/** Oldest first. The store knows which runs still have a live process, so this is true after a crash too. */
export async function listVms(
  store: Store,
  held: readonly HeldVm[],
  { ended = false, signal }: WaitOptions & { ended?: boolean } = {},
): Promise<VmEntry[]> {
  const suspended = new Map((await abortable(store.listSuspended(), signal)).map((vm) => [vm.vm, vm]));
  const here = new Map(held.map((vm) => [vm.id, vm]));
  const runs = await store.lineage.find(ended ? { kind: 'run' } : { running: true }, { signal });
  const histories = new Map<string, LineageRecord[]>();
  if (ended) {
    for (const run of runs)
      histories.set(run.vm as string, [...(histories.get(run.vm as string) ?? []), run]);
  } else {
    const ids = new Set([...runs.map(({ vm }) => vm as string), ...suspended.keys(), ...here.keys()]);
    const load = async (vm: string): Promise<[string, LineageRecord[]]> => [
      vm,
      await store.lineage.find({ vm }, { signal }),
    ];
    for (const [id, history] of await Promise.all([...ids].map(load))) histories.set(id, history);
  }

  const entries = [...histories].map(([id, history]) =>
    toEntry(id, history, here.get(id), suspended.get(id)),
  );
  return inOrder(entries.filter(({ endedAt }) => ended || !endedAt));
}

/** `history` is the VM's runs, oldest first. */
export function toEntry(
  id: string,
  history: readonly LineageRecord[],
  held?: HeldVm,
  asleep?: SuspendedVm,
): VmEntry {
  const [first, last] = [history[0], history.at(-1)];
  const common = {
    id,
    name: asleep?.name ?? last?.name ?? null,
    createdAt: first?.createdAt ?? asleep?.suspendedAt ?? new Date().toISOString(),
    from: first?.parent ?? null,
    metadata: Object.fromEntries(history.flatMap(({ metadata }) => Object.entries(metadata))),
  };
  if (held) return { ...common, ...held, state: 'running' };
  if (asleep) return { ...common, state: 'suspended', memoryMiB: asleep.memoryBytes / 2 ** 20 };
  if (!last?.ended) return { ...common, state: 'elsewhere' };
  const { reason, at, error } = last.ended;
  // A suspension that is no longer in the store was discarded.
  return { ...common, state: reason === 'suspended' ? 'killed' : reason, endedAt: at, error };
}

/** Every VM that the store remembers. A name belongs to one of them. */
export async function listEveryVm(store: Store, signal: AbortSignal): Promise<VmEntry[]> {
  return preferringLatest(await listVms(store, [], { ended: true, signal }));
}

export function endedError(vm: VmEntry): VmforkError {
  const message = `${labelOf(vm)} has ended (${vm.error ?? vm.state}). Start another with "vmfork start".`;
  return new VmforkError('NOT_FOUND', message);
}

export function whyNotRunning(entry: VmEntry): VmforkError {
  if (entry.state === 'running') return endedError({ ...entry, state: 'just now' });
  if (entry.endedAt) return endedError(entry);
  const message =
    entry.state === 'suspended'
      ? `${labelOf(entry)} is suspended. Wake it with "vmfork start ${entry.id}".`
      : `${labelOf(entry)} runs in another program, and only that can use it.`;
  return new VmforkError('INVALID_STATE', message, { vm: entry.id, state: entry.state });
}

/** The children of one fork are recorded as each starts, which is not the order of their names. */
function inOrder(entries: VmEntry[]): VmEntry[] {
  const forks: VmEntry[][] = [];
  for (const entry of entries.sort((a, b) => Date.parse(a.createdAt) - Date.parse(b.createdAt))) {
    const last = forks.at(-1);
    if (entry.from !== null && entry.from === last?.[0]?.from) last.push(entry);
    else forks.push([entry]);
  }
  return forks.flatMap((siblings) => siblings.sort(byName));
}
