import { readdir, readFile, readlink, stat, statfs } from 'node:fs/promises';
import { cpus, release, totalmem } from 'node:os';
import { setTimeout as sleep } from 'node:timers/promises';
import { unless } from '#lib/base/errors.js';
import { mib } from './guest.js';

const fileSystems: Readonly<Record<number, string>> = {
  16914836: 'tmpfs',
  61267: 'ext4',
  1481003842: 'XFS',
  2435016766: 'Btrfs',
};

export async function describeHost(
  firecracker: string,
  dir: string,
  diskDir: string = dir,
): Promise<Record<string, unknown>> {
  const read = async (path: string): Promise<string> =>
    (await readFile(path, 'utf8').catch(unless('ENOENT'))) ?? '';
  const fileSystemOf = async (path: string): Promise<string> => {
    const { type } = await statfs(path);
    return fileSystems[type] ?? `file system ${type}`;
  };
  const modules = (await readdir('/sys/module').catch(unless('ENOENT'))) ?? [];
  return {
    firecracker,
    cpu: cpus()[0]?.model,
    cores: cpus().length,
    memoryGiB: Math.round(totalmem() / 2 ** 30),
    kernel: release(),
    kvm: modules.filter((name) => /^(kvm_|pvm)/.test(name)).join(', ') || 'none',
    insideVm: /\bhypervisor\b/.test(await read('/proc/cpuinfo')),
    transparentHugePages: /\[(\w+)\]/.exec(await read('/sys/kernel/mm/transparent_hugepage/enabled'))?.[1],
    files: await fileSystemOf(dir),
    disk: await fileSystemOf(diskDir),
    node: process.version,
    root: process.geteuid?.() === 0,
  };
}

/** CPU time that a hypervisor under this host has withheld since boot. It counts in steps of 10 ms. */
export async function stolenMs(): Promise<number> {
  return 10 * Number((await readFile('/proc/stat', 'utf8')).split(/ +/, 9)[8]);
}

/** User and system time of all their threads. It counts in steps of 10 ms. */
export async function cpuMsOf(pids: readonly number[]): Promise<number> {
  let ticks = 0;
  for (const pid of pids) {
    const text = await readFile(`/proc/${pid}/stat`, 'utf8');
    const fields = text.slice(text.lastIndexOf(')') + 2).split(' ');
    ticks += Number(fields[11]) + Number(fields[12]);
  }
  return 10 * ticks;
}

export interface MemoryUse {
  /** Its share of every page that it maps. */
  pssMiB: number;
  /** Pages that nobody else has. */
  privateMiB: number;
  anonymousMiB: number;
  /** The part of its PSS that lies in files in memory. */
  shmemMiB: number;
}

export async function memoryOf(pids: readonly (number | undefined)[]): Promise<MemoryUse> {
  const use = { pssMiB: 0, privateMiB: 0, anonymousMiB: 0, shmemMiB: 0 };
  for (const pid of pids) {
    const text = await readFile(`/proc/${pid}/smaps_rollup`, 'utf8');
    const field = (name: string): number =>
      Number(new RegExp(`^${name}: +(\\d+)`, 'm').exec(text)?.[1]) / 1024;
    use.pssMiB += field('Pss');
    use.privateMiB += field('Private_Clean') + field('Private_Dirty');
    use.anonymousMiB += field('Anonymous');
    use.shmemMiB += field('Pss_Shmem');
  }
  return use;
}

/** What the files of shared memory in this process hold, by the kernel's count. */
export async function sharedFilesMiB(): Promise<number> {
  const blocks = new Map<number, number>();
  for (const fd of await readdir('/proc/self/fd')) {
    const path = `/proc/self/fd/${fd}`;
    if (!(await readlink(path).catch(unless('ENOENT')))?.startsWith('/memfd:vmfork-shared')) continue;
    const file = await stat(path).catch(unless('ENOENT'));
    if (file) blocks.set(file.ino, file.blocks);
  }
  return [...blocks.values()].reduce((sum, count) => sum + (count * 512) / mib, 0);
}

/** The room that is taken on a directory's file system. Unlike du, it sees files that have no name. */
export async function usedMiB(dir: string): Promise<number> {
  const { blocks, bfree, bsize } = await statfs(dir);
  return ((blocks - bfree) * bsize) / mib;
}

export interface Footprint {
  descriptors: number;
  threads: number;
  memoryMiB: number;
  diskMiB: number;
}

/** What this process holds, after garbage collection and with frees that are under way finished. */
export async function footprint(dir: string): Promise<Footprint> {
  for (let i = 0; i < 2; i++) {
    globalThis.gc?.();
    await sleep(150);
  }
  return {
    descriptors: (await readdir('/proc/self/fd')).length,
    threads: (await readdir('/proc/self/task')).length,
    memoryMiB: (await memoryOf([process.pid])).anonymousMiB,
    diskMiB: await usedMiB(dir),
  };
}
