import { isAbsolute } from 'node:path';
import { checkBoolean, checkChoice, checkInteger, checkText } from '../base/arguments.js';
import { VmforkError } from '../base/errors.js';
import { checkDriveId, type DriveSpec, fileNameOf } from '../disks/index.js';
import { checkLimits, type Limits } from '../firecracker/cgroups.js';
import type { VmConfig } from '../firecracker/config.js';
import { checkNetworkOptions, type NetworkOptions } from '../network/index.js';
import type { Json, Metadata } from '../store/index.js';

/** What a snapshot says of its VM, beside the vmstate that only Firecracker can read. It is stored as JSON. */
export interface VmSpec {
  memoryMiB: number;
  vcpus: number;
  drives: DriveSpec[];
  /** The path of the vsock socket in the vmstate. */
  vsock?: string;
  /** Whether the guest can give memory back, as through a balloon. */
  discards: boolean;
  network?: NetworkOptions;
  limits?: Limits;
  /** For layers above this one, which get it back with each restore. */
  labels: Metadata;
}

export const vsockName = 'v.sock';
export const maxMemoryMiB = 2 ** 20;
export const maxVcpus = 32;

export function toJson(spec: VmSpec): Json {
  return JSON.parse(JSON.stringify(spec));
}

/** An archive can hold anything here, and some of it becomes paths. */
export function fromJson(json: Json): VmSpec {
  try {
    const { memoryMiB, vcpus, drives, vsock, discards, network, limits, labels } = json as unknown as VmSpec;
    return {
      memoryMiB: checkInteger('memoryMiB', memoryMiB, 1, maxMemoryMiB),
      vcpus: checkInteger('vcpus', vcpus, 1, maxVcpus),
      drives: drives.map(({ id, kind, readOnly, recordedAs }) => ({
        id: checkDriveId(id),
        kind: checkChoice('kind', kind, ['block', 'pmem']),
        readOnly: checkBoolean('readOnly', readOnly),
        recordedAs: recordedAs === undefined ? undefined : checkRecordedPath(recordedAs),
      })),
      vsock: vsock === undefined ? undefined : checkText('vsock', vsock),
      discards: checkBoolean('discards', discards),
      network: network && checkNetworkOptions(network),
      limits: limits && checkLimits(limits),
      labels: { ...labels },
    };
  } catch (cause) {
    const message = `The snapshot's description of its VM is not valid. Export it again with vmfork. ${(cause as Error).message}`;
    throw new VmforkError('INVALID_FILE', message, { cause });
  }
}

/** Describes a VM that somebody else configured, or says why it cannot be cloned. */
export function fromConfig({
  memoryMiB,
  vcpus,
  drives,
  vsockPath,
  hasNic,
  discards,
  hugePages,
}: VmConfig): VmSpec {
  if (hasNic) {
    const message =
      'This VM has a network device of its own, and two VMs cannot share a tap. Boot it through vmfork with the network option, or without the device.';
    throw new VmforkError('UNSUPPORTED', message);
  }
  if (hugePages) throw new VmforkError('UNSUPPORTED', 'This VM uses huge pages. Boot it without them.');
  const shared = drives.find(({ kind, readOnly, path }) => kind === 'pmem' && !readOnly && isAbsolute(path));
  if (shared) {
    const message = `Its clones would all write to ${shared.path}, since a pmem device cannot be given another file. Make it read-only, or give Firecracker a relative path.`;
    throw new VmforkError('WRITABLE_DRIVE', message, { path: shared.path });
  }
  return {
    memoryMiB,
    vcpus,
    drives: drives.map(({ id, kind, readOnly, path }) => ({
      id: checkDriveId(id),
      kind,
      readOnly,
      recordedAs: path === fileNameOf({ id, kind }) ? undefined : checkRecordedPath(path),
    })),
    vsock: vsockPath,
    discards,
    labels: {},
  };
}

function checkRecordedPath(path: unknown): string {
  if (typeof path === 'string' && path !== '' && !path.split('/').includes('..')) return path;
  const message = `A drive at ${JSON.stringify(path)} cannot be cloned. Give Firecracker a file, by a path without "..".`;
  throw new VmforkError('UNSUPPORTED', message, { path });
}
