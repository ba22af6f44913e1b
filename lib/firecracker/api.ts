import { type ApiConnection, type ApiReply, type ApiRequest, refusal } from '../base/api-connection.js';
import { hasCode, VmforkError } from '../base/errors.js';
import { optional } from '../base/waiting.js';
import { checkVmstateReply, vmstateRequest } from '../memory/vmstate.js';
import { isAtLeast } from './binary.js';

export type DriveKind = 'block' | 'pmem';

export interface DriveConfig {
  id: string;
  kind: DriveKind;
  path: string;
  readOnly: boolean;
  root: boolean;
}

export interface BootConfig {
  kernel: string;
  initrd?: string;
  bootArgs?: string;
  memoryMiB: number;
  vcpus: number;
  drives?: readonly DriveConfig[];
  vsockPath?: string;
  nic?: { tap: string; mac: string };
  balloon?: boolean;
  entropy?: boolean;
}

export interface LoadConfig {
  vmstate: string;
  backend: { type: 'Uffd' | 'File'; path: string };
  trackDirtyPages: boolean;
  /** `parked` holds only the vCPUs, and not the devices, which spares a request before `resume`. */
  state: 'running' | 'parked' | 'paused';
  /** Replaces the path in the vmstate. */
  vsockPath?: string;
}

/** What a running or loaded VM is made of. */
export interface VmConfig {
  memoryMiB: number;
  /** The length of its memory file, which includes memory that can be plugged in. */
  fileBytes: number;
  vcpus: number;
  drives: DriveConfig[];
  vsockPath: string | undefined;
  hasNic: boolean;
  /** Whether a device can take memory away: a balloon, or memory hotplug. */
  discards: boolean;
  hugePages: boolean;
}

/** The vmstate alone, or with a memory file. */
export type SnapshotConfig = { vmstate: string } | { vmstate: string; memory: string; type: 'Full' | 'Diff' };

interface RawConfig {
  'machine-config': { mem_size_mib: number; vcpu_count: number; huge_pages?: string };
  drives?: { drive_id: string; path_on_host: string; is_read_only?: boolean; is_root_device?: boolean }[];
  pmem?: { id: string; path_on_host: string; read_only?: boolean; root_device?: boolean }[];
  vsock?: { uds_path: string } | null;
  'network-interfaces'?: unknown[];
  balloon?: unknown;
  'memory-hotplug'?: { total_size_mib: number } | null;
}

const put = (path: string, body: object): ApiRequest => ({ method: 'PUT', path, body });
const setState = (state: string): ApiRequest => ({ method: 'PATCH', path: '/vm', body: { state } });

/** Firecracker's API, with the differences between its releases. */
export class FirecrackerApi {
  readonly version: string;
  readonly #connection: ApiConnection;
  readonly #explainExit: () => Promise<Error>;

  /** `explainExit` is asked when the connection ends under a request. */
  constructor(connection: ApiConnection, version: string, explainExit: () => Promise<Error>) {
    this.version = version;
    this.#connection = connection;
    this.#explainExit = explainExit;
  }

  get canMoveVsock(): boolean {
    return isAtLeast(this.version, '1.16.0');
  }

  /** Earlier releases map new memory over what a balloon discards, and no write to that can be tracked. */
  get reportsDiscards(): boolean {
    return isAtLeast(this.version, '1.11.0');
  }

  /** These releases leave vsock dead after a pause in which no snapshot was asked for. */
  get pauseNeedsSnapshot(): boolean {
    return /^1\.16\.[01]\b/.test(this.version);
  }

  /** These releases misplace pages when memory has several slots, as it does above 3 GiB. */
  writesSoundDiffs(memoryMiB: number): boolean {
    return memoryMiB <= 3072 || !/^1\.14\.[01]\b/.test(this.version);
  }

  async boot(config: BootConfig): Promise<void> {
    await this.#call(...this.#configuration(config));
    await this.#call(put('/actions', { action_type: 'InstanceStart' }));
  }

  async load({ vmstate, backend, trackDirtyPages, state, vsockPath }: LoadConfig): Promise<void> {
    const tracking = isAtLeast(this.version, '1.13.0') ? 'track_dirty_pages' : 'enable_diff_snapshots';
    const load = put('/snapshot/load', {
      snapshot_path: vmstate,
      mem_backend: { backend_type: backend.type, backend_path: backend.path },
      [tracking]: trackDirtyPages,
      resume_vm: state === 'running',
      ...(vsockPath && { vsock_override: { uds_path: vsockPath } }),
    });
    // A failed load ends Firecracker, and a request behind it would make it panic before it replies.
    await this.#call(load);
    if (state === 'paused') await this.pause();
  }

  async pause(): Promise<void> {
    await this.#call(setState('Paused'));
  }

  async resume(): Promise<void> {
    await this.#call(setState('Resumed'));
  }

