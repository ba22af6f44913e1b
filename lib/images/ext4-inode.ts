// Inodes, and the blocks that hang from them. Field names are those of Linux's fs/ext4/ext4.h.
import { constants } from 'node:fs';
import { blockBytes } from './data-file.js';
import { toInodeTime } from './file-time.js';
import type { RawPath, TreeNode } from './tree.js';

export interface InodeFields {
  links: number;
  size: number;
  /** Of data, extents and attributes. */
  blocks: number;
  /** i_block: the root of an extent tree, a short link's target or a device's number. */
  map: Buffer;
  hasExtents: boolean;
  xattrBlock: number;
}

export interface DirectoryEntry {
  name: RawPath;
  inode: number;
  type: TreeNode['type'];
}

export const inodeBytes = 256;
export const extraInodeBytes = 32;
export const mapBytes = 60;
export const maxLinks = 65_000;

const types: Readonly<Record<TreeNode['type'], { mode: number; inDirectory: number }>> = {
  file: { mode: constants.S_IFREG, inDirectory: 1 },
  directory: { mode: constants.S_IFDIR, inDirectory: 2 },
  'character-device': { mode: constants.S_IFCHR, inDirectory: 3 },
  'block-device': { mode: constants.S_IFBLK, inDirectory: 4 },
  fifo: { mode: constants.S_IFIFO, inDirectory: 5 },
  symlink: { mode: constants.S_IFLNK, inDirectory: 7 },
};
const extentsFlag = 0x80000;
const maxExtentBlocks = 32_768;
/** An extent, a pointer to a block of them and a header all have this size. */
const recordBytes = 12;

export function writeInode(into: Buffer, node: TreeNode, fields: InodeFields): void {
  const split = (value: number, lowAt: number, highAt: number, lowBytes: number, highBytes: number): void => {
    into.writeUIntLE(value % 256 ** lowBytes, lowAt, lowBytes);
    into.writeUIntLE(Math.floor(value / 256 ** lowBytes), highAt, highBytes);
  };
  into.writeUInt16LE(types[node.type].mode | (node.type === 'symlink' ? 0o777 : node.mode), 0);
  split(node.uid, 0x02, 0x78, 2, 2);
  split(node.gid, 0x18, 0x7a, 2, 2);
  split(fields.size, 0x04, 0x6c, 4, 4);
  split((fields.blocks * blockBytes) / 512, 0x1c, 0x74, 4, 2);
  const [time, extraTime] = toInodeTime(node.mtimeSeconds);
  for (const at of [0x08, 0x0c, 0x10]) into.writeInt32LE(time, at); // i_atime, i_ctime, i_mtime
  for (const at of [0x84, 0x88, 0x8c]) into.writeUInt32LE(extraTime, at); // their _extra fields
  into.writeUInt16LE(fields.links, 0x1a);
  into.writeUInt32LE(fields.hasExtents ? extentsFlag : 0, 0x20);
  fields.map.copy(into, 0x28);
  into.writeUInt32LE(fields.xattrBlock, 0x68);
  into.writeUInt16LE(extraInodeBytes, 0x80);
}

/** A number that fits 16 bits goes into the first word, and any other into the second. */
export function deviceMap(device: number): Buffer {
  const map = Buffer.alloc(8);
  map.writeUInt32LE(device, device < 2 ** 16 ? 0 : 4);
  return map;
}

/** Maps one run of blocks. `store` gets the tree's own blocks, which only a file of over 512 MiB needs. */
export async function extentMap(
  first: number,
  count: number,
  store: (block: Buffer) => Promise<number>,
): Promise<Buffer> {
  let records: Buffer[] = [];
  for (let done = 0; done < count; done += maxExtentBlocks) {
    const extent = Buffer.alloc(recordBytes);
    extent.writeUInt32LE(done, 0);
    extent.writeUInt16LE(Math.min(maxExtentBlocks, count - done), 4);
    extent.writeUInt32LE(first + done, 8);
    records.push(extent);
  }
  let depth = 0;
  for (; records.length > capacityOf(mapBytes); depth++) {
    const pointers: Buffer[] = [];
    while (records.length > 0) {
      const some = records.splice(0, capacityOf(blockBytes));
      const pointer = Buffer.alloc(recordBytes);
      some[0]?.copy(pointer, 0, 0, 4);
      pointer.writeUInt32LE(await store(extentNode(some, depth, blockBytes)), 4);
      pointers.push(pointer);
    }
    records = pointers;
  }
  return extentNode(records, depth, mapBytes);
}

function extentNode(records: readonly Buffer[], depth: number, bytes: number): Buffer {
  const header = Buffer.alloc(recordBytes);
  header.writeUInt16LE(0xf30a, 0);
  header.writeUInt16LE(records.length, 2);
  header.writeUInt16LE(capacityOf(bytes), 4);
  header.writeUInt16LE(depth, 6);
  return Buffer.concat([header, ...records], bytes);
}

function capacityOf(bytes: number): number {
  return Math.floor(bytes / recordBytes) - 1;
}

/** The last entry of each block reaches to its end. */
export function* directoryBlocks(entries: Iterable<DirectoryEntry>): Generator<Buffer, void> {
  let [block, at, last] = [Buffer.alloc(blockBytes), 0, 0];
  const close = (): Buffer => {
    block.writeUInt16LE(blockBytes - last, last + 4);
    return block;
  };
  for (const { name, inode, type } of entries) {
    const length = (8 + name.length + 3) & ~3;
    if (at + length > blockBytes) {
      yield close();
      [block, at] = [Buffer.alloc(blockBytes), 0];
    }
    block.writeUInt32LE(inode, at);
    block.writeUInt16LE(length, at + 4);
    block.writeUInt8(name.length, at + 6);
    block.writeUInt8(types[type].inDirectory, at + 7);
    block.write(name, at + 8, 'latin1');
    [last, at] = [at, at + length];
  }
  yield close();
}
