// Tells a root file system from other trees of files, which would boot and then run nothing.
import { VmforkError } from '../base/errors.js';
import { readStart } from './compression.js';
import { configPath } from './image-config.js';
import { isElf } from './kernel-image.js';
import { type FileNode, pathBytes, type Tree } from './tree.js';
import type { Workspace } from './workspace.js';

/** `docker export` adds the second. */
const marks: readonly string[] = [configPath, '/.dockerenv'];
const shells: readonly string[] = ['/bin/sh', '/usr/bin/sh'];
const programDirectories: readonly string[] = ['', '/usr', '/usr/local'].flatMap((at) => [
  `${at}/bin`,
  `${at}/sbin`,
]);
const interpreterSegment = 3;
const littleEndian = 1;
/** x86-64 and i386, since guests' kernels are for x86-64. */
const elfMachines: readonly number[] = [62, 3];

/** Whether it says so, or has a shell. No export of a container image does either. */
export async function isEvidentRoot(tree: Tree): Promise<boolean> {
  if (isMarked(tree)) return true;
  const shell = shellOf(tree);
  return shell !== undefined && (await hasInterpreter(shell, tree));
}

function isMarked(tree: Tree): boolean {
  return marks.some((path) => tree.find(path));
}

function shellOf(tree: Tree): FileNode | undefined {
  return shells.map((path) => tree.find(path)).find((node) => node?.type === 'file');
}

/** Whether it has a program in a usual place that needs nothing from outside, as a root without a shell does. */
export async function hasProgram(tree: Tree, workspace: Workspace): Promise<boolean> {
  for (const path of [...programDirectories, '']) {
    const directory = tree.find(path);
    if (directory?.type !== 'directory') continue;
    for (const { node } of directory.entries.values()) {
      await workspace.pace();
      if (node.type !== 'file' || !(node.mode & 0o111)) continue;
      if ((await isForThisProcessor(node)) && (await hasInterpreter(node, tree))) return true;
    }
  }
  return false;
}

/** Undefined for a file that is not a program. */
async function isForThisProcessor(file: FileNode): Promise<boolean | undefined> {
  const head = await readStart(file, 64);
  return isElf(head) ? elfMachines.includes(head.readUInt16LE(18)) : undefined;
}

/** Whether the tree has the dynamic loader that a file names, if it names one. */
async function hasInterpreter(file: FileNode, tree: Tree): Promise<boolean> {
  const head = await readStart(file, 4096);
  if (!isElf(head) || head[5] !== littleEndian) return true;
  const is64Bit = head[4] === 2;
  const word = (at: number): number => (is64Bit ? Number(head.readBigUInt64LE(at)) : head.readUInt32LE(at));
  const [table, entryBytes, count] = is64Bit
    ? [word(0x20), 56, head.readUInt16LE(0x38)]
    : [word(0x1c), 32, head.readUInt16LE(0x2c)];
  for (
    let at = table;
    at + entryBytes <= Math.min(table + count * entryBytes, head.length);
    at += entryBytes
  ) {
    if (head.readUInt32LE(at) !== interpreterSegment) continue;
    const start = word(at + (is64Bit ? 8 : 4));
    if (start >= file.size) return false;
    const text = await readStart({ ...file, offset: file.offset + start, size: file.size - start }, 255);
    return tree.find(text.toString('latin1').split('\0', 1)[0] as string)?.type === 'file';
  }
  return true;
}

/** Refuses what looks like a root, but is for another processor, or is a layer that replaces the shell. */
export async function checkRoot(tree: Tree, label: string, workspace: Workspace): Promise<void> {
  const shell = shellOf(tree);
  if (shell && (await isForThisProcessor(shell)) === false) {
    const message = `${label} is for another processor, as its shell shows. Use a root for x86-64.`;
    throw new VmforkError('UNSUPPORTED_PLATFORM', message);
  }
  if (isMarked(tree)) return;
  for (const [path, node] of tree.walk()) {
    await workspace.pace();
    if (node.type !== 'file' || node.size > 0 || !/(^|\/)\.wh\.[^/]+$/.test(path)) continue;
    const message = `${label} is one layer of a container image, since it has the whiteout ${JSON.stringify(pathBytes(path).toString())}. Name the whole image.`;
    throw new VmforkError('INVALID_FILE', message);
  }
}

export function notARoot(tree: Tree, label: string): VmforkError {
  for (const [name, { node }] of tree.root.entries) {
    if (name !== 'rootfs' || node.type !== 'directory') continue;
    const kind = tree.root.entries.has('config.json')
      ? 'is a runtime bundle'
      : 'holds a root beside other files';
    const message = `${label} ${kind}, and is not itself a root. Name its directory rootfs, or the image that it came from.`;
    return new VmforkError('INVALID_FILE', message);
  }
  const message =
    `${label} is neither a container image nor a root file system: it has no shell or other program that could run in it. ` +
    `Name a whole image or root. If this is one, put {} in its ${configPath}.`;
  return new VmforkError('INVALID_FILE', message);
}
