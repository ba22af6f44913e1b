// Block groups and the superblock. Field names are those of Linux's fs/ext4/ext4.h.
import { blockBytes } from './data-file.js';
import { extraInodeBytes, inodeBytes } from './ext4-inode.js';

/** Firecracker maps a pmem file in units of this size. It is also room for the descriptors of 8 TiB. */
export const alignmentBytes = 2 ** 21;
export const firstFreeInode = 11;

const perGroup = 8 * blockBytes;
const inodesPerBlock = blockBytes / inodeBytes;
const alignmentBlocks = alignmentBytes / blockBytes;
const descriptorBytes = 32;
const superblockOffset = 1024;
/** Where the UUID lies in the file. */
export const uuidAt: number = superblockOffset + 0x68;

/** ext_attr and sparse_super2, by which there are no spare superblocks among the data. */
const compatibleFeatures = 0x8 | 0x200;
/** filetype, extent and flex_bg, by which the groups' tables may lie anywhere. */
const incompatibleFeatures = 0x2 | 0x40 | 0x200;
/** sparse_super, large_file, huge_file, dir_nlink and extra_isize. */
const readOnlyFeatures = 0x1 | 0x2 | 0x8 | 0x20 | 0x40;

/** The tables that follow a file system's data: all inodes, then the bitmaps of blocks and those of inodes. */
export class Groups {
  readonly #count: number;
  readonly #inodesEach: number;
  readonly #inodes: number;
  readonly #tablesAt: number;
  readonly #blocks: number;
  readonly #bitmaps: Buffer;
  readonly #freeBlocks: number[];
  readonly #directories: number[];

  /** Inodes are in use from the first up to number `inodes`. */
  constructor(dataBlocks: number, inodes: number) {
    const eachOf = (count: number): number => roundUp(inodes / count, inodesPerBlock);
    const endOf = (count: number): number => dataBlocks + count * (eachOf(count) / inodesPerBlock + 2);
    let count = Math.ceil(inodes / perGroup);
    while (endOf(count) > count * perGroup) count++;
    this.#count = count;
    this.#inodesEach = eachOf(count);
    this.#inodes = inodes;
    this.#tablesAt = dataBlocks;
    this.#blocks = roundUp(Math.max(endOf(count), (count - 1) * perGroup + 1), alignmentBlocks);
    this.#bitmaps = Buffer.alloc(2 * count * blockBytes);
    this.#freeBlocks = Array(count).fill(perGroup);
    this.#directories = Array(count).fill(0);

    this.useBlocks(0, 1 + Math.ceil((count * descriptorBytes) / blockBytes));
    this.useBlocks(dataBlocks, endOf(count) - dataBlocks);
    // Bits for what does not exist are set.
    this.useBlocks(this.#blocks, count * perGroup - this.#blocks);
    for (let group = 0; group < count; group++) {
      const start = (count + group) * perGroup;
      setBits(this.#bitmaps, start, start + this.#inodesEach - this.#freeInodes(group));
      setBits(this.#bitmaps, start + this.#inodesEach, start + perGroup);
    }
  }

  get bytes(): number {
    return this.#blocks * blockBytes;
  }

  useBlocks(first: number, count: number): void {
    const end = first + count;
    setBits(this.#bitmaps, first, end);
    for (let group = Math.floor(first / perGroup); group * perGroup < end; group++) {
      const used = Math.min(end, (group + 1) * perGroup) - Math.max(first, group * perGroup);
      (this.#freeBlocks[group] as number) -= used;
    }
  }

  countDirectory(inode: number): void {
    (this.#directories[Math.floor((inode - 1) / this.#inodesEach)] as number)++;
  }

  tables(inodes: Buffer): Buffer[] {
    return [inodes, Buffer.alloc(this.#count * this.#inodesEach * inodeBytes - inodes.length), this.#bitmaps];
  }

  /** The start of the file: the superblock, and in the next block the groups' descriptors. */
  head(uuid: Buffer): Buffer {
    const head = Buffer.alloc(blockBytes + this.#count * descriptorBytes);
    this.#writeSuperblock(head.subarray(superblockOffset), uuid);
    const tableBlocks = this.#inodesEach / inodesPerBlock;
    const bitmapsAt = this.#tablesAt + this.#count * tableBlocks;
    for (let group = 0; group < this.#count; group++) {
      const descriptor = head.subarray(blockBytes + group * descriptorBytes);
      descriptor.writeUInt32LE(bitmapsAt + group, 0);
      descriptor.writeUInt32LE(bitmapsAt + this.#count + group, 4);
      descriptor.writeUInt32LE(this.#tablesAt + group * tableBlocks, 8);
      descriptor.writeUInt16LE(this.#freeBlocks[group] as number, 12);
      descriptor.writeUInt16LE(this.#freeInodes(group), 14);
      descriptor.writeUInt16LE(this.#directories[group] as number, 16);
    }
    return head;
  }

  #freeInodes(group: number): number {
    return Math.min(Math.max((group + 1) * this.#inodesEach - this.#inodes, 0), this.#inodesEach);
  }

  #writeSuperblock(into: Buffer, uuid: Buffer): void {
    const inodes = this.#count * this.#inodesEach;
    const fields: Record<string, [offset: number, bytes: number, value: number]> = {
      s_inodes_count: [0x00, 4, inodes],
      s_blocks_count_lo: [0x04, 4, this.#blocks],
      s_free_blocks_count_lo: [0x0c, 4, this.#freeBlocks.reduce((sum, free) => sum + free)],
      s_free_inodes_count: [0x10, 4, inodes - this.#inodes],
      s_log_block_size: [0x18, 4, Math.log2(blockBytes / 1024)],
      s_log_cluster_size: [0x1c, 4, Math.log2(blockBytes / 1024)],
      s_blocks_per_group: [0x20, 4, perGroup],
      s_clusters_per_group: [0x24, 4, perGroup],
      s_inodes_per_group: [0x28, 4, this.#inodesEach],
      s_max_mnt_count: [0x36, 2, 0xffff],
      s_magic: [0x38, 2, 0xef53],
      s_state: [0x3a, 2, 1],
      s_errors: [0x3c, 2, 1],
      s_rev_level: [0x4c, 4, 1],
      s_first_ino: [0x54, 4, firstFreeInode],
      s_inode_size: [0x58, 2, inodeBytes],
      s_feature_compat: [0x5c, 4, compatibleFeatures],
      s_feature_incompat: [0x60, 4, incompatibleFeatures],
      s_feature_ro_compat: [0x64, 4, readOnlyFeatures],
      s_min_extra_isize: [0x15c, 2, extraInodeBytes],
      s_want_extra_isize: [0x15e, 2, extraInodeBytes],
      s_log_groups_per_flex: [0x174, 1, 4],
    };
    for (const [offset, bytes, value] of Object.values(fields)) into.writeUIntLE(value, offset, bytes);
    uuid.copy(into, uuidAt - superblockOffset);
  }
}

function setBits(bitmap: Buffer, start: number, end: number): void {
  for (let bit = start; bit < end; ) {
    const byte = Math.floor(bit / 8);
    const wholeBytes = bit % 8 === 0 ? Math.floor((end - bit) / 8) : 0;
    if (wholeBytes > 0) bitmap.fill(0xff, byte, byte + wholeBytes);
    else (bitmap[byte] as number) |= 1 << (bit % 8);
    bit += 8 * wholeBytes || 1;
  }
}

function roundUp(value: number, unit: number): number {
  return Math.ceil(value / unit) * unit;
}
