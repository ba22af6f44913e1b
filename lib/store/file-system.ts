import { constants, type FileHandle, mkdtemp, open, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { hasCode, VmforkError } from '../base/errors.js';
import { ignore } from '../base/waiting.js';

export const privateFile = 0o600;
export const privateDirectory = 0o700;

/** Flushes a file, or the names in a directory, to the disk. */
export async function syncPath(path: string): Promise<void> {
  const handle = await open(path);
  await handle.sync().finally(() => handle.close());
}

/** For `.catch()` where another process may have removed the file. */
export function unlessMissing(error: unknown): undefined {
  if (!hasCode(error, 'ENOENT')) throw error;
}

export function allocatedBytes({ blocks }: { blocks: number }): number {
  return blocks * 512;
}

/** Gives `use` a new directory, and removes whatever is left of it afterwards. */
export async function withDirectory<Result>(
  parent: string,
  use: (dir: string) => Promise<Result>,
): Promise<Result> {
  const dir = await mkdtemp(join(parent, '.vmfork-'));
  try {
    return await use(dir);
  } finally {
    await rm(dir, { recursive: true, force: true }).catch(ignore);
  }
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
  for (const result of await Promise.allSettled(work)) {
    if (result.status === 'rejected') throw result.reason;
  }
}
