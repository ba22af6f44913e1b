import { rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { report } from '../base/diagnostics.js';
import { toVmforkError, VmforkError } from '../base/errors.js';

/** A file that both we and Firecracker can reach. Disposing of it removes it. */
export interface SharedPath extends Disposable {
  ours: string;
  theirs: string;
}

/** `link` is a second name of the file, which goes with it. */
export function temporary(ours: string, theirs: string, link?: string): SharedPath {
  const remove = (): void => {
    try {
      for (const path of link ? [ours, link] : [ours]) rmSync(path, { force: true });
    } catch (error) {
      report('removing a temporary file', error);
    }
  };
  return { ours, theirs, [Symbol.dispose]: remove };
}

/** Makes a new private file, and gives its path. */
export function createIn(dir: string, name: string, bytes: Uint8Array | string = ''): string {
  const path = join(dir, name);
  try {
    // A drive of somebody else's VM may have a link of this name.
    writeFileSync(path, bytes, { mode: 0o600, flag: 'wx' });
    return path;
  } catch (error) {
    throw fullAt(dir, error);
  }
}

/** Neither a failed write nor Firecracker says which file system is full, so this adds it. */
export function fullAt(dir: string, failure: unknown): Error {
  const cause = toVmforkError(failure);
  if (!(cause instanceof VmforkError) || cause.code !== 'DISK_FULL') return cause;
  const { name: _name, code, ...facts } = { ...cause };
  return new VmforkError(code, `There is no room in ${dir}. ${cause.message}`, {
    ...facts,
    cause,
    path: dir,
  });
}
