import { VmforkError } from '../base/errors.js';
import { abortable } from '../base/waiting.js';
import type { LineageRecord, Metadata, Store, WaitOptions } from '../index.js';
import { labelOf, type Named, preferringLatest } from './names.js';
import { byName } from './text.js';

/** What only the process that runs a VM knows of it. */
export interface HeldVm extends Named {
  /** Firecracker's. */
  pid: number | undefined;
  holderPid: number;
  memoryMiB: number;
  vcpus: number;
  sandbox: boolean;
  simulated: boolean;
}

export interface VmEntry extends Named, Partial<Omit<HeldVm, keyof Named>> {
  /** `running`, `suspended`, `elsewhere` if another program runs it, or else how it ended. */
  state: string;
  createdAt: string;
  endedAt?: string;
  error?: string;
  /** The snapshot that its first run started from. */
  from: string | null;
  metadata: Metadata;
}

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

  const entries = [...histories].map(([id, history]): VmEntry => {
    const [first, last, asleep] = [history[0], history.at(-1), suspended.get(id)];
    const common = {
      id,
      name: asleep?.name ?? last?.name ?? null,
      createdAt: first?.createdAt ?? asleep?.suspendedAt ?? new Date().toISOString(),
      from: first?.parent ?? null,
      metadata: Object.fromEntries(history.flatMap(({ metadata }) => Object.entries(metadata))),
    };
    if (here.has(id)) return { ...common, ...here.get(id), state: 'running' };
    if (asleep) return { ...common, state: 'suspended', memoryMiB: asleep.memoryBytes / 2 ** 20 };
    if (!last?.ended) return { ...common, state: 'elsewhere' };
    const { reason, at, error } = last.ended;
    // A suspension that is no longer in the store was discarded.
    return { ...common, state: reason === 'suspended' ? 'killed' : reason, endedAt: at, error };
  });
  return inOrder(entries.filter(({ endedAt }) => ended || !endedAt));
}

/** Every VM that the store remembers. A name belongs to one of them. */
export async function listEveryVm(store: Store, signal: AbortSignal): Promise<VmEntry[]> {
  return preferringLatest(await listVms(store, [], { ended: true, signal }));
}

export function endedError(vm: VmEntry): VmforkError {
  const message = `${labelOf(vm)} has ended (${vm.error ?? vm.state}). Start another with "vmfork start".`;
  return new VmforkError('NOT_FOUND', message);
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