  /** Sends both requests at once, to spare the guest a round trip. A paused VM may be paused again. */
  async pauseAndSnapshot(config: SnapshotConfig): Promise<void> {
    if ('memory' in config) {
      const body = {
        snapshot_type: config.type,
        snapshot_path: config.vmstate,
        mem_file_path: config.memory,
      };
      await this.#call(setState('Paused'), put('/snapshot/create', body));
      return;
    }
    const request = vmstateRequest(config.vmstate);
    await this.#exchange([setState('Paused'), request], (sent, reply) =>
      sent === request ? checkVmstateReply(sent, reply) : expectSuccess(sent, reply),
    );
  }

  async replaceDrive(id: string, path: string): Promise<void> {
    await this.#call({ method: 'PATCH', path: `/drives/${id}`, body: { drive_id: id, path_on_host: path } });
  }

  async state(): Promise<'Not started' | 'Running' | 'Paused'> {
    return JSON.parse(await this.#call({ method: 'GET', path: '/' })).state;
  }

  async config(): Promise<VmConfig> {
    const raw: RawConfig = JSON.parse(await this.#call({ method: 'GET', path: '/vm/config' }));
    const machine = raw['machine-config'];
    const drive = (
      kind: DriveKind,
      id: string,
      path: string,
      readOnly = false,
      root = false,
    ): DriveConfig => ({
      id,
      kind,
      path,
      readOnly,
      root,
    });
    return {
      memoryMiB: machine.mem_size_mib,
      fileBytes: (machine.mem_size_mib + (raw['memory-hotplug']?.total_size_mib ?? 0)) * 2 ** 20,
      vcpus: machine.vcpu_count,
      drives: [
        ...(raw.drives ?? []).map((d) =>
          drive('block', d.drive_id, d.path_on_host, d.is_read_only, d.is_root_device),
        ),
        ...(raw.pmem ?? []).map((d) => drive('pmem', d.id, d.path_on_host, d.read_only, d.root_device)),
      ],
      vsockPath: raw.vsock?.uds_path,
      hasNic: (raw['network-interfaces'] ?? []).length > 0,
      discards: Boolean(raw.balloon || raw['memory-hotplug']),
      hugePages: machine.huge_pages === '2M',
    };
  }

  close(): void {
    this.#connection.close();
  }

  #configuration(config: BootConfig): ApiRequest[] {
    const { kernel, initrd, bootArgs, memoryMiB, vcpus, drives = [], vsockPath, nic } = config;
    const requests = [
      put('/machine-config', { vcpu_count: vcpus, mem_size_mib: memoryMiB, track_dirty_pages: true }),
      put('/boot-source', { kernel_image_path: kernel, initrd_path: initrd, boot_args: bootArgs }),
      ...drives.map((drive) => this.#driveRequest(drive)),
    ];
    if (vsockPath) requests.push(put('/vsock', { guest_cid: 3, uds_path: vsockPath }));
    if (nic) {
      requests.push(
        put('/network-interfaces/eth0', { iface_id: 'eth0', host_dev_name: nic.tap, guest_mac: nic.mac }),
      );
    }
    if (config.entropy) requests.push(put('/entropy', {}));
    if (config.balloon) {
      const reporting = isAtLeast(this.version, '1.14.0') && { free_page_reporting: true };
      requests.push(put('/balloon', { amount_mib: 0, deflate_on_oom: true, ...reporting }));
    }
    return requests;
  }

  #driveRequest({ id, kind, path, readOnly, root }: DriveConfig): ApiRequest {
    if (kind === 'block') {
      return put(`/drives/${id}`, {
        drive_id: id,
        path_on_host: path,
        is_root_device: root,
        is_read_only: readOnly,
      });
    }
    if (!isAtLeast(this.version, '1.14.0')) {
      const message = `A pmem drive needs Firecracker 1.14, and this is ${this.version}. Upgrade it, or use a block drive.`;
      throw new VmforkError('UNSUPPORTED_VERSION', message, { version: this.version });
    }
    return put(`/pmem/${id}`, { id, path_on_host: path, root_device: root, read_only: readOnly });
  }

  #call(...requests: ApiRequest[]): Promise<string> {
    return this.#exchange(requests, expectSuccess);
  }

  /** Gives the last reply's body, or the first failure. Either way Firecracker has finished with them all. */
  async #exchange(
    requests: ApiRequest[],
    check: (sent: ApiRequest, reply: ApiReply) => void,
  ): Promise<string> {
    const replies = await Promise.allSettled(this.#connection.sendAll(requests).map(optional));
    let body = '';
    for (const [index, reply] of replies.entries()) {
      if (reply.status === 'rejected') {
        throw hasCode(reply.reason, 'FIRECRACKER_EXITED') ? await this.#explainExit() : reply.reason;
      }
      check(requests[index] as ApiRequest, reply.value);
      body = reply.value.body;
    }
    return body;
  }
}

function expectSuccess(request: ApiRequest, reply: ApiReply): void {
  if (reply.status < 300) return;
  const cause = refusal(request, reply);
  if (cause.code !== 'FIRECRACKER_API') throw cause;
  if (/creating KVM object/.test(cause.message)) {
    const message = `Firecracker cannot open /dev/kvm. Use a host with virtualisation, and give this user access (sudo setfacl -m u:$USER:rw /dev/kvm). ${cause.message}`;
    throw new VmforkError('KVM_UNAVAILABLE', message, { cause });
  }
  if (/Failed to UFFD object/.test(cause.message)) {
    const message = `Firecracker may not use userfaultfd. Give this user access (sudo setfacl -m u:$USER:rw /dev/userfaultfd), or use memory 'mapped'. ${cause.message}`;
    throw new VmforkError('USERFAULTFD_UNAVAILABLE', message, { cause });
  }
  throw cause;
}
