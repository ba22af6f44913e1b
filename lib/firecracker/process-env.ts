import { chmodSync, chownSync, closeSync, linkSync, mkdirSync, openSync, symlinkSync } from 'node:fs';
import { rm } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { attemptAll, report } from '../base/diagnostics.js';
import { VmforkError } from '../base/errors.js';
import { identityOf } from '../base/file-identity.js';
import { newId } from '../base/ids.js';
import type { Namespace, NetworkOptions, Networks } from '../network/index.js';
import type { FirecrackerBinary } from './binary.js';
import type { Cgroup, Cgroups, Limits } from './cgroups.js';
import { fastDirInJail, type Jail, type Jailer } from './jail.js';
import { type OomKiller, oomScores } from './oom-killer.js';
import type { RunDirectory } from './run-dir.js';
import { createIn, fullAt, type SharedPath, temporary } from './shared-path.js';

/** What must be known of a VM before its process starts. */
export interface ProcessSpec {
  network?: NetworkOptions;
  limits?: Limits;
  /** Read-only files from outside the store, by the relative name under which Firecracker opens them. */
  outside: Readonly<Record<string, string>>;
}

/** What all processes of one host share. */
export interface SpawnContext {
  binary: FirecrackerBinary;
  runDir: RunDirectory;
  /** Private, and on the store's file system. */
  scratchDir: string;
  networks: Networks;
  cgroups: Cgroups;
  jailer: Jailer | undefined;
  oomKiller: OomKiller;
  requestTimeoutMs: number;
}

const maxDescriptors = '2048';
/** O_PATH, which is the only way to open a socket's file. */
const pathOnly = 0o10000000;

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
export class ProcessEnv {
  readonly #id = newId('fc');
  readonly #context: SpawnContext;
  /** Its part of the run directory. */
  readonly #fastDir: string;
  #fastDirIdentity: string | undefined;
  #launchArguments: readonly string[] = [];
  #jail: Jail | undefined;
  /** The files that were bound into the jail, by path. */
  #bound: [path: string, identity: string | undefined][] = [];
  #namespace: Namespace | undefined;
  #cgroup: Cgroup | undefined;
  readonly #sockets = new Map<string, number>();
  #oomKillsBefore: number | undefined;
  #isClosed = false;

  private constructor(context: SpawnContext) {
    this.#context = context;
    this.#fastDir = join(context.runDir.renew(), this.#id);
  }

  static async prepare(context: SpawnContext, spec: ProcessSpec): Promise<ProcessEnv> {
    const env = new ProcessEnv(context);
    try {
      await env.#prepare(spec);
      return env;
    } catch (error) {
      await env.close();
      throw error;
    }
  }

  /** Firecracker's working directory. */
  get dir(): string {
    return this.#jail?.root ?? this.#fastDir;
  }

  get launchArguments(): readonly string[] {
    return this.#launchArguments;
  }

  get namespace(): Namespace | undefined {
    return this.#namespace;
  }

  /** The user that Firecracker runs as, if that is not us. */
  get owner(): { uid: number; gid: number } | undefined {
    return this.#jail?.owner;
  }

  /** Whether its directory was removed, or a file in its jail replaced, while it waited for a VM. */
  get isStale(): boolean {
    return this.#hasLostFastDir || this.#bound.some(([path, identity]) => identityOf(path) !== identity);
  }

