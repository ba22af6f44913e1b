import type { Attributes, DirectoryNode, RawPath, Tree, TreeNode } from './tree.js';
import { emptyDirectory } from './tree.js';

/** What one entry of a tar does to a tree. A layer's list of these is stored as JSON. */
export type Change = { path: RawPath } & (
  | { kind: 'node'; node: Exclude<TreeNode, DirectoryNode> }
  | { kind: 'directory'; attributes: Attributes }
  | { kind: 'link'; target: RawPath }
  | { kind: 'whiteout' | 'opaque' }
);

/** Trees that get the same change share its node, which is how one can tell that a file is the same in both. */
export function applyChange(tree: Tree, change: Change): void {
  if (change.kind === 'node') tree.add(change.path, change.node);
  else if (change.kind === 'directory') tree.add(change.path, emptyDirectory(change.attributes));
  else if (change.kind === 'link') tree.addHardLink(change.path, change.target);
  else if (change.kind === 'whiteout') tree.hide(change.path);
  else tree.hideContents(change.path);
}

/** What a `Budget` is charged for a change that is not read from a tar. */
export function costOf(change: Change): [bytes: number, headerBytes: number] {
  const node = change.kind === 'node' ? change.node : undefined;
  const { xattrs = [] } = change.kind === 'directory' ? change.attributes : (node ?? {});
  const target = change.kind === 'link' ? change.target : node?.type === 'symlink' ? node.target : '';
  const xattrBytes = xattrs.reduce((sum, [name, value]) => sum + name.length + value.length, 0);
  return [node?.type === 'file' ? node.size : 0, change.path.length + target.length + xattrBytes];
}
