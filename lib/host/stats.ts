import { readFile } from 'node:fs/promises';
import { unless } from '../base/errors.js';
import { throwIfAborted } from '../base/waiting.js';
import type { PoolStats } from '../firecracker/pool.js';
import type { StoreSize } from '../store/index.js';
import type { DrainStats } from '../vm/capture/drains.js';
import type { Vm, VmState } from '../vm/vm.js';

/** What one VM costs the host. A suspended one has no process, and so zeros. */
export interface VmUsage {
  id: string;
  name: string | undefined;
  state: VmState;
  pid: number | undefined;
  /** Its resident memory, with each shared page divided among those that share it (PSS). */
  memoryBytes: number;
  /** What is its own, and is freed when it ends. */
  privateBytes: number;
  /** The rest of its resident memory, counted in full. */
  sharedBytes: number;
  /** The CPU time of its current process, the guest's included. */
  cpuMs: number;
}

export interface HostStats {
  vms: VmUsage[];
  /** The unchanged pages of `shared` memory, each counted once. No VM's `privateBytes` has any of them. */
  sharedBytes: number;
  pool: PoolStats;
  drains: DrainStats;
  store: StoreSize;
  /** The memory that is left on the machine, or in the cgroup of this process if that is less. */
  availableBytes: number;
}

/** /proc counts CPU time in hundredths of a second, whatever the kernel's own tick. */
const msPerTick = 10;

/** One after another: each read walks a guest's page tables, on a thread that starts need too. */
export async function usageOf(vms: readonly Vm[], signal: AbortSignal): Promise<VmUsage[]> {
  const usages: VmUsage[] = [];
  for (const vm of vms) {
    throwIfAborted(signal);
    const { id, name, state, pid } = vm;
    const [memory, status] = [await readProc(pid, 'smaps_rollup'), await readProc(pid, 'stat')];
    const bytes = (field: string): number =>
      1024 * Number(new RegExp(`^${field}: +(\\d+)`, 'm').exec(memory)?.[1] ?? 0);
    // The program's name, in brackets, may hold spaces.
    const [user = 0, system = 0] = status
      .slice(status.lastIndexOf(')') + 2)
      .split(' ')
      .slice(11, 13)
      .map(Number);
    // The kernel calls a shared page private while only one VM has it mapped.
    const privateBytes =
      vm.run.memory === 'shared' ? bytes('Anonymous') : bytes('Private_Clean') + bytes('Private_Dirty');
    usages.push({
      id,
      name,
      state,
      pid,
      memoryBytes: bytes('Pss'),
      privateBytes,
      sharedBytes: bytes('Rss') - privateBytes,
      cpuMs: (user + system) * msPerTick,
    });
  }
  return usages;
}

export function sharedBytesOf(vms: readonly Vm[]): number {
  const files = vms.flatMap(({ run }) => run.guest?.sharedPages ?? []);
  return [...new Map(files.map(({ id, bytes }) => [id, bytes])).values()].reduce(
    (sum, bytes) => sum + bytes,
    0,
  );
}

/** The process may have ended, or be another user's. */
async function readProc(pid: number | undefined, name: string): Promise<string> {
  if (pid === undefined) return '';
  return (await readFile(`/proc/${pid}/${name}`, 'latin1').catch(unless('ENOENT', 'ESRCH', 'EACCES'))) ?? '';
}
