import { blockBytes } from './data-file.js';
import { invalidEntry, type RawPath, type Xattrs } from './tree.js';

/** ext4 stores a name's prefix as a number. The names of access lists are all prefix. */
const prefixes: readonly { prefix: string; index: number; isAcl?: boolean }[] = [
  { prefix: 'user.', index: 1 },
  { prefix: 'system.posix_acl_access', index: 2, isAcl: true },
  { prefix: 'system.posix_acl_default', index: 3, isAcl: true },
  { prefix: 'trusted.', index: 4 },
  { prefix: 'security.', index: 6 },
];
const headerBytes = 32;
const entryBytes = 16;
const maxNameBytes = 255;
const namedAclTags: readonly number[] = [0x02, 0x08];

/** Overlay's own would steer the guest's overlay, and a label is that of the machine which built the image. */
export function isKept(name: string): boolean {
  return prefixOf(name) !== undefined && !name.startsWith('trusted.overlay.') && name !== 'security.selinux';
}

function prefixOf(name: string): (typeof prefixes)[number] | undefined {
  return prefixes.find(
    ({ prefix, isAcl }) => name.startsWith(prefix) && (name === prefix) === Boolean(isAcl),
  );
}

/** The block that holds one inode's extended attributes: entries from the front, and values from the back. */
export function xattrBlock(path: RawPath, xattrs: Xattrs): Buffer {
  const entries = xattrs.map(([fullName, text]) => {
    const { prefix, index, isAcl } = prefixOf(fullName) as (typeof prefixes)[number];
    if (fullName.length > maxNameBytes || fullName.includes('\0'))
      throw invalidEntry(path, 'has an extended attribute with an impossible name');
    const [name, value] = [Buffer.from(fullName.slice(prefix.length), 'latin1'), Buffer.from(text, 'latin1')];
    return { index, name, value: isAcl ? toStoredAcl(path, value) : value };
  });
  // The kernel stops searching at the first entry that sorts later.
  entries.sort((a, b) => a.index - b.index || a.name.length - b.name.length || a.name.compare(b.name));

  const block = Buffer.alloc(blockBytes);
  block.writeUInt32LE(0xea020000, 0);
  block.writeUInt32LE(1, 4); // h_refcount
  block.writeUInt32LE(1, 8); // h_blocks
  let [at, valueAt] = [headerBytes, blockBytes];
  for (const { index, name, value } of entries) {
    const next = at + entryBytes + padded(name.length);
    valueAt -= padded(value.length);
    // Four zeros end the list.
    if (next + 4 > valueAt) throw invalidEntry(path, 'has more than 4 KiB of extended attributes');
    block.writeUInt8(name.length, at);
    block.writeUInt8(index, at + 1);
    block.writeUInt16LE(value.length && valueAt, at + 2);
    block.writeUInt32LE(value.length, at + 8);
    name.copy(block, at + entryBytes);
    value.copy(block, valueAt);
    block.writeInt32LE(hashOf(name, block.subarray(valueAt, valueAt + padded(value.length))), at + 12);
    at = next;
  }
  return block;
}

/** The system call's form is version 2, with an id in every entry. ext4's is version 1, with ids where needed. */
function toStoredAcl(path: RawPath, acl: Buffer): Buffer {
  if (acl.length % 8 !== 4 || acl.readUInt32LE(0) !== 2)
    throw invalidEntry(path, 'has a damaged access list');
  const parts: Buffer[] = [Buffer.from([1, 0, 0, 0])];
  for (let at = 4; at < acl.length; at += 8) {
    parts.push(acl.subarray(at, at + (namedAclTags.includes(acl.readUInt16LE(at)) ? 8 : 4)));
  }
  return Buffer.concat(parts);
}

function hashOf(name: Buffer, value: Buffer): number {
  let hash = 0;
  for (const byte of name) hash = (hash << 5) ^ (hash >>> 27) ^ byte;
  for (let at = 0; at < value.length; at += 4) hash = (hash << 16) ^ (hash >>> 16) ^ value.readInt32LE(at);
  return hash;
}

function padded(length: number): number {
  return (length + 3) & ~3;
}
