// Node cannot read extended attributes. GNU tar can, and unlike getfattr it is on nearly every system.
import { Readable } from 'node:stream';
import { hasCode, type VmforkError } from '../base/errors.js';
import { streamTool, type Tool } from '../base/run-tool.js';
import { tarEntries } from './tar.js';
import { modeAndXattrs } from './tar-xattrs.js';
import { pathBytes, type RawPath, type Tree, type TreeNode } from './tree.js';
import type { Budget, Workspace } from './workspace.js';

export const gnuTar: Tool = { program: 'tar', debianPackage: 'tar' };

/** Gives the nodes of a tree the attributes of the files in `dir`, where the tree lies at `prefix`. */
export async function addXattrs(
  tree: Tree,
  { dir, prefix }: { dir: string; prefix: RawPath },
  budget: Budget,
  workspace: Workspace,
): Promise<void> {
  const nodes = new Map<RawPath, TreeNode>([[`./${prefix}.`, tree.root]]);
  const seen = new Set<TreeNode>();
  for (const [path, node] of tree.walk()) {
    await workspace.pace();
    if (!seen.has(node)) nodes.set(`./${prefix}${path}`, node);
    seen.add(node);
  }
  const input = Readable.from(withNuls(nodes.keys()));
  const args = [
    ...['--create', '--file=-', '--format=pax', '--blocking-factor=128', '--sparse', '--numeric-owner'],
    ...['--xattrs', '--xattrs-include=*', '--no-recursion', '--no-unquote', '--null', '--files-from=-'],
    // A file that cannot be read is reported when it is copied, and an empty one is never opened.
    '--ignore-failed-read',
  ];
  const options = { cwd: dir, env: { TAR_OPTIONS: '', LC_ALL: 'C' }, input, signal: workspace.signal };
  await streamTool(gnuTar, args, options, async (output) => {
    for await (const entry of tarEntries(output, { needsEndMarker: true })) {
      const node = nodes.get(entry.path.replace(/\/$/, ''));
      const { xattrs } = modeAndXattrs(entry, false);
      if (!node || !xattrs) continue;
      budget.spend(0, entry.headerBytes);
      node.xattrs = xattrs;
    }
  }).catch((error: VmforkError) => {
    // With 1, tar says that a file changed while it was read, which leaves the attributes right.
    if (!hasCode(error, 'TOOL_FAILED') || error.exitCode !== 1 || !/changed|shrank/.test(error.message))
      throw error;
  });
}

function* withNuls(paths: Iterable<RawPath>): Generator<Buffer> {
  for (const path of paths) yield pathBytes(`${path}\0`);
}
