import { constants } from 'node:fs';
import { chmod, copyFile, link, lstat, lutimes, mkdir, rename, symlink, writeFile } from 'node:fs/promises';
import { throwIfAborted } from '../base/waiting.js';
import { pathBytes, type Tree, type TreeNode, toRawPath } from './tree.js';

const typeBits: Readonly<Record<TreeNode['type'], number>> = {
  file: constants.S_IFREG,
  directory: constants.S_IFDIR,
  symlink: constants.S_IFLNK,
  'character-device': constants.S_IFCHR,
  'block-device': constants.S_IFBLK,
  fifo: constants.S_IFIFO,
};

/** What mke2fs can store without the extra bits of the epoch. */
const maxMtimeSeconds = 2 ** 31 - 1;

/**
 * Writes a tree into a new directory as harmless files of this user: no owners, set-id bits or devices.
 * Returns those as the lines of a fakeroot database, under which the directory looks like the tree.
 */
export async function layOut(tree: Tree, dir: string, signal: AbortSignal | undefined): Promise<string[]> {
  const paths = new Map<TreeNode, Buffer>();
  const prefix = `${toRawPath(dir)}/`;
  await mkdir(dir);
  for (const [name, node] of tree.walk()) {
    throwIfAborted(signal);
    const path = pathBytes(prefix + name);
    const existing = paths.get(node);
    await (existing ? link(existing, path) : create(node, path));
    if (!existing) paths.set(node, path);
  }

  // Times come last, because each new entry changes its directory's.
  const database: string[] = [];
  for (const [node, path] of paths) {
    throwIfAborted(signal);
    const mtime = Math.min(Math.max(node.mtimeSeconds, 0), maxMtimeSeconds);
    await lutimes(path, mtime, mtime);
    const { dev, ino, nlink } = await lstat(path, { bigint: true });
    const mode = (typeBits[node.type] | (node.type === 'symlink' ? 0o777 : node.mode)).toString(8);
    const rdev = 'device' in node ? node.device : 0;
    database.push(
      `dev=${dev.toString(16)},ino=${ino},mode=${mode},uid=${node.uid},gid=${node.gid},nlink=${nlink},rdev=${rdev}\n`,
    );
  }
  return database;
}

async function create(node: TreeNode, path: Buffer): Promise<void> {
  if (node.type === 'directory') return mkdir(path);
  if (node.type === 'symlink') return symlink(pathBytes(node.target), path);
  if (node.type !== 'file') return writeFile(path, '', { flag: 'wx' });
  if (typeof node.content === 'string') return rename(node.content, path);
  await copyFile(node.content, path, constants.COPYFILE_EXCL | constants.COPYFILE_FICLONE);
  await chmod(path, 0o600);
}
