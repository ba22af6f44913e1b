import { randomUUID } from 'node:crypto';
import { rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { hasCode, toVmforkError, VmforkError } from '../../../base/errors.js';
import { lockTimeoutMs } from './messages.js';

const probeBytes = 64 * 1024;

export function damagedStore(dir: string, why: string): VmforkError {
  const message = `The records of the store in ${dir} are damaged: ${why}. Restore it from a copy.`;
  return new VmforkError('STORE_DAMAGED', message, { path: dir });
}

export function fullDisk(dir: string, facts: object = {}): VmforkError {
  const message = `The disk that holds the store in ${dir} is full. Delete snapshots, or free other space there.`;
  return new VmforkError('DISK_FULL', message, { path: dir, ...facts });
}

export function isLocked(error: unknown): boolean {
  return String((error as { code?: string }).code).startsWith('SQLITE_BUSY');
}

/** Gives SQLite's failures our codes. */
export function diagnose(error: unknown, dir: string): Error {
  const { code = '', message } = error as NodeJS.ErrnoException;
  if (error instanceof SyntaxError || /^SQLITE_(CORRUPT|NOTADB)/.test(code))
    return damagedStore(dir, message);
  // libsql gives no code when it cannot open the file.
  const isVague = /^SQLITE_(IOERR|CANTOPEN)/.test(code) || /^(Unable to open|ConnectionFailed)/.test(message);
  if (!isVague && !code.startsWith('SQLITE_')) return toVmforkError(error);

  const facts = { path: dir, sqliteCode: code };
  const cause = isVague ? tryWriting(dir) : undefined;
  if (/^SQLITE_(FULL|IOERR_SHMSIZE)/.test(code) || hasCode(cause, 'DISK_FULL')) return fullDisk(dir, facts);
  if (cause) return cause;
  if (isLocked(error)) {
    const text = `Another process has locked the store in ${dir} for too long. Check whether it is stopped.`;
    return new VmforkError('TIMEOUT', text, { ...facts, timeoutMs: lockTimeoutMs });
  }
  if (/^SQLITE_(READONLY|PERM)/.test(code)) {
    return new VmforkError('PERMISSION_DENIED', `The store in ${dir} is read-only. Make it writable.`, facts);
  }
  return new VmforkError('SYSTEM_ERROR', `The database of the store in ${dir} failed: ${message}.`, facts);
}

/** SQLite keeps errno to itself, so a write of our own asks the system again. Gives its failure. */
export function tryWriting(dir: string): Error | undefined {
  const path = join(dir, 'records', `probe-${randomUUID()}`);
  try {
    writeFileSync(path, Buffer.alloc(probeBytes));
    return undefined;
  } catch (error) {
    return toVmforkError(error);
  } finally {
    rmSync(path, { force: true });
  }
}
