// Errors as they cross the daemon's socket.
import { flattenError, VmforkError, type VmforkErrorCode } from '../../base/errors.js';

export interface Failure {
  error: { code: string; message: string; details?: Record<string, unknown> };
}

const invalidArgument = 'INVALID_ARGUMENT';

const statuses: Readonly<Record<number, readonly (VmforkErrorCode | typeof invalidArgument)[]>> = {
  400: [invalidArgument, 'INVALID_FILE'],
  403: ['PERMISSION_DENIED'],
  404: ['NOT_FOUND', 'FILE_NOT_FOUND'],
  409: ['INVALID_STATE', 'ALREADY_EXISTS', 'INCOMPATIBLE', 'DRIVE_CHANGED', 'WRITABLE_DRIVE', 'ABORTED'],
  422: [
    'UNSUPPORTED',
    'UNSUPPORTED_VERSION',
    'LIVE_UNAVAILABLE',
    'SHARING_UNAVAILABLE',
    'COMMAND_FAILED',
    'HOOK_FAILED',
  ],
  429: ['RESOURCE_LIMIT'],
  502: ['REMOTE_FAILED'],
  503: ['CLOSED'],
  504: ['TIMEOUT'],
  507: ['DISK_FULL'],
};

export function toFailure(error: unknown): Failure {
  const { message, facts } = flattenError(error);
  const { code = invalidArgument, ...details } =
    error instanceof TypeError || error instanceof RangeError ? {} : facts;
  return { error: { code: String(code), message, ...(Object.keys(details).length > 0 && { details }) } };
}

export function fromFailure({ error: { code, message, details } }: Failure): Error {
  return code === invalidArgument
    ? new TypeError(message)
    : new VmforkError(code as VmforkErrorCode, message, details);
}

export function statusOf({ error: { code, details } }: Failure): number {
  // Waiting mends neither a limit on a command's output, nor what a guest's own system call has refused.
  if (
    code === 'RESOURCE_LIMIT' &&
    (details?.maxBytes ?? details?.maxPaths ?? details?.systemCode) !== undefined
  )
    return 422;
  if (code === 'SYSTEM_ERROR' && details?.systemCode !== undefined) return 422;
  return Number(Object.entries(statuses).find(([, codes]) => codes.includes(code as never))?.[0] ?? 500);
}

export function otherVersion(client: string, daemon: { version: string; pid: number | string }): VmforkError {
  const message = `This is vmfork ${client}, and the store's daemon is ${daemon.version}. Run "kill ${daemon.pid}", which suspends its VMs, and then "vmfork start --all".`;
  return new VmforkError('UNSUPPORTED_VERSION', message);
}
