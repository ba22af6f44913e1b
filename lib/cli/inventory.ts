import type { Host, LineageRecord, Metadata } from '../index.js';
import type { HeldVm } from './holder/fleet.js';
import type { Named } from './names.js';
import { byName } from './text.js';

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
  host: Host,
  held: readonly HeldVm[],
  { ended = false } = {},
): Promise<VmEntry[]> {
  const suspended = new Map((await host.vms.suspended()).map((vm) => [vm.vm, vm]));
  const here = new Map(held.map((vm) => [vm.id, vm]));
  const runs = await host.lineage.find(ended ? { kind: 'run' } : { running: true });
  const histories = new Map<string, LineageRecord[]>();
  if (ended) {
    for (const run of runs)
      histories.set(run.vm as string, [...(histories.get(run.vm as string) ?? []), run]);
  } else {
    const ids = new Set([...runs.map(({ vm }) => vm as string), ...suspended.keys(), ...here.keys()]);
    const load = async (vm: string): Promise<[string, LineageRecord[]]> => [
      vm,
      await host.lineage.find({ vm }),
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
      metadata: Object.assign({}, ...history.map(({ metadata }) => metadata)),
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

/** The children of one fork are recorded as each starts, which is not the order of their names. */
function inOrder(entries: VmEntry[]): VmEntry[] {
  const broods: VmEntry[][] = [];
  for (const entry of entries.sort((a, b) => Date.parse(a.createdAt) - Date.parse(b.createdAt))) {
    const last = broods.at(-1);
    if (entry.from !== null && entry.from === last?.[0]?.from) last.push(entry);
    else broods.push([entry]);
  }
  return broods.flatMap((brood) => brood.sort(byName));
}
