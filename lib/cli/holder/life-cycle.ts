import type { MemoryMode, SnapshotInfo, SnapshotOptions } from '../../index.js';
import type { VmEntry } from '../inventory.js';
import { pickSnapshot } from '../names.js';
import type { Call } from './call.js';
import type { HeldVm } from './fleet.js';

export async function held({ fleet }: Call, _args: null): Promise<HeldVm[]> {
  return fleet.running().map((vm) => fleet.describe(vm));
}

/** Without words, every VM that commands can use. With `running`, it fails for one that does not run here. */
export async function select(
  { fleet }: Call,
  { words, running }: { words?: string[]; running?: boolean },
): Promise<VmEntry[]> {
  if (!words) return (await fleet.list()).filter(({ state }) => state !== 'elsewhere');
  const entries = await fleet.select(words);
  for (const entry of entries) if (running || entry.state === 'elsewhere') fleet.held(entry);
  return entries;
}

export async function snapshot(
  { fleet, signal }: Call,
  { vm, ...options }: Omit<SnapshotOptions, 'signal'> & { vm: string },
): Promise<SnapshotInfo> {
  await using kept = await (await fleet.find(vm)).snapshot({ ...options, signal });
  return await kept.info();
}

export async function rollback(
  { fleet, signal }: Call,
  { vm: word, to, memory }: { vm: string; to: string; memory?: MemoryMode | 'auto' },
): Promise<HeldVm & { snapshot: string }> {
  const vm = await fleet.find(word);
  const { id, reference } = pickSnapshot(to, await fleet.store.snapshots.list({ signal }));
  await fleet.driverOf(vm).rollback(reference, { memory, signal });
  return { ...fleet.describe(vm), snapshot: id };
}

export async function suspend({ fleet, signal }: Call, { id }: { id: string }): Promise<void> {
  await fleet.driverOf(await fleet.find(id)).suspend({ signal });
}

export async function kill({ fleet, signal }: Call, args: { id: string; force?: boolean }): Promise<void> {
  const vm = fleet.running().find(({ id }) => id === args.id);
  await (vm ? vm.kill({ force: args.force, signal }) : fleet.store.vms.discard(args.id));
  fleet.consoles.forget(args.id);
}
