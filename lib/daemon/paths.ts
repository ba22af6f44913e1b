import { lstat } from 'node:fs/promises';
import { join } from 'node:path';
import { hasCode, rethrow, VmforkError } from '../base/errors.js';

/** A store's daemon lives inside it, so that every shell finds it whatever its environment. */
export interface DaemonPaths {
  /** Locked for as long as a daemon lives. */
  dir: string;
  socket: string;
  /** The same API for all hosts of a fleet, if this is one. */
  fleetSocket: string;
  log: string;
  consoles: string;
  terms: string;
}

/** How long a new daemon waits for one that is leaving, which suspends its VMs first. */
export const lockTimeoutMs = 300_000;

export function daemonPaths(store: string): DaemonPaths {
  const dir = join(store, 'holder');
  return {
    dir,
    socket: join(dir, 'socket'),
    fleetSocket: join(dir, 'fleet'),
    log: join(dir, 'log'),
    consoles: join(dir, 'consoles'),
    terms: join(dir, 'terms'),
  };
}

/** Whoever can reach the socket can act as this user, and whoever can replace it can pose as the daemon. */
export async function checkIsPrivate({ dir }: DaemonPaths): Promise<void> {
  const status = await lstat(dir).catch((error) =>
    hasCode(error, 'ENOENT', 'ENOTDIR') ? null : rethrow(error),
  );
  if (!status || (status.isDirectory() && status.uid === process.geteuid?.() && !(status.mode & 0o077)))
    return;
  const message = `${dir} must be a directory of this user's with mode 700. Mend it, or use another --dir.`;
  throw new VmforkError('PERMISSION_DENIED', message, { path: dir });
}
