import { constants } from 'node:os';
import { hasCode, VmforkError } from './errors.js';
import { cancellable, native } from './native.js';
import type { Handle, NativePausePlan, NativePauseResult, NativeReply } from './native-types.js';
import { Semaphore } from './waiting.js';

export interface ApiRequest {
  method: 'GET' | 'PUT' | 'PATCH';
  path: string;
  body?: object;
}

export type ApiReply = NativeReply;

export interface SendOptions {
  /** Added to the deadline, for a request whose work grows with the guest. */
  extraMs?: number;
  /** Queued behind requests that are not answered in time, since Firecracker may still carry them out. */
  undo?: ApiRequest;
}

export interface PausePlan
  extends Pick<NativePausePlan, 'refusalWords' | 'staysPaused' | 'disks' | 'seals' | 'freeze'> {
  pause: ApiRequest;
  snapshot: ApiRequest;
  /** A VM that is paused already has none. */
  resume: ApiRequest | undefined;
  /** Added to the snapshot's deadline. */
  extraMs: number;
}

export const defaultRequestTimeoutMs = 30_000;

const { errno } = constants;
const noListener = [errno.ENOENT, errno.ECONNREFUSED, errno.ENOTSOCK];
const noSpace = [errno.ENOSPC, errno.EDQUOT, errno.EFBIG];
const shortages = [errno.ENOMEM, errno.ENFILE, errno.EMFILE, errno.EAGAIN];

/** A connection to Firecracker's API. The addon speaks on it, so that a pause needs no JavaScript. */
export class ApiConnection {
  readonly #handle: Handle<'api'>;
  readonly #timeoutMs: number;
  readonly #turns = new Semaphore(1);
  #isClosed = false;

  private constructor(handle: Handle<'api'>, timeoutMs: number) {
    this.#handle = handle;
    this.#timeoutMs = timeoutMs;
  }

  /** `timeoutMs` is the deadline of every request. */
  static open(path: string, timeoutMs = defaultRequestTimeoutMs): ApiConnection {
    try {
      return new ApiConnection(native().connectApi(path), timeoutMs);
    } catch (cause) {
      if (!noListener.includes(-((cause as VmforkError).errno as number))) throw cause;
      const message = `No Firecracker listens on ${path}. Give the path of a running one's --api-sock.`;
      throw new VmforkError('FIRECRACKER_NOT_FOUND', message, { cause, path });
    }
  }

  /** The process that listens, or 0 if it is outside our pid namespace. */
  get peer(): number {
    return native().apiPeer(this.#handle);
  }

  /** Resolves when the connection has ended, as it does when Firecracker exits. */
  whenClosed(): Promise<void> {
    return native().apiClosed(this.#handle);
  }

  /** Writes all at once. They run in order, and one that fails does not stop the rest. */
  send(requests: readonly ApiRequest[], { extraMs = 0, undo }: SendOptions = {}): Promise<ApiReply[]> {
    const timeoutMs = this.#timeoutMs + extraMs;
    return this.#inTurn(timeoutMs, () =>
      native().exchange(this.#handle, requests.map(encode), timeoutMs, encode(undo)),
    );
  }

  /** Pauses, saves, clones, freezes and resumes, in one native step. */
  pause(
    { pause, snapshot, resume, extraMs, ...rest }: PausePlan,
    signal?: AbortSignal,
  ): Promise<NativePauseResult> {
    const plan = {
      ...rest,
      pause: encode(pause),
      snapshot: encode(snapshot),
      resume: encode(resume),
      timeoutMs: this.#timeoutMs,
      snapshotTimeoutMs: this.#timeoutMs + extraMs,
    };
    return this.#inTurn(plan.snapshotTimeoutMs, () =>
      cancellable(signal, (cancellation) => native().pause(this.#handle, plan, cancellation)),
    );
  }

  /** Fails whatever waits for a reply. */
  close(): void {
    if (this.#isClosed) return;
    this.#isClosed = true;
    native().shutDownApi(this.#handle);
    native().drop(this.#handle);
  }

  #inTurn<Value>(timeoutMs: number, work: () => Promise<Value>): Promise<Value> {
    return this.#turns.run(async () => {
      if (this.#isClosed)
        throw new VmforkError('FIRECRACKER_EXITED', 'Firecracker closed its API connection.');
      try {
        return await work();
      } catch (error) {
        if (!hasCode(error, 'TIMEOUT')) throw error;
        const message = `Firecracker did not answer in ${timeoutMs} ms. Kill the VM if its process hangs, or raise requestTimeoutMs if the host is that slow.`;
        throw new VmforkError('TIMEOUT', message, { timeoutMs });
      }
    });
  }
}

function encode(request: ApiRequest | undefined): string {
  if (!request) return '';
  const { method, path, body } = request;
  if (body === undefined) return `${method} ${path} HTTP/1.1\r\n\r\n`;
  const json = JSON.stringify(body);
  return `${method} ${path} HTTP/1.1\r\nContent-Length: ${Buffer.byteLength(json)}\r\n\r\n${json}`;
}

/** The error for a reply that is not a success. */
export function refusal({ method, path }: ApiRequest, { status, body }: ApiReply): VmforkError {
  const fault = faultMessage(body);
  const message = `Firecracker refused ${method} ${path}: ${fault}`;
  const facts = { status, request: `${method} ${path}`, faultMessage: fault };
  // The words for an error depend on the C library that Firecracker was linked with, and the number does not.
  const numbers = Array.from(fault.matchAll(/(?:os error|Os \{ code:) (\d+)/g), ([, digits]) =>
    Number(digits),
  );
  if (numbers.some((number) => noSpace.includes(number))) {
    return new VmforkError('DISK_FULL', `${message}. Free some space, or use another directory.`, facts);
  }
  if (numbers.some((number) => shortages.includes(number))) {
    return new VmforkError(
      'RESOURCE_LIMIT',
      `${message}. Close some VMs, or raise the host's limits.`,
      facts,
    );
  }
  return new VmforkError('FIRECRACKER_API', message, facts);
}

function faultMessage(body: string): string {
  try {
    return String(JSON.parse(body).fault_message ?? body);
  } catch {
    // Firecracker's errors about HTTP itself are not valid JSON.
    return body;
  }
}
