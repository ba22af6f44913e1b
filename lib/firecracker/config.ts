import type { ApiRequest } from '../base/api-connection.js';
import { VmforkError } from '../base/errors.js';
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

interface RawConfig {
  'machine-config': { mem_size_mib: number; vcpu_count: number; huge_pages?: string };
  drives?: { drive_id: string; path_on_host: string; is_read_only?: boolean; is_root_device?: boolean }[];
  pmem?: { id: string; path_on_host: string; read_only?: boolean; root_device?: boolean }[];
  vsock?: { uds_path: string } | null;
  'network-interfaces'?: unknown[];
  balloon?: unknown;
  'memory-hotplug'?: { total_size_mib: number } | null;
}

export const put = (path: string, body: object): ApiRequest => ({ method: 'PUT', path, body });

/** The requests that come before a VM's start. */
export function bootRequests(config: BootConfig, version: string): ApiRequest[] {
  const { kernel, initrd, bootArgs, memoryMiB, vcpus, drives = [], vsockPath, nic } = config;
  const requests = [
    put('/machine-config', { vcpu_count: vcpus, mem_size_mib: memoryMiB, track_dirty_pages: true }),
    put('/boot-source', { kernel_image_path: kernel, initrd_path: initrd, boot_args: bootArgs }),
    ...drives.map((drive) => driveRequest(drive, version)),
  ];
  if (vsockPath) requests.push(put('/vsock', { guest_cid: 3, uds_path: vsockPath }));
  if (nic) {
    requests.push(
      put('/network-interfaces/eth0', { iface_id: 'eth0', host_dev_name: nic.tap, guest_mac: nic.mac }),
    );
  }
  if (config.entropy) requests.push(put('/entropy', {}));
  if (config.balloon) {
    const reporting = isAtLeast(version, '1.14.0') && { free_page_reporting: true };
    requests.push(put('/balloon', { amount_mib: 0, deflate_on_oom: true, ...reporting }));
  }
  return requests;
}

function driveRequest({ id, kind, path, readOnly, root }: DriveConfig, version: string): ApiRequest {
  if (kind === 'block') {
    return put(`/drives/${id}`, {
      drive_id: id,
      path_on_host: path,
      is_root_device: root,
      is_read_only: readOnly,
    });
  }
  if (!isAtLeast(version, '1.14.0')) {
    const message = `A pmem drive needs Firecracker 1.14, and this is ${version}. Upgrade it, or use a block drive.`;
    throw new VmforkError('UNSUPPORTED_VERSION', message, { version });
  }
  return put(`/pmem/${id}`, { id, path_on_host: path, root_device: root, read_only: readOnly });
}

export function parseConfig(json: string): VmConfig {
  const raw: RawConfig = JSON.parse(json);
  const machine = raw['machine-config'];
  const drive = (kind: DriveKind, id: string, path: string, readOnly = false, root = false): DriveConfig => ({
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
