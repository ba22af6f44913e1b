import { VmforkError } from '../base/errors.js';

/** A file name or path with one character per byte, because Linux names need not be UTF-8. */
export type RawPath = string;

/** Extended attributes, with one character per byte. */
export type Xattrs = readonly (readonly [name: string, value: string])[];

export interface Attributes {
  mode: number;
  uid: number;
  gid: number;
  mtimeSeconds: number;
  xattrs?: Xattrs;
}

/** A run of bytes in a file on the host. */
export interface Content {
  source: string | Buffer;
  offset: number;
  size: number;
}

export interface FileNode extends Attributes, Content {
  type: 'file';
}

export interface DirectoryNode extends Attributes {
  type: 'directory';
  entries: Map<RawPath, Entry>;
}

export interface SymlinkNode extends Attributes {
  type: 'symlink';
  target: RawPath;
}

export interface SpecialNode extends Attributes {
  type: 'character-device' | 'block-device' | 'fifo';
  /** As makedev(3) packs it. */
  device: number;
}

/** Hard links are entries that share a node. */
export type TreeNode = FileNode | DirectoryNode | SymlinkNode | SpecialNode;

export interface Entry {
  node: TreeNode;
  /** The last layer that wrote this entry or anything below it. */
  layer: number;
}

interface Location {
  parent: DirectoryNode;
  /** A dot stands for the parent itself. */
  name: RawPath;
}

export const maxEntries = 2_000_000;
const maxSymlinkHops = 40;
const maxNameBytes = 255;
const maxPathBytes = 3072;

export function toRawPath(text: string): RawPath {
  return Buffer.from(text).toString('latin1');
}

export function pathBytes(path: RawPath): Buffer {
  return Buffer.from(path, 'latin1');
}

export function invalidEntry(path: RawPath, problem: string): VmforkError {
  const entry = pathBytes(path).toString();
  const message = `The image's entry ${JSON.stringify(entry.slice(0, 200))} ${problem}. Rebuild the image without it.`;
  return new VmforkError('INVALID_FILE', message, { entry });
}

export function tooManyEntries(): VmforkError {
  const message = `The image has more than ${maxEntries} entries. Put its data on a drive of its own.`;
  return new VmforkError('RESOURCE_LIMIT', message, { maxEntries });
}

export function emptyDirectory(attributes?: Attributes): DirectoryNode {
  return {
    mode: 0o755,
    uid: 0,
    gid: 0,
    mtimeSeconds: 0,
    xattrs: undefined,
    ...attributes,
    type: 'directory',
    entries: new Map(),
  };
}

/**
 * A file system in memory. An image's paths and links are resolved here and never by the host's kernel,
 * so they have no way to reach the host's files.
 */
export class Tree {
  readonly root: DirectoryNode;
  #layer = 0;
  #directoriesImplied = 0;

  constructor(root: DirectoryNode = emptyDirectory()) {
    this.root = root;
  }

  /** How many directories were made because a path led through them. */
  get directoriesImplied(): number {
    return this.#directoriesImplied;
  }

  /** What has been added so far becomes subject to whiteouts. */
  startLayer(): void {
    this.#layer++;
  }

