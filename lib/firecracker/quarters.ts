import { chmodSync, chownSync, linkSync, mkdirSync, symlinkSync, writeFileSync } from 'node:fs';
import { rm } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { VmforkError } from '../base/errors.js';
import { newId } from '../base/ids.js';
import type { Namespace, NetworkOptions, Networks } from '../network/index.js';
import type { FirecrackerBinary } from './binary.js';
import type { Cgroup, Cgroups, Limits } from './cgroups.js';
import { fastDirInJail, type Jail, type Jailer } from './jail.js';
import type { SharedPath } from './vmm.js';

/** What must be known of a VM before its process starts. */
export interface ProcessSpec {
  network?: NetworkOptions;
  limits?: Limits;
  /** Read-only files from outside the store, by the relative name under which Firecracker opens them. */
  outside: Readonly<Record<string, string>>;
}

/** What all processes of one host share. */
export interface Grounds {
  binary: FirecrackerBinary;
  /** Private, and on tmpfs where there is one. */
  runDir: string;
  /** Private, and on the store's file system. */
  scratchDir: string;
  networks: Networks;
  cgroups: Cgroups;
  jailer: Jailer | undefined;
}

const maxDescriptors = '2048';

export function memoryLimitError(cause?: unknown): VmforkError {
  return new VmforkError('RESOURCE_LIMIT', 'The VM passed its memory limit. Raise limits.memoryMiB.', {
    cause,
  });
}

/**
 * The surroundings of one Firecracker: its directory, jail, network namespace and cgroup. A vmstate records
 * paths as they were given, so every one is relative to this directory, and each clone finds its own files.
 * Calls that a fork waits for are synchronous: on tmpfs they take less time than a trip to the thread pool.
 */
export class Quarters {
  /** Firecracker's working directory. */
  dir: string;
  launchArguments: string[] = [];
  readonly #id = newId('fc');
  readonly #grounds: Grounds;
  readonly #fastDir: string;
  #jail: Jail | undefined;
  #namespace: Namespace | undefined;
  #cgroup: Cgroup | undefined;

  private constructor(grounds: Grounds) {
    this.#grounds = grounds;
    this.dir = this.#fastDir = join(grounds.runDir, this.#id);
  }

  static async prepare(grounds: Grounds, spec: ProcessSpec): Promise<Quarters> {
    const quarters = new Quarters(grounds);
    try {
      await quarters.#prepare(spec);
      return quarters;
    } catch (error) {
      await quarters.close();
      throw error;
    }
  }

  /** The user that Firecracker runs as, if that is not us. */
  get owner(): { uid: number; gid: number } | undefined {
    return this.#jail?.owner;
  }

  /** A jail has had these since it was made. */
  expose(outside: ProcessSpec['outside']): void {
    if (this.#jail) return;
    for (const [name, path] of Object.entries(outside)) this.share(name, path, 'read');
  }

  /** Makes a file of the store's scratch directory appear under a relative name. */
  share(name: string, path: string, access: 'read' | 'write'): void {
    const link = join(this.dir, name);
    if (name.includes('/')) mkdirSync(dirname(link), { recursive: true });
    if (!this.#jail) return void symlinkSync(path, link);
    // The store's directory keeps other users away from it.
    if (access === 'read') chmodSync(path, 0o444);
    else chownSync(path, this.#jail.owner.uid, this.#jail.owner.gid);
    linkSync(path, link);
  }

  newFile(name: string, onDisk: boolean, bytes: Uint8Array | string = ''): SharedPath {
    if (onDisk && this.#jail) {
      const message = `A jailed VM forks by copy through ${this.#grounds.runDir}, which has too little room. Enlarge it, or use lazy memory.`;
      throw new VmforkError('DISK_FULL', message);
    }
    const ours = onDisk ? join(this.#grounds.scratchDir, `${this.#id}-${name}`) : join(this.#fastDir, name);
    // A drive of somebody else's VM may have a link of this name.
    writeFileSync(ours, bytes, { mode: 0o600, flag: 'wx' });
    if (!this.#jail) return { ours, theirs: onDisk ? ours : name };
    // The directory stays ours, so that a jailed process cannot swap the file for a link.
    chownSync(ours, this.#jail.owner.uid, this.#jail.owner.gid);
    return { ours, theirs: join(fastDirInJail, name) };
  }

  async whyKilled(): Promise<Error | undefined> {
    return (await this.#cgroup?.wasOutOfMemory()) ? memoryLimitError() : undefined;
  }

  /** For after the process has ended. What cannot be removed now goes with the host's directories. */
  async close(): Promise<void> {
    await Promise.allSettled([
      rm(this.#fastDir, { recursive: true, force: true }),
      this.#jail?.close(),
      this.#namespace?.close(),
      this.#cgroup?.close(),
    ]);
  }

  async #prepare({ network, limits, outside }: ProcessSpec): Promise<void> {
    const { binary, jailer, networks, cgroups } = this.#grounds;
    mkdirSync(this.#fastDir, { mode: 0o711 });
    this.#jail = await jailer?.build(this.#id, this.#fastDir, outside);
    this.dir = this.#jail?.root ?? this.dir;
    this.#namespace = network && (await networks.create(network, { tapOwner: this.owner }));
    this.#cgroup = limits && (await cgroups.create(limits));
    // The log must stay off standard output, which is the guest's console. A jail has nowhere else for it.
    const logging = this.#jail ? ['--level', 'Off'] : ['--log-path', '/dev/stderr', '--level', 'Warn'];
    this.launchArguments = [
      ...(this.#namespace ? ['--netns', this.#namespace.path] : []),
      ...(this.#cgroup?.procsFiles.flatMap((file) => ['--cgroup', file]) ?? []),
      ...['--files', maxDescriptors, '--chdir', this.dir],
      ...(this.#jail?.launchArguments ?? ['--', binary.path]),
      ...['--api-sock', 'api.sock', ...logging],
    ];
  }
}
