import { lstat, readdir } from 'node:fs/promises';
import { join } from 'node:path';
import { reporting } from '../../base/diagnostics.js';
import { unless } from '../../base/errors.js';
import { newId } from '../../base/ids.js';
import { Lease } from '../../base/lease.js';
import { allocatedBytes, type Garbage } from '../file-system.js';
import { usingReserve } from './reserve.js';

/** This process's directory in the store. Its lease tells the others that the process lives. */
export class Scratch {
  readonly dir: string;
  /** Names this process in the catalogue. */
  readonly lease: string;
  readonly #parent: string;
  readonly #lease: Lease;

  private constructor(parent: string, lease: Lease) {
    this.dir = lease.dir;
    this.lease = lease.id;
    this.#parent = parent;
    this.#lease = lease;
  }

  static async open(storeDir: string): Promise<Scratch> {
    const parent = join(storeDir, 'scratch');
    await Lease.sweep(parent).catch(reporting('removing what dead processes left'));
    const lease = await usingReserve(storeDir, () => Lease.create(parent));
    return new Scratch(parent, lease);
  }

  newPath(prefix: string): string {
    return join(this.dir, newId(prefix));
  }

  async isAlive(lease: string): Promise<boolean> {
    return lease === this.lease || Lease.isAlive(join(this.#parent, lease));
  }

  /** Removes the directories of processes that have died. */
  async collect(dryRun: boolean): Promise<Garbage[]> {
    const abandoned: Garbage[] = [];
    for (const entry of await readdir(this.#parent, { withFileTypes: true })) {
      if (!entry.isDirectory() || (await this.isAlive(entry.name))) continue;
      const path = join(this.#parent, entry.name);
      abandoned.push({ path, bytes: await bytesHeldBy(path) });
    }
    if (!dryRun) await Lease.sweep(this.#parent);
    return abandoned;
  }

  close(): Promise<void> {
    return this.#lease.close();
  }
}

/** Leaves out files that have another name too, since removing these frees nothing. */
async function bytesHeldBy(path: string): Promise<number> {
  const status = await lstat(path).catch(unless('ENOENT', 'EACCES'));
  if (!status?.isDirectory()) return status?.nlink === 1 ? allocatedBytes(status) : 0;
  let bytes = 0;
  for (const name of (await readdir(path).catch(unless('ENOENT', 'EACCES'))) ?? [])
    bytes += await bytesHeldBy(join(path, name));
  return bytes;
}
