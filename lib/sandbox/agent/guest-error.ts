import { constants } from 'node:os';
import { toVmforkError, VmforkError, type VmforkErrorCode } from '../../base/errors.js';
import { protocolError, type Reply } from './protocol.js';

/** A guest must not be able to pose as a failure of the host, such as a lost parent. */
const guestCodes: readonly VmforkErrorCode[] = [
  'CLOSED',
  'GUEST_PROTOCOL',
  'INVALID_FILE',
  'INVALID_STATE',
  'NOT_FOUND',
  'SYSTEM_ERROR',
  'UNSUPPORTED_VERSION',
];

/** The error in a reply. A failed system call gets the code that it would have on the host. */
export function guestError(reply: Reply): VmforkError {
  const claimed = guestCodes.find((code) => code === reply.text('error'));
  if (!claimed) throw protocolError('a reply has an unknown error code');
  const message = `In the guest, ${printable(reply.text('message'))}`;
  const systemCode = nameOf(constants.errno, reply.integer('errno'));
  if (!systemCode) return new VmforkError(claimed, message);
  const { code } = toVmforkError({ code: systemCode }) as VmforkError;
  return new VmforkError(code, message, { systemCode });
}

export function nameOf(table: object, number: number): string | undefined {
  return Object.entries(table).find(([, value]) => value === number)?.[0];
}

/** Messages end up on terminals, which a guest's escape sequences must not steer. */
export function printable(text: string): string {
  return text.replace(/[^\P{Cc}\n\t]/gu, '\uFFFD');
}
