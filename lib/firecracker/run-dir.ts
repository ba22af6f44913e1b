import { lstat, mkdir, statfs } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { VmforkError } from '../base/errors.js';
import { Lease } from '../base/lease.js';
import { ignore } from '../base/waiting.js';

/**
 * A private directory for sockets and vmstates, after clearing away those of hosts that have died.
 * It belongs on tmpfs, since Firecracker fsyncs a vmstate inside the pause.
 */
export async function openRunDir(): Promise<Lease> {
  const uid = process.geteuid?.() ?? 0;
  const { VMFORK_RUN_DIR, XDG_RUNTIME_DIR } = process.env;
  const bases = VMFORK_RUN_DIR ? [VMFORK_RUN_DIR] : ['/dev/shm', XDG_RUNTIME_DIR, tmpdir()];
  for (const dir of bases.flatMap((base) => (base ? [join(base, `vmfork-${uid}`)] : []))) {
    await mkdir(dir, { mode: 0o700 }).catch(ignore);
    // Anyone can make a directory of this name first.
    const status = await lstat(dir).catch(ignore);
    if (!status?.isDirectory() || status.uid !== uid || (status.mode & 0o077) !== 0) continue;
    await Lease.sweep(dir);
    return Lease.create(dir);
  }
  const message = `No private directory could be made in ${bases.filter(Boolean).join(' or ')}. Set VMFORK_RUN_DIR to a writable one, best on tmpfs.`;
  throw new VmforkError('PERMISSION_DENIED', message);
}

export async function freeBytesIn(dir: string): Promise<number> {
  const { bavail, bsize } = await statfs(dir);
  return bavail * bsize;
}