  /** For when the process is given a VM. A jail has had the files since it was made. */
  assign(outside: ProcessSpec['outside']): void {
    this.#oomKillsBefore = this.#context.oomKiller.recentCount();
    if (this.#jail) return;
    for (const [name, path] of Object.entries(outside)) this.share(name, path, 'read');
  }

  /** Makes a file of the store's scratch directory appear under a relative name. */
  share(name: string, path: string, access: 'read' | 'write'): void {
    const link = join(this.dir, name);
    try {
      if (name.includes('/')) mkdirSync(dirname(link), { recursive: true });
      if (!this.#jail) return void symlinkSync(path, link);
      // The store's directory keeps other users away from it.
      if (access === 'read') chmodSync(path, 0o444);
      else chownSync(path, this.#jail.owner.uid, this.#jail.owner.gid);
      linkSync(path, link);
    } catch (error) {
      throw fullAt(this.dir, error);
    }
  }

  /** Makes an empty file in the jail, and gives its path as Firecracker sees it. */
  newMountPoint(name: string): string {
    const path = join(this.dir, name);
    try {
      mkdirSync(dirname(path), { recursive: true });
      closeSync(openSync(path, 'wx'));
    } catch (error) {
      throw fullAt(this.dir, error);
    }
    return join('/', name);
  }

  newFile(name: string, onDisk: boolean, bytes?: Uint8Array): SharedPath {
    const jail = this.#jail;
    // A jail's mount of a directory that was removed cannot be renewed.
    const inScratch = onDisk || (jail && this.#hasLostFastDir);
    const ours = inScratch
      ? createIn(this.#context.scratchDir, `${this.#id}-${name}`, bytes)
      : createIn(this.#renewFastDir(), name, bytes);
    if (!jail) return temporary(ours, ours);
    // Either directory stays ours, so that a jailed process cannot swap the file for a link.
    chownSync(ours, jail.owner.uid, jail.owner.gid);
    if (!inScratch) return temporary(ours, join(fastDirInJail, name));
    this.share(name, ours, 'write');
    return temporary(ours, name, join(jail.root, name));
  }

  /** Keeps a socket that Firecracker has made within reach, even if its directory is removed. */
  holdSocket(name: string): void {
    if (!this.#jail) this.#sockets.set(name, openSync(join(this.dir, name), pathOnly));
  }

  resolve(name: string): string {
    try {
      if (this.#sockets.size > 0) this.#renewFastDir();
    } catch (error) {
      report('renewing the run directory', error);
    }
    return join(this.dir, name);
  }

  /** The cause of a SIGKILL, if it was a lack of memory. */
  async whyKilled(wasKilledByOthers: boolean): Promise<Error | undefined> {
    const wasChosen = wasKilledByOthers && this.#context.oomKiller.claim(this.#oomKillsBefore);
    if (await this.#cgroup?.wasOutOfMemory()) return memoryLimitError();
    if (!wasChosen) return undefined;
    const message =
      'The kernel killed this VM because the host, or the cgroup of this process, ran out of memory. Run fewer VMs at once, or give them more memory.';
    return new VmforkError('RESOURCE_LIMIT', message);
  }

  /** For after the process has ended. What cannot be removed now goes with the host's directories. */
  close(): Promise<void> {
    this.#isClosed = true;
    for (const fd of this.#sockets.values()) closeSync(fd);
    this.#sockets.clear();
    return attemptAll('clearing up after Firecracker', [
      rm(this.#fastDir, { recursive: true, force: true }),
      this.#jail?.close(),
      this.#namespace?.close(),
      this.#cgroup?.close(),
    ]);
  }

  get #hasLostFastDir(): boolean {
    return identityOf(this.#fastDir) !== this.#fastDirIdentity;
  }

  #renewFastDir(): string {
    if (this.#isClosed || !this.#hasLostFastDir) return this.#fastDir;
    this.#context.runDir.renew();
    mkdirSync(this.#fastDir, { recursive: true, mode: 0o711 });
    for (const [name, fd] of this.#sockets)
      symlinkSync(`/proc/${process.pid}/fd/${fd}`, join(this.#fastDir, name));
    this.#fastDirIdentity = identityOf(this.#fastDir);
    return this.#fastDir;
  }

  async #prepare({ network, limits, outside }: ProcessSpec): Promise<void> {
    const { binary, jailer, networks, cgroups } = this.#context;
    mkdirSync(this.#fastDir, { mode: 0o711 });
    this.#fastDirIdentity = identityOf(this.#fastDir);
    if (jailer) this.#bound = Object.values(outside).map((path) => [path, identityOf(path)]);
    this.#jail = await jailer?.build(this.#id, this.#fastDir, outside);
    this.#namespace = network && (await networks.create(network, { tapOwner: this.owner }));
    this.#cgroup = limits && (await cgroups.create(limits));
    // The log must stay off standard output, which is the guest's console. A jail has nowhere else for it.
    const logging = this.#jail ? ['--level', 'Off'] : ['--log-path', '/dev/stderr', '--level', 'Warn'];
    this.#launchArguments = [
      ...(this.#namespace ? ['--netns', this.#namespace.path] : []),
      ...(this.#cgroup?.procsFiles.flatMap((file) => ['--cgroup', file]) ?? []),
      ...['--oom-score', `${oomScores.vm}`, '--files', maxDescriptors, '--chdir', this.dir],
      ...(this.#jail?.launchArguments ?? ['--', binary.path]),
      ...['--api-sock', 'api.sock', ...logging],
    ];
  }
}
