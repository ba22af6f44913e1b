/** Stable codes; docs/errors.md gives the cause and remedy of each. */
export type VmforkErrorCode =
  | 'ABORTED'
  | 'CLOSED'
  | 'TIMEOUT'
  | 'INVALID_STATE'
  | 'NOT_FOUND'
  | 'ALREADY_EXISTS'
  | 'UNSUPPORTED'
  | 'UNSUPPORTED_PLATFORM'
  | 'UNSUPPORTED_VERSION'
  | 'NOT_BUILT'
  | 'TOOL_MISSING'
  | 'TOOL_FAILED'
  | 'DOWNLOAD_FAILED'
  | 'REMOTE_FAILED'
  | 'FIRECRACKER_NOT_FOUND'
  | 'FIRECRACKER_API'
  | 'FIRECRACKER_EXITED'
  | 'KVM_UNAVAILABLE'
  | 'USERFAULTFD_UNAVAILABLE'
  | 'LIVE_UNAVAILABLE'
  | 'SHARING_UNAVAILABLE'
  | 'FUSE_UNAVAILABLE'
  | 'FILE_NOT_FOUND'
  | 'INVALID_FILE'
  | 'PERMISSION_DENIED'
  | 'DISK_FULL'
  | 'RESOURCE_LIMIT'
  | 'HANDSHAKE_FAILED'
  | 'LAYER_DAMAGED'
  | 'STORE_DAMAGED'
  | 'INCOMPATIBLE'
  | 'DRIVE_CHANGED'
  | 'PARENT_LOST'
  | 'DISK_SERVER_LOST'
  | 'CAPTURE_FAILED'
  | 'WRITABLE_DRIVE'
  | 'GUEST_PROTOCOL'
  | 'GUEST_PANIC'
  | 'COMMAND_FAILED'
  | 'HOOK_FAILED'
  | 'SYSTEM_ERROR';

/** What is known about a failure. Each fact becomes a field of the error. */
export interface ErrorFacts {
  cause?: unknown;
  [fact: string]: unknown;
}

export class VmforkError extends Error {
  override readonly name: string = 'VmforkError';
  readonly code: VmforkErrorCode;
  readonly [fact: string]: unknown;

  constructor(code: VmforkErrorCode, message: string, { cause, ...facts }: ErrorFacts = {}) {
    super(message, cause === undefined ? undefined : { cause });
    Object.assign(this, facts);
    this.code = code;
  }
}

type Diagnosis = readonly [code: VmforkErrorCode, remedy: string];

const diskFull: Diagnosis = ['DISK_FULL', 'Free some space there, or use another directory.'];
const denied: Diagnosis = ['PERMISSION_DENIED', 'Give this user access, or use another path.'];
const missing: Diagnosis = ['FILE_NOT_FOUND', 'Check the path.'];
const taken: Diagnosis = ['ALREADY_EXISTS', 'Remove it, or use another path.'];
const descriptors: Diagnosis = ['RESOURCE_LIMIT', 'Close some VMs, or raise the limit (ulimit -n).'];

const diagnoses: ReadonlyMap<string, Diagnosis> = new Map(
  Object.entries<Diagnosis>({
    ENOSPC: diskFull,
    EDQUOT: diskFull,
    EFBIG: ['DISK_FULL', 'Raise the file size limit (ulimit -f), or use another directory.'],
    EACCES: denied,
    EPERM: denied,
    EROFS: denied,
    ENOENT: missing,
    ENOTDIR: missing,
    EISDIR: ['INVALID_FILE', 'Name a file, not a directory.'],
    EEXIST: taken,
    EADDRINUSE: taken,
    EMFILE: descriptors,
    ENFILE: descriptors,
    ENOMEM: ['RESOURCE_LIMIT', 'Close some VMs, or give the host more memory.'],
    EAGAIN: ['RESOURCE_LIMIT', 'Close some VMs, or raise the process limit (ulimit -u).'],
  }),
);

/** Gives a failed system call its code and remedy. Misuse and VmforkErrors pass through. */
export function toVmforkError(error: unknown): Error {
  if (error instanceof VmforkError || error instanceof TypeError || error instanceof RangeError) return error;
  const { code, errno, syscall, path, message = error } = (error ?? {}) as NodeJS.ErrnoException;
  const [known, remedy] = diagnoses.get(code ?? '') ?? ['SYSTEM_ERROR', ''];
  const text = `${String(message).replace(/\.?$/, '.')} ${remedy}`.trim();
  return new VmforkError(known, text, { cause: error, errno, syscall, ...(path && { path }) });
}

/** For `.catch()` at the edge of the public API. */
export function rethrow(error: unknown): never {
  throw toVmforkError(error);
}

export function hasCode(error: unknown, ...codes: string[]): boolean {
  return codes.includes((error as { code?: string } | null)?.code ?? '');
}

export function closedError(what: string): VmforkError {
  return new VmforkError('CLOSED', `This ${what} is closed. Use it before calling close().`);
}

/** For `.catch()`: these codes are an answer and not a failure, as ENOENT is for a file that may be absent. */
export function unless(...codes: string[]): (error: unknown) => undefined {
  return (error) => (hasCode(error, ...codes) ? undefined : rethrow(error));
}

/** An error as plain data, for another thread or process. */
export interface FlatError {
  name: string;
  message: string;
  facts: Record<string, unknown>;
}

export function flattenError(error: unknown): FlatError {
  const known = toVmforkError(error);
  const { name: _name, cause: _cause, ...facts } = { ...known };
  return { name: known.name, message: known.message, facts };
}

export function reviveError({ name, message, facts }: FlatError): Error {
  if (name === 'RangeError') return new RangeError(message);
  if (name === 'TypeError') return new TypeError(message);
  return new VmforkError(facts.code as VmforkErrorCode, message, facts);
}
