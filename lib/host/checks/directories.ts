import { mkdtemp, rm, writeFile } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { cloneFile } from '../../base/clone-file.js';
import { hasCode } from '../../base/errors.js';

/** Works in a temporary directory on the file system where `path` is, or would be made. */
export async function inDirectoryNear<Result>(
  path: string,
  work: (dir: string) => Promise<Result>,
): Promise<Result> {
  let dir: string;
  try {
    dir = await mkdtemp(join(path, '.vmfork-check-'));
  } catch (error) {
    if (hasCode(error, 'ENOENT') && path !== dirname(path)) return inDirectoryNear(dirname(path), work);
    throw new Error(`Nothing can be made in ${path} (${(error as NodeJS.ErrnoException).code}).`);
  }
  return work(dir).finally(() => rm(dir, { recursive: true, force: true }));
}

export async function checkReflinks(dir: string): Promise<string> {
  await writeFile(join(dir, 'original'), Buffer.alloc(2 ** 16, 1));
  const { reflinked } = await cloneFile(join(dir, 'original'), join(dir, 'clone'));
  if (reflinked) return "The store's file system clones files without copying.";
  throw new Error(`The file system of ${dirname(dir)} has no reflinks.`);
}
