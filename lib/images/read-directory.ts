import type { BigIntStats } from 'node:fs';
import { lstat, readdir, readlink, stat } from 'node:fs/promises';
import { throwIfAborted } from '../base/waiting.js';
import { fromNanoseconds } from './file-time.js';
import { emptyDirectory, pathBytes, type RawPath, Tree, type TreeNode, toRawPath } from './tree.js';
import type { Budget } from './workspace.js';

/** Lists a directory as a tree whose files stay where they are. Links are not followed. */
export async function readDirectory(
  dir: string,
  budget: Budget,
  signal: AbortSignal | undefined,
): Promise<Tree> {
  const tree = new Tree();
  const top = await stat(dir, { bigint: true });
  const linked = new Map<string, TreeNode>();
  const onHost = (path: RawPath): Buffer => pathBytes(toRawPath(dir) + path);

  async function visit(path: RawPath, stats: BigIntStats): Promise<void> {
    throwIfAborted(signal);
    const identity = `${stats.dev}:${stats.ino}`;
    const earlier = linked.get(identity);
    budget.spend(stats.isFile() && !earlier ? Number(stats.size) : 0);
    const node = earlier ?? (await describe(onHost(path), stats));
    if (!node) return;
    tree.add(path, node);
    if (node.type !== 'directory') {
      if (stats.nlink > 1n) linked.set(identity, node);
      return;
    }
    // Mount points stay empty: a chroot may have the host's /proc and /dev in it.
    if (stats.dev !== top.dev) return;
    for (const name of await readdir(onHost(path), 'latin1')) {
      await visit(`${path}/${name}`, await lstat(onHost(`${path}/${name}`), { bigint: true }));
    }
  }

  await visit('', top);
  return tree;
}

/** Sockets are left out, since they mean nothing without their listener. */
async function describe(path: Buffer, stats: BigIntStats): Promise<TreeNode | undefined> {
  const attributes = {
    mode: Number(stats.mode) & 0o7777,
    uid: Number(stats.uid),
    gid: Number(stats.gid),
    mtimeSeconds: fromNanoseconds(stats.mtimeNs),
  };
  if (stats.isDirectory()) return emptyDirectory(attributes);
  if (stats.isFile())
    return { ...attributes, type: 'file', source: path, offset: 0, size: Number(stats.size) };
  if (stats.isSymbolicLink())
    return { ...attributes, type: 'symlink', target: await readlink(path, 'latin1') };
  const device = Number(stats.rdev);
  if (stats.isCharacterDevice()) return { ...attributes, type: 'character-device', device };
  if (stats.isBlockDevice()) return { ...attributes, type: 'block-device', device };
  return stats.isFIFO() ? { ...attributes, type: 'fifo', device } : undefined;
}
