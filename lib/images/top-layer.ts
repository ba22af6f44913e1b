// The guest's overlay and a container engine stack layers by different rules: an overlay follows no symbolic
// link, keeps no hard link between layers, and shows the topmost attributes of a directory even if a tar only
// implied it. So each image gets a top of its own, which holds whatever the overlay would get wrong.
import { isDeepStrictEqual } from 'node:util';
import { type DirectoryNode, type Entry, emptyDirectory, Tree, type TreeNode } from './tree.js';
import type { Workspace } from './workspace.js';

/** The tree that makes an overlay show `wanted` when it lies on `lower`, the lowest first. Those are used up. */
export async function topLayer(wanted: Tree, lower: readonly Tree[], workspace: Workspace): Promise<Tree> {
  /** Files that the overlay lacks under some name. All of their names move up, to stay one inode. */
  const moved = new Set<TreeNode>();

  async function overlay(below: DirectoryNode, above: DirectoryNode): Promise<void> {
    Object.assign(below, { ...above, entries: below.entries });
    for (const [name, entry] of above.entries) {
      await workspace.pace();
      const hidden = below.entries.get(name)?.node;
      if (hidden?.type === 'directory' && entry.node.type === 'directory') await overlay(hidden, entry.node);
      else below.entries.set(name, entry);
    }
  }

  async function findMoved(directory: DirectoryNode, shown: DirectoryNode | undefined): Promise<void> {
    for (const [name, { node }] of directory.entries) {
      await workspace.pace();
      const other = shown?.entries.get(name)?.node;
      if (node.type === 'directory') await findMoved(node, asDirectory(other));
      else if (node !== other) moved.add(node);
    }
  }

  async function difference(
    directory: DirectoryNode,
    shown: DirectoryNode | undefined,
  ): Promise<DirectoryNode> {
    const entries = new Map<string, Entry>();
    for (const name of shown?.entries.keys() ?? []) {
      if (!directory.entries.has(name)) entries.set(name, { node: whiteout(), layer: 0 });
    }
    for (const [name, entry] of directory.entries) {
      await workspace.pace();
      if (entry.node.type === 'directory') {
        const other = asDirectory(shown?.entries.get(name)?.node);
        const node = await difference(entry.node, other);
        if (node.entries.size > 0 || !other || !looksSame(node, other)) entries.set(name, { node, layer: 0 });
      } else if (moved.has(entry.node)) entries.set(name, entry);
    }
    return { ...directory, entries };
  }

  const shown = emptyDirectory();
  for (const { root } of lower) await overlay(shown, root);
  await findMoved(wanted.root, shown);
  return new Tree(await difference(wanted.root, shown));
}

/** How an overlay marks a name as removed. */
function whiteout(): TreeNode {
  return { type: 'character-device', device: 0, mode: 0, uid: 0, gid: 0, mtimeSeconds: 0 };
}

function asDirectory(node: TreeNode | undefined): DirectoryNode | undefined {
  return node?.type === 'directory' ? node : undefined;
}

function looksSame(a: DirectoryNode, b: DirectoryNode): boolean {
  const fields = ['mode', 'uid', 'gid', 'mtimeSeconds', 'xattrs'] as const;
  return fields.every((field) => isDeepStrictEqual(a[field], b[field]));
}
