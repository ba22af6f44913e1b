// Links are followed in memory, as by a process confined to the root, so none can lead to the host's other files.
import { type DirectoryNode, pathBytes, type RawPath, type Tree, type TreeNode } from '../tree.js';
import { invalid, quoted } from './place.js';

/** A stage's files, or the context, whose directories are read when they are first needed. */
export interface Files {
  root: DirectoryNode;
  entriesOf(directory: DirectoryNode): Promise<DirectoryNode['entries']> | DirectoryNode['entries'];
}

export interface Resolved {
  /** Absolute, and without links. */
  path: RawPath;
  node: TreeNode | undefined;
}

const maxHops = 40;

export function filesOf({ root }: Pick<Tree, 'root'>): Files {
  return { root, entriesOf: ({ entries }) => entries };
}

export function shown(path: RawPath): string {
  return quoted(pathBytes(path).toString());
}

export function namesIn(path: RawPath): RawPath[] {
  return path.split('/').filter((name) => name !== '' && name !== '.');
}

/** Also says where a path leads that does not exist yet. */
export async function resolve(files: Files, path: RawPath): Promise<Resolved> {
  const pending = namesIn(path).reverse();
  const trail: { name: RawPath; node: TreeNode | undefined }[] = [];
  const last = (): TreeNode | undefined => (trail.length === 0 ? files.root : trail.at(-1)?.node);
  for (let hops = 0; pending.length > 0; ) {
    const [name, parent] = [pending.pop() as RawPath, last()];
    const node = parent?.type === 'directory' ? (await files.entriesOf(parent)).get(name)?.node : undefined;
    if (name === '..') trail.pop();
    else if (node?.type !== 'symlink') trail.push({ name, node });
    else {
      if (++hops > maxHops)
        throw invalid(`${shown(path)} lies behind a loop of symbolic links. Correct them.`);
      if (node.target.startsWith('/')) trail.length = 0;
      pending.push(...namesIn(node.target).reverse());
    }
  }
  return { path: `/${trail.map(({ name }) => name).join('/')}`, node: last() };
}

/** The same on every file system and in every build. */
export async function sortedEntries(files: Files, directory: DirectoryNode): Promise<[RawPath, TreeNode][]> {
  const entries = Array.from(await files.entriesOf(directory), ([name, { node }]): [RawPath, TreeNode] => [
    name,
    node,
  ]);
  return entries.sort(([a], [b]) => (a < b ? -1 : 1));
}

/** A node and all below it, each directory before its entries. Links are not followed. */
export async function* walk(files: Files, node: TreeNode): AsyncGenerator<[RawPath, TreeNode], void> {
  const pending: [RawPath, TreeNode][] = [['', node]];
  for (let next = pending.pop(); next; next = pending.pop()) {
    yield next;
    const [path, parent] = next;
    if (parent.type !== 'directory') continue;
    for (const [name, child] of (await sortedEntries(files, parent)).reverse())
      pending.push([`${path}/${name}`, child]);
  }
}
