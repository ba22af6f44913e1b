// mke2fs wants its files laid out on the host first, and cannot be told their owners or attributes without root.
// This writes each byte once, as it arrives, and says where it went.
import { stat } from 'node:fs/promises';
import { readHead } from './compression.js';
import { blockBytes, type Chunks, DataFile } from './data-file.js';
import { alignmentBytes, firstFreeInode, Groups, uuidAt } from './ext4-groups.js';
import {
  type DirectoryEntry,
  deviceMap,
  directoryBlocks,
  extentMap,
  type InodeFields,
  inodeBytes,
  mapBytes,
  maxLinks,
  writeInode,
} from './ext4-inode.js';
import { xattrBlock } from './ext4-xattrs.js';
import {
  type Content,
  type DirectoryNode,
  emptyDirectory,
  invalidEntry,
  pathBytes,
  type RawPath,
  type Tree,
  type TreeNode,
} from './tree.js';
import type { Workspace } from './workspace.js';

/** A finished, read-only ext4 file system. */
export interface FileSystem {
  path: string;
  /** 32 hex digits from a hash of its bytes. It is also the UUID. */
  id: string;
  bytes: number;
}

interface Inode {
  number: number;
  /** The first of its names. */
  path: RawPath;
  parent: number;
  links: number;
}

const rootInode = 2;

/** Makes an ext4 file system with no journal and no room to spare. The same tree gives the same bytes. */
export class Ext4Writer implements AsyncDisposable {
  readonly #file: DataFile;
  readonly #workspace: Workspace;
  /** Data that the tree does not name stays in the file, in blocks that count as free. */
  readonly #used: [first: number, count: number][] = [];

  private constructor(file: DataFile, workspace: Workspace) {
    this.#file = file;
    this.#workspace = workspace;
  }

  static async create(path: string, workspace: Workspace): Promise<Ext4Writer> {
    return new Ext4Writer(await DataFile.create(path, alignmentBytes, workspace.signal), workspace);
  }

  /** Adds a file's bytes before the tree is known. */
  append(chunks: Chunks): Promise<Content> {
    return this.#file.append(chunks);
  }

  /** Copies in the files that lie elsewhere. `salt` keeps apart the ids of file systems with equal bytes. */
  async finish(tree: Tree, salt = ''): Promise<FileSystem> {
    const inodes = await this.#numberInodes(rootOf(tree));
    const count = firstFreeInode + inodes.size - 2;
    const table = Buffer.alloc(count * inodeBytes);
    for (const [node, inode] of inodes) {
      await this.#workspace.pace();
      const fields = await this.#store(node, inode, inodes);
      writeInode(table.subarray((inode.number - 1) * inodeBytes), node, fields);
    }

    const groups = new Groups(this.#file.end / blockBytes, count);
    for (const [first, blocks] of this.#used) groups.useBlocks(first, blocks);
    for (const [{ type }, { number }] of inodes) if (type === 'directory') groups.countDirectory(number);
    await this.#file.append(groups.tables(table));
    await this.#file.flush();
    const uuid = this.#file.hash.copy().update(salt).digest().subarray(0, 16);
    await this.#file.finish(groups.head(uuid), groups.bytes);
    return { path: this.#file.path, id: uuid.toString('hex'), bytes: groups.bytes };
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.#file[Symbol.asyncDispose]();
  }

  /** A directory's entries get numbers in a row, so that a listing reads few blocks of the table. */
  async #numberInodes(root: DirectoryNode): Promise<Map<TreeNode, Inode>> {
    const inodes = new Map<TreeNode, Inode>([
      [root, { number: rootInode, path: '', parent: rootInode, links: 2 }],
    ]);
    for (const [directory, parent] of inodes) {
      if (directory.type !== 'directory') continue;
      for (const [name, { node }] of directory.entries) {
        await this.#workspace.pace();
        const [path, number] = [`${parent.path}/${name}`, firstFreeInode + inodes.size - 1];
        const inode = inodes.get(node) ?? { number, path, parent: parent.number, links: 0 };
        inodes.set(node, inode);
        if (++inode.links > maxLinks) throw invalidEntry(path, `is one of over ${maxLinks} links to a file`);
        if (node.type !== 'directory') continue;
        // Its "." and its "..".
        inode.links++;
        parent.links++;
      }
    }
    return inodes;
  }

  async #store(node: TreeNode, inode: Inode, inodes: ReadonlyMap<TreeNode, Inode>): Promise<InodeFields> {
    let blocks = 0;
    const use = ({ offset, size }: Content): [number, number] => {
      const run: [number, number] = [offset / blockBytes, Math.ceil(size / blockBytes)];
      this.#used.push(run);
      blocks += run[1];
      return run;
    };
    const storeBlock = async (block: Buffer): Promise<number> => use(await this.append([block]))[0];

    const data = await this.#dataOf(node, inodes);
    const isInline = Buffer.isBuffer(data);
    return {
      // One stands for "too many to count", which only a directory can reach.
      links: inode.links > maxLinks ? 1 : inode.links,
      size: isInline ? (node.type === 'symlink' ? data.length : 0) : data.size,
      map: isInline ? data : await extentMap(...use(data), storeBlock),
      hasExtents: !isInline,
      xattrBlock: node.xattrs ? await storeBlock(xattrBlock(inode.path, node.xattrs)) : 0,
      blocks,
    };
  }

  /** A place in this file, or bytes that go into the inode itself. */
  async #dataOf(node: TreeNode, inodes: ReadonlyMap<TreeNode, Inode>): Promise<Content | Buffer> {
    switch (node.type) {
      case 'file':
        return node.source === this.#file.path ? node : this.#file.copy(node);
      case 'directory':
        return this.append(directoryBlocks(entriesOf(node, inodes)));
      case 'symlink':
        return node.target.length < mapBytes ? pathBytes(node.target) : this.append([pathBytes(node.target)]);
      default:
        return deviceMap(node.device);
    }
  }
}

export async function writeFileSystem(
  tree: Tree,
  path: string,
  workspace: Workspace,
  salt?: string,
): Promise<FileSystem> {
  await using writer = await Ext4Writer.create(path, workspace);
  return await writer.finish(tree, salt);
}

/** Of one that was written earlier. */
export async function describeFileSystem(path: string): Promise<FileSystem> {
  return { path, id: (await readHead(path, 16, uuidAt)).toString('hex'), bytes: (await stat(path)).size };
}

/** A source directory is often private, which the guest's root must not be. e2fsck demands lost+found. */
function rootOf({ root }: Tree): DirectoryNode {
  const lostAndFound = { node: { ...emptyDirectory(), mode: 0o700 }, layer: 0 };
  return { ...root, mode: 0o755, entries: new Map([['lost+found', lostAndFound], ...root.entries]) };
}

function* entriesOf(
  directory: DirectoryNode,
  inodes: ReadonlyMap<TreeNode, Inode>,
): Generator<DirectoryEntry> {
  const { number, parent } = inodes.get(directory) as Inode;
  yield { name: '.', inode: number, type: 'directory' };
  yield { name: '..', inode: parent, type: 'directory' };
  for (const [name, { node }] of directory.entries) {
    yield { name, inode: (inodes.get(node) as Inode).number, type: node.type };
  }
}
