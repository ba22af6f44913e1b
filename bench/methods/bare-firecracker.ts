import { join } from 'node:path';
import { Duplex } from 'node:stream';
import type { Probe } from 'vmfork/testing';
import { ApiConnection, type ApiRequest, refusal } from '#lib/base/api-connection.js';
import { findFirecracker } from '#lib/firecracker/binary.js';
import { Cgroups } from '#lib/firecracker/cgroups.js';
import { OomKiller } from '#lib/firecracker/oom-killer.js';
import { FirecrackerProcess } from '#lib/firecracker/process.js';
import type { SpawnContext } from '#lib/firecracker/process-env.js';
import { RunDirectory } from '#lib/firecracker/run-dir.js';
import { Networks } from '#lib/network/index.js';
import { type Guest, printed, probeOf, startGuestProbe } from '../guest.js';
import { type Lab, scratch } from '../lab.js';

/** A Full snapshot of a large guest is slow on a disk. */
const requestTimeoutMs = 600_000;

export const put = (path: string, body: object): ApiRequest => ({ method: 'PUT', path, body });
export const setState = (state: string): ApiRequest => ({ method: 'PATCH', path: '/vm', body: { state } });
const drive = (id: string, path: string, readOnly: boolean): ApiRequest =>
  put(`/drives/${id}`, { drive_id: id, path_on_host: path, is_root_device: false, is_read_only: readOnly });

/** A Firecracker that is driven through its API directly. It is started as vmfork's are, to be fair to both. */
export class BareVm implements AsyncDisposable {
  readonly pid: number;
  readonly dir: string;
  readonly probe: Probe;
  readonly #console: Duplex;
  readonly #process: FirecrackerProcess;
  readonly #api: ApiConnection;

  constructor(process: FirecrackerProcess, api: ApiConnection) {
    this.pid = process.pid;
    this.dir = process.env.dir;
    this.#process = process;
    this.#api = api;
    void process.exited.then(() => api.close());
    this.#console = new Duplex({
      read() {},
      write: (chunk, _encoding, done) => process.writeInput(chunk).then(() => done()),
    });
    process.onOutput((chunk) => this.#console.push(chunk));
    this.probe = probeOf({ console: this.#console, exited: process.exited });
  }

  /** Pipelined, as vmfork's own calls are. */
  async call(...requests: ApiRequest[]): Promise<void> {
    for (const [index, reply] of (await this.#api.send(requests)).entries()) {
      if (reply.status >= 300) throw refusal(requests[index] as ApiRequest, reply);
    }
  }

  async boot(guest: Guest, memoryMiB: number, tracksDirtyPages: boolean, disk?: string): Promise<void> {
    const { kernel, initrd, bootArgs, root, startProbe } = guest;
    const machine = {
      vcpu_count: 1,
      mem_size_mib: memoryMiB + guest.reservedMiB,
      track_dirty_pages: tracksDirtyPages,
    };
    await this.call(
      put('/machine-config', machine),
      put('/boot-source', { kernel_image_path: kernel, initrd_path: initrd, boot_args: bootArgs }),
    );
    if (root?.kind === 'pmem')
      await this.call(put('/pmem/root', { id: 'root', path_on_host: root.path, read_only: true }));
    if (root?.kind === 'block') await this.call(drive('root', root.path, true));
    if (disk) await this.call(drive('disk', disk, false));
    if (startProbe) await this.call(put('/vsock', { guest_cid: 3, uds_path: 'v.sock' }));
    const ready = printed(this.#console, guest.ready);
    await this.call(put('/actions', { action_type: 'InstanceStart' }));
    await ready;
    await startGuestProbe(
      guest,
      { console: this.#console, vsockPath: join(this.dir, 'v.sock') },
      memoryMiB,
      disk !== undefined,
    );
  }

  load(
    vmstate: string,
    type: 'File' | 'Uffd',
    path: string,
    { tracksDirtyPages = false, parked = false } = {},
  ): Promise<void> {
    const backend = { backend_type: type, backend_path: path };
    const body = {
      snapshot_path: vmstate,
      mem_backend: backend,
      enable_diff_snapshots: tracksDirtyPages,
      resume_vm: !parked,
    };
    return this.call(put('/snapshot/load', body));
  }

  /** Gives the length of the pause. */
  async snapshot(type: 'Full' | 'Diff', vmstate: string, memory: string): Promise<number> {
    const create = put('/snapshot/create', {
      snapshot_type: type,
      snapshot_path: vmstate,
      mem_file_path: memory,
    });
    const start = performance.now();
    await this.call(setState('Paused'), create, setState('Resumed'));
    return performance.now() - start;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.#process.kill();
  }
}

/** Starts bare Firecrackers, and kills all that are left when it closes. */
export class BareHost implements AsyncDisposable {
  readonly dir: string;
  readonly #context: SpawnContext;
  readonly #removeDir: AsyncDisposable;
  readonly #processes = new Set<FirecrackerProcess>();
  readonly #idle: BareVm[] = [];

  private constructor(context: SpawnContext, removeDir: AsyncDisposable) {
    this.dir = context.scratchDir;
    this.#context = context;
    this.#removeDir = removeDir;
  }

  static async open(lab: Lab, parent: string = lab.dir): Promise<BareHost> {
    const [binary, dir] = await Promise.all([findFirecracker(lab.firecracker), scratch(parent)]);
    const unused = { networks: new Networks(), cgroups: new Cgroups(), jailer: undefined };
    const [runDir, oomKiller] = [await RunDirectory.open(dir.path), await OomKiller.open()];
    return new BareHost(
      { binary, runDir, scratchDir: dir.path, oomKiller, requestTimeoutMs, ...unused },
      dir,
    );
  }

  async warm(count: number): Promise<void> {
    while (this.#idle.length < count) this.#idle.push(await this.#start());
  }

  async take(): Promise<BareVm> {
    return this.#idle.shift() ?? this.#start();
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await Promise.all([...this.#processes].map((process) => process.kill()));
    await this.#context.runDir.close();
    await this.#removeDir[Symbol.asyncDispose]();
  }

  async #start(): Promise<BareVm> {
    const process = await FirecrackerProcess.start(this.#context, { outside: {} });
    this.#processes.add(process);
    process.exited.then(() => this.#processes.delete(process));
    return new BareVm(process, ApiConnection.open(join(process.env.dir, 'api.sock'), requestTimeoutMs));
  }
}
