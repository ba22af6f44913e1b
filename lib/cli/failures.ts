import { constants } from 'node:os';
import { inspect } from 'node:util';
import { toVmforkError, VmforkError, type VmforkErrorCode } from '../base/errors.js';
import { withFlagNames } from './flag-names.js';
import type { Output } from './output.js';

export const exitCodes = {
  failed: 1,
  usage: 2,
  notFound: 3,
  conflict: 4,
  host: 5,
  resources: 6,
  damaged: 7,
  timeout: 8,
  /** `exec` leaves the low codes to its guest's command. */
  exec: 125,
} as const;

const kinds: Partial<Record<keyof typeof exitCodes, readonly VmforkErrorCode[]>> = {
  notFound: ['NOT_FOUND', 'FILE_NOT_FOUND'],
  conflict: ['ALREADY_EXISTS', 'INVALID_STATE', 'INCOMPATIBLE'],
  host: [
    'FIRECRACKER_NOT_FOUND',
    'KVM_UNAVAILABLE',
    'LIVE_UNAVAILABLE',
    'NOT_BUILT',
    'PERMISSION_DENIED',
    'TOOL_MISSING',
    'UNSUPPORTED',
    'UNSUPPORTED_PLATFORM',
    'UNSUPPORTED_VERSION',
    'USERFAULTFD_UNAVAILABLE',
  ],
  resources: ['DISK_FULL', 'RESOURCE_LIMIT'],
  damaged: ['DRIVE_CHANGED', 'INVALID_FILE', 'LAYER_DAMAGED', 'STORE_DAMAGED'],
  timeout: ['TIMEOUT'],
};

/** An error as a command prints it. A wrong argument has the code USAGE. */
export interface Failure {
  code: VmforkErrorCode | 'USAGE';
  message: string;
}

export function toFailure(error: unknown): Failure {
  const known = toVmforkError(error);
  return { code: known instanceof VmforkError ? known.code : 'USAGE', message: withFlagNames(known.message) };
}

export function exitCodeFor(error: unknown): number {
  const { code } = toFailure(error);
  if (code === 'USAGE') return exitCodes.usage;
  const [kind = 'failed'] = Object.entries(kinds).find(([, codes]) => codes.includes(code)) ?? [];
  return exitCodes[kind as keyof typeof exitCodes];
}

export function exitCodeForSignal(name: NodeJS.Signals): number {
  return 128 + constants.signals[name];
}

export function reportFailure(output: Output, error: unknown, subject?: string): void {
  const failure = toFailure(error);
  const code = failure.code === 'USAGE' ? '' : ` [${failure.code}]`;
  const text = `vmfork: ${subject === undefined ? '' : `${subject}: `}${failure.message}${code}`;
  output.note(output.isJson ? JSON.stringify({ error: { ...failure, subject } }) : text);
  if (process.env.VMFORK_DEBUG) output.note(inspect(error));
}
