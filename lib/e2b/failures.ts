// Turns errors into E2B's replies.
import type { OutgoingHttpHeaders } from 'node:http';
import { z } from 'zod';
import { hasCode, VmforkError } from '../base/errors.js';
import { statusOf, toFailure } from '../daemon/api/failures.js';
import { ApiError } from './context.js';
import { MissingSandbox } from './sandboxes.js';

export interface Refusal {
  code: number;
  message: string;
  headers?: OutgoingHttpHeaders;
}

const retryAfterSeconds = 2;
const goneStates: readonly unknown[] = ['suspended', 'exited', 'expired'];
const maxMessageLength = 2000;
/** The SDKs repeat a request after a 504, though it may have taken effect. */
const substitutes: Readonly<Record<number, number>> = { 422: 400, 504: 500 };

export function wrongKey(): ApiError {
  return new ApiError(
    401,
    'The API key is missing or wrong. Send the one that "vmfork serve" prints as X-API-KEY.',
  );
}

export function notOffered(what: string, remedy = 'Leave it out.'): ApiError {
  return new ApiError(400, `vmfork does not offer ${what}. ${remedy}`);
}

export function toRefusal(error: unknown): Refusal {
  const [code, text] = describe(error);
  const message = text.slice(0, maxMessageLength);
  if (code === 429) return { code, message, headers: { 'retry-after': String(retryAfterSeconds) } };
  if (code === 503 && mayHaveRun(error)) return { code, message, headers: { 'should-retry': 'false' } };
  return { code, message };
}

/** For a request to a guest, where a missing sandbox is a 502. */
export function guestFailure(id: string, error: unknown): unknown {
  if (error instanceof MissingSandbox) return new ApiError(502, error.message);
  if (!(error instanceof VmforkError)) return error;
  if (isFromGuest(error)) {
    const isUnknownUser = /^In the guest, there is no (user|group) /.test(error.message);
    return isUnknownUser ? new ApiError(401, `The username is not valid. ${error.message}`) : error;
  }
  const isGone = hasCode(error, 'NOT_FOUND') || goneStates.includes(error.state ?? error.reason);
  if (isGone) return new ApiError(502, new MissingSandbox(id).message);
  const isCut = hasCode(error, 'INVALID_STATE', 'FIRECRACKER_EXITED', 'GUEST_PANIC', 'PARENT_LOST');
  return isCut ? new ApiError(502, error.message) : error;
}

/** The daemon has the same codes for a VM and for what is in it. */
function isFromGuest({ message }: Error): boolean {
  return message.startsWith('In the guest, ');
}

function describe(error: unknown): [status: number, message: string] {
  if (error instanceof ApiError) return [error.status, error.message];
  if (error instanceof z.ZodError) {
    const [{ path, message }] = error.issues as [z.core.$ZodIssue];
    return [
      400,
      `${path.length > 0 ? `The field ${z.core.toDotPath(path)}` : 'The request'} is not valid. ${message}.`,
    ];
  }
  const { statusCode = 500, message = '' } = (error ?? {}) as { statusCode?: number; message?: string };
  if (statusCode < 500 && !(error instanceof VmforkError)) return [statusCode, message];
  const failure = toFailure(error);
  const status = statusOf(failure);
  return [substitutes[status] ?? status, failure.error.message];
}

function mayHaveRun(error: unknown): boolean {
  return error instanceof VmforkError && !error.unstarted && !hasCode(error.cause, 'ENOENT', 'ECONNREFUSED');
}
