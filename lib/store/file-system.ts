import { constants, type FileHandle, mkdtemp, open, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { reporting } from '../base/diagnostics.js';
import { hasCode, toVmforkError, VmforkError } from '../base/errors.js';
import { ended } from '../base/waiting.js';

export interface Garbage {
  path: string;
  bytes: number;
}

export const privateFile = 0o600;
export const privateDirectory = 0o700;

/** Flushes a file, or the names in a directory, to the disk. */
export async function syncPath(path: string): Promise<void> {
  const handle = await open(path);
  await handle.sync().finally(() => handle.close());
}

/** For `.catch()`. A write that finds no room knows only its descriptor, so this adds where that was. */
export function writingIn(path: string): (error: unknown) => never {
  return (cause) => {
    const error = toVmforkError(cause) as VmforkError;
    if (!hasCode(error, 'DISK_FULL') || error.path) throw error;
    throw new VmforkError('DISK_FULL', `Cannot write in ${path}. ${error.message}`, {
      ...error,
      path,
      cause,
    });
  };
}

export function allocatedBytes({ blocks }: { blocks: number }): number {
  return blocks * 512;
}

/** A new directory, which goes with whatever is left in it. */
export async function temporaryDirectory(parent: string): Promise<{ path: string } & AsyncDisposable> {
  const path = await mkdtemp(join(parent, '.vmfork-'));
  return {
    path,
    [Symbol.asyncDispose]: () =>
      rm(path, { recursive: true, force: true }).catch(reporting('removing a temporary directory')),
  };
}

/** Reads a regular file whole. A FIFO or a huge file is refused without waiting for it. */
export async function readSmallFile(path: string, maxBytes: number, expected: string): Promise<Buffer> {
  const handle: FileHandle = await open(path, constants.O_RDONLY | constants.O_NONBLOCK);
  try {
    const status = await handle.stat();
    if (status.isFile() && status.size <= maxBytes) return await handle.readFile();
    const why = status.isFile() ? `it has ${status.size} bytes` : 'it is not a regular file';
    throw new VmforkError('INVALID_FILE', `${path} is not ${expected}: ${why}. Check the path.`, { path });
  } finally {
    await handle.close();
  }
}

/** Like Promise.all, but nothing is still running when it rejects. */
export async function finishAll(work: readonly Promise<unknown>[]): Promise<void> {
  await Promise.all(work.map(ended));
  await Promise.all(work);
}
