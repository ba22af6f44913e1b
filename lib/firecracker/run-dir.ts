import { lstatSync, mkdirSync } from 'node:fs';
import { statfs } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { reporting } from '../base/diagnostics.js';
import { VmforkError } from '../base/errors.js';
import { identityOf } from '../base/file-identity.js';
import { Lease } from '../base/lease.js';
import { native } from '../base/native.js';
import type { Handle } from '../base/native-types.js';

/**
 * A private directory for sockets and vmstates. It belongs on tmpfs, since Firecracker fsyncs a vmstate inside
 * the pause. That is also where systemd's RemoveIPC clears away a user's files at a logout.
 */
export class RunDirectory {
  readonly #lease: Lease;
  #identity: string | undefined;
  /** Tells other hosts that a renewed directory has an owner, as the lease did for the first. */
  #lock: Promise<Handle<'lock'> | undefined> | undefined;

  private constructor(lease: Lease) {
    this.#lease = lease;
    this.#identity = identityOf(lease.dir);
  }

  /** Clears away the directories of hosts that have died. */
  static async open(base = process.env.VMFORK_RUN_DIR): Promise<RunDirectory> {
    const bases = base ? [base] : ['/dev/shm', process.env.XDG_RUNTIME_DIR ?? [], tmpdir()].flat();
    const dir = bases.map((each) => join(each, `vmfork-${process.geteuid?.()}`)).find(makePrivate);
    if (!dir) throw notPrivate(bases);
    await Lease.sweep(dir);
    return new RunDirectory(await Lease.create(dir));
  }

  /** Gives its path, after making it again if it was removed. */
  renew(): string {
    const { dir } = this.#lease;
    if (identityOf(dir) === this.#identity) return dir;
    if (!makePrivate(dirname(dir))) throw notPrivate([dirname(dirname(dir))]);
    mkdirSync(dir, { recursive: true, mode: 0o700 });
    this.#identity = identityOf(dir);
    this.#lock = this.#unlock()
      .then(() => native().tryLock(dir, false))
      .catch(reporting('locking the run directory'));
    return dir;
  }

  async close(): Promise<void> {
    await this.#lease.close().finally(() => this.#unlock());
  }

  async #unlock(): Promise<void> {
    const lock = await this.#lock;
    if (lock) native().drop(lock);
  }
}

export async function freeBytesIn(dir: string): Promise<number> {
  const { bavail, bsize } = await statfs(dir);
  return bavail * bsize;
}

function makePrivate(dir: string): boolean {
  try {
    // Recursive only so that another process may have made it just now.
    if (identityOf(dirname(dir))) mkdirSync(dir, { mode: 0o700, recursive: true });
    // Anyone can make a directory of this name first.
    const status = lstatSync(dir);
    return status.isDirectory() && status.uid === process.geteuid?.() && (status.mode & 0o077) === 0;
  } catch {
    return false;
  }
}

function notPrivate(bases: readonly string[]): VmforkError {
  const message = `No private directory could be made in ${bases.join(' or ')}. Set VMFORK_RUN_DIR to a writable one with free space, best on tmpfs.`;
  return new VmforkError('PERMISSION_DENIED', message);
}
