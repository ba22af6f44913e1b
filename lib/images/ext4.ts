import { open, rm, truncate, writeFile } from 'node:fs/promises';
import { join, resolve } from 'node:path';
import { setImmediate } from 'node:timers/promises';
import { checkInteger, checkOptions, checkText } from '../base/arguments.js';
import { rethrow } from '../base/errors.js';
import { findTool, runTool, type Tool } from '../base/run-tool.js';
import type { WaitOptions } from '../base/waiting.js';
import { layOut } from './lay-out.js';
import type { Tree, TreeNode } from './tree.js';
import type { Workspace } from './workspace.js';

const mke2fs: Tool = { program: 'mke2fs', debianPackage: 'e2fsprogs' };
const fakeroot: Tool = { program: 'fakeroot', debianPackage: 'fakeroot' };
export const rootTools: readonly Tool[] = [mke2fs, fakeroot];

const mebibyte = 2 ** 20;
/** DAX needs blocks of the page's size. */
const blockBytes = 4096;
const inodeBytes = 256;
/** Firecracker maps a pmem file in units of this size. */
const pmemAlignmentBytes = 2 * mebibyte;

/** Spelt out, since the host's defaults may include features that the guest's kernel lacks. */
const features =
  'none,sparse_super,large_file,huge_file,filetype,dir_index,dir_nlink,ext_attr,extent,flex_bg,extra_isize';
const commonArgs: readonly string[] = [
  '-q',
  '-F',
  '-t',
  'ext4',
  '-m',
  '0',
  '-b',
  `${blockBytes}`,
  '-I',
  `${inodeBytes}`,
];

/** Makes a read-only root. It has no journal, so mounting it writes nothing. */
export async function makeRootFileSystem(tree: Tree, path: string, workspace: Workspace): Promise<void> {
  const { dir, signal } = workspace;
  // These names are fixed and relative, because fakeroot passes its own options through a shell.
  await writeFile(join(dir, 'attributes'), await layOut(tree, join(dir, 'tree'), signal));
  const { bytes, inodes } = await measure(tree);
  await writeFile(path, '');
  await truncate(path, bytes);
  // The files on the host may have inherited its security labels or access lists.
  const extended = `no_copy_xattrs,root_owner=${tree.root.uid}:${tree.root.gid}`;
  const args = [...commonArgs, '-O', features, '-N', `${inodes}`, '-E', extended, '-d', 'tree', path];
  const command = ['-i', 'attributes', '--', await findTool(mke2fs), ...args];
  await runTool(fakeroot, command, { cwd: dir, signal, ownProcessGroup: true });
}

/** Makes an empty, sparse ext4 file system for a sandbox's writes. The file must not exist. */
export async function makeOverlayDisk(path: string, mib: number, options: WaitOptions = {}): Promise<void> {
  const disk = resolve(checkText('path', path));
  checkInteger('mib', mib, 16, 2 ** 22);
  const { signal } = checkOptions('options', options, ['signal']);
  await (await open(disk, 'wx', 0o600).catch(rethrow)).close();
  try {
    await truncate(disk, mib * mebibyte);
    // Tables that are left to the guest get zeroed after it boots, which would fill the file and slow each clone.
    // Here mke2fs finds that holes read as zeros, and marks the tables as done without writing them.
    const extended = 'lazy_itable_init=0,lazy_journal_init=1,root_owner=0:0';
    const args = [
      ...commonArgs,
      '-O',
      `${features},has_journal,uninit_bg`,
      '-i',
      '16384',
      '-E',
      extended,
      disk,
    ];
    await runTool(mke2fs, args, { signal });
  } catch (error) {
    await rm(disk, { force: true });
    rethrow(error);
  }
}

/** Errs on the large side, but not far: a guest spends 1/64 of a pmem device's size on describing its pages. */
async function measure(tree: Tree): Promise<{ bytes: number; inodes: number }> {
  const nodes = new Set<TreeNode>();
  let bytes = 0;
  let entries = 0;
  for (const [path, node] of tree.walk()) {
    if (++entries % 10_000 === 0) await setImmediate();
    const directoryEntryBytes = 12 + path.length - path.lastIndexOf('/');
    bytes += 2 * directoryEntryBytes + (nodes.has(node) ? 0 : blocksOf(node) * blockBytes);
    nodes.add(node);
  }
  const inodes = Math.ceil(nodes.size * 1.02) + 1024;
  const total = (bytes + inodes * inodeBytes) * 1.02 + 4 * mebibyte;
  return { bytes: Math.ceil(total / pmemAlignmentBytes) * pmemAlignmentBytes, inodes };
}

function blocksOf(node: TreeNode): number {
  const maxInlineTargetBytes = 59;
  if (node.type === 'file') return Math.ceil(node.size / blockBytes);
  if (node.type === 'symlink') return node.target.length > maxInlineTargetBytes ? 1 : 0;
  return node.type === 'directory' ? 1 : 0;
}
