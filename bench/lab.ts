import { mkdir, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { Host, type HostOptions } from 'vmfork';
import { newId } from '#lib/base/ids.js';
import type { Guest } from './guest.js';
import type { SuiteResult } from './results.js';
import type { Effort } from './sampling.js';

/** The setting of one run of the benchmarks. */
export interface Lab {
  firecracker: string;
  guest: Guest;
  /** For memory files and stores. */
  dir: string;
  /** What others had on its file system when the run began. */
  usedAtStartMiB: number;
  /** On a disk, for stores as users have them, and for measuring with a cold page cache. */
  diskDir: string;
  /** An uncompressed tar of a root, for the images suite to use as its base. */
  base?: string;
  /** Another built copy of vmfork, for the server suite to compare with. */
  baseline?: string;
  enduranceSeconds?: number;
  /** Small sizes and few samples: a check that everything runs, whose ratios mean little. */
  quick: boolean;
  progress(text: string): void;
}

export type Suite = (lab: Lab) => Promise<SuiteResult>;

export function effort(lab: Lab, atLeast: number, forMs = 0): Effort {
  return lab.quick ? { atLeast: 1 } : { atLeast, forMs };
}

/** A new directory that goes with all that is in it. */
export async function scratch(parent: string): Promise<{ path: string } & AsyncDisposable> {
  const path = join(parent, newId('bench'));
  await mkdir(path, { mode: 0o700 });
  return { path, [Symbol.asyncDispose]: () => rm(path, { recursive: true, force: true }) };
}

/** A host on a store of its own. Its pool is filled by hand, so that no refill runs beside a measurement. */
export async function openHost(
  lab: Lab,
  options: HostOptions = {},
): Promise<{ host: Host } & AsyncDisposable> {
  const dir = await scratch(options.dir ?? lab.dir);
  const host = await Host.open({ firecracker: lab.firecracker, pool: 0, ...options, dir: dir.path });
  return {
    host,
    [Symbol.asyncDispose]: async () => {
      await host.close();
      await dir[Symbol.asyncDispose]();
    },
  };
}

/** A host as users open it, whose pool fills by itself. */
export function openDefaultHost(lab: Lab, options: HostOptions = {}): ReturnType<typeof openHost> {
  return openHost(lab, { pool: undefined, ...options });
}
