import type { MemoryMode, SnapshotInfo, SnapshotOptions } from '../../index.js';
import type { HeldVm, VmEntry } from '../inventory.js';
import { pickSnapshot } from '../names.js';
import type { Call } from './call.js';

export async function held({ manager }: Call, _args: null): Promise<HeldVm[]> {
  return manager.running().map((vm) => manager.describe(vm));
}

/** Without words, every VM that commands can use. With `running`, it fails unless one of them runs here. */
export async function select(
  { manager, signal }: Call,
  { words, running }: { words?: string[]; running?: boolean },
): Promise<VmEntry[]> {
  if (!words) return (await manager.list(signal)).filter(({ state }) => state !== 'elsewhere');
  const entries = await manager.select(words, signal);
  if (running && !entries.some(({ state }) => state === 'running')) manager.held(entries[0] as VmEntry);
  return entries;
}

export async function snapshot(
  { manager, signal }: Call,
  { vm, ...options }: Omit<SnapshotOptions, 'signal'> & { vm: string },
): Promise<SnapshotInfo> {
  await using kept = await (await manager.find(vm, signal)).snapshot({ ...options, signal });
  return await kept.info();
}

export async function rollback(
  { manager, signal }: Call,
  { vm: word, to, memory }: { vm: string; to: string; memory?: MemoryMode | 'auto' },
): Promise<HeldVm & { snapshot: string }> {
  const vm = await manager.find(word, signal);
  const { id, reference } = pickSnapshot(to, await manager.store.snapshots.list({ signal }));
  await manager.driverOf(vm).rollback(reference, { memory, signal });
  return { ...manager.describe(vm), snapshot: id };
}

export async function suspend({ manager, signal }: Call, { id }: { id: string }): Promise<void> {
  await manager.driverOf(await manager.find(id, signal)).suspend({ signal });
}

export async function kill({ manager, signal }: Call, args: { id: string; force?: boolean }): Promise<void> {
  await manager.kill(args.id, { force: args.force, signal });
  manager.consoles.forget(args.id);
}