  /** Replaces whatever is at the path, except that a directory keeps the entries of the one before it. */
  add(path: RawPath, node: TreeNode): void {
    const location = this.#locate(path, { create: true, followLast: false }) as Location;
    const existing = nodeAt(location);
    if (existing?.type === 'directory' && node.type === 'directory') {
      node = Object.assign(existing, { ...node, entries: existing.entries });
    } else if (location.name === '.') {
      throw invalidEntry(path, 'would replace the directory that contains it');
    }
    if (location.name !== '.') location.parent.entries.set(location.name, { node, layer: this.#layer });
  }

  addHardLink(path: RawPath, target: RawPath): void {
    const node = this.#lookUp(target, false);
    if (!node || node.type === 'directory')
      throw invalidEntry(path, 'is a hard link to no file in the image');
    this.add(path, node);
  }

  /** Follows symbolic links, even one that leads to nothing yet. */
  findOrMakeDirectory(path: RawPath): TreeNode {
    const location = this.#locate(path, { create: true, followLast: true }) as Location;
    const existing = nodeAt(location);
    if (existing) return existing;
    const node = emptyDirectory();
    location.parent.entries.set(location.name, { node, layer: this.#layer });
    return node;
  }

  /** Follows symbolic links. */
  find(path: RawPath): TreeNode | undefined {
    return this.#lookUp(path, true);
  }

  /** Does not follow a link at the end of the path. */
  findUnfollowed(path: RawPath): TreeNode | undefined {
    return this.#lookUp(path, false);
  }

  /** The copy has directories of its own, and shares all other nodes. */
  async clone(pacer: { pace(): Promise<void> | undefined }): Promise<Tree> {
    const root = { ...this.root };
    const pending = [root];
    for (let directory = pending.pop(); directory; directory = pending.pop()) {
      const originals = directory.entries;
      directory.entries = new Map();
      for (const [name, { node: original }] of originals) {
        await pacer.pace();
        const node = original.type === 'directory' ? { ...original } : original;
        directory.entries.set(name, { node, layer: 0 });
        if (node.type === 'directory') pending.push(node);
      }
    }
    return new Tree(root);
  }

  /** A whiteout: removes what earlier layers put at the path. */
  hide(path: RawPath): void {
    const location = this.#locate(path, { create: false, followLast: false });
    if (location) this.#hideEntry(location.parent, location.name);
  }

  /** An opaque directory: removes what earlier layers put in it. */
  hideContents(path: RawPath): void {
    const directory = this.find(path);
    if (directory?.type !== 'directory') return;
    for (const name of directory.entries.keys()) this.#hideEntry(directory, name);
  }

  /** Every path, each directory before its entries. */
  *walk(directory: DirectoryNode = this.root, prefix: RawPath = ''): Generator<[RawPath, TreeNode]> {
    for (const [name, { node }] of directory.entries) {
      yield [prefix + name, node];
      if (node.type === 'directory') yield* this.walk(node, `${prefix}${name}/`);
    }
  }

  #hideEntry(parent: DirectoryNode, name: RawPath): void {
    const entry = parent.entries.get(name);
    if (!entry) return;
    if (entry.layer < this.#layer) parent.entries.delete(name);
    else if (entry.node.type === 'directory') {
      for (const child of entry.node.entries.keys()) this.#hideEntry(entry.node, child);
    }
  }

  #lookUp(path: RawPath, followLast: boolean): TreeNode | undefined {
    const location = this.#locate(path, { create: false, followLast });
    return location && nodeAt(location);
  }

  /** Walks as a process confined to the root would. */
  #locate(
    path: RawPath,
    { create, followLast }: { create: boolean; followLast: boolean },
  ): Location | undefined {
    const pending = components(path).reverse();
    const trail = [{ directory: this.root, length: 0 }];
    let hops = 0;
    for (;;) {
      const { directory, length: parentLength } = trail.at(-1) as (typeof trail)[number];
      const name = pending.pop();
      if (name === undefined) return { parent: directory, name: '.' };
      if (name === '..') {
        if (trail.length > 1) trail.pop();
        continue;
      }
      const length = parentLength + name.length + 1;
      if (name.length > maxNameBytes || length > maxPathBytes)
        throw invalidEntry(path, 'has too long a name');

      let entry = directory.entries.get(name);
      const isLast = pending.length === 0;
      if (entry?.node.type === 'symlink' && (followLast || !isLast)) {
        if (++hops > maxSymlinkHops) throw invalidEntry(path, 'lies behind a loop of symbolic links');
        if (entry.node.target.startsWith('/')) trail.length = 1;
        pending.push(...components(entry.node.target).reverse());
        continue;
      }
      if (isLast) return { parent: directory, name };

      if (create && entry?.layer !== this.#layer) {
        if (!entry && ++this.#directoriesImplied > maxEntries) throw tooManyEntries();
        entry = { node: entry?.node ?? emptyDirectory(), layer: this.#layer };
        directory.entries.set(name, entry);
      }
      if (entry?.node.type === 'directory') trail.push({ directory: entry.node, length });
      else if (create) throw invalidEntry(path, 'lies below something that is not a directory');
      else return undefined;
    }
  }
}

function nodeAt({ parent, name }: Location): TreeNode | undefined {
  return name === '.' ? parent : parent.entries.get(name)?.node;
}

function components(path: RawPath): RawPath[] {
  return path.split('/').filter((name) => name !== '' && name !== '.');
}
