// The three ways in which a tar's pax records hold extended attributes.
import { isKept } from './ext4-xattrs.js';
import type { TarHeader } from './tar.js';
import { type Attributes, invalidEntry, type RawPath } from './tree.js';

const plainPrefix = 'SCHILY.xattr.';
const base64Prefix = 'LIBARCHIVE.xattr.';
/** For an entry without an id, and for one with. */
const aclTags: Readonly<Record<string, readonly number[]>> = { u: [1, 2], g: [4, 8], m: [16], o: [32] };
const maskTag = 16;
const noId = 2 ** 32 - 1;

/** An access list also decides the group's bits of the mode. Container engines ignore a layer's lists in text. */
export function modeAndXattrs(
  { path, mode, pax }: TarHeader,
  isLayer: boolean,
): Pick<Attributes, 'mode' | 'xattrs'> {
  const decode = (name: string, escapes: RegExp): string =>
    name.replace(escapes, (text) => String.fromCharCode(Number.parseInt(text.slice(1), 16)));
  const found = new Map<string, string>();
  for (const [key, value] of pax) {
    if (key.startsWith(base64Prefix)) {
      if (!/^[A-Za-z0-9+/]*={0,2}$/.test(value)) throw invalidEntry(path, 'has a damaged extended attribute');
      found.set(
        decode(key.slice(base64Prefix.length), /%[0-9a-f]{2}/gi),
        Buffer.from(value, 'base64').toString('latin1'),
      );
    } else if (key.startsWith(plainPrefix)) {
      // bsdtar writes both records. GNU tar escapes only these two characters.
      const name = key.slice(plainPrefix.length);
      if (!pax.has(base64Prefix + name)) found.set(decode(name, /%3D|%25/g), value);
    }
  }
  for (const kind of isLayer ? [] : ['access', 'default']) {
    const [name, text] = [`system.posix_acl_${kind}`, pax.get(`SCHILY.acl.${kind}`)];
    if (!text || found.has(name)) continue;
    const entries = parseAcl(path, text);
    const mask = entries.find(({ tag }) => tag === maskTag);
    // Without a mask, an access list says no more than the mode.
    if (kind === 'access' && !mask) continue;
    if (kind === 'access' && mask) mode = (mode & ~0o70) | (mask.permissions << 3);
    found.set(name, toXattr(entries));
  }
  const xattrs = [...found].filter(([name]) => isKept(name));
  return { mode: mode & 0o7777, ...(xattrs.length > 0 && { xattrs }) };
}

interface AclEntry {
  tag: number;
  permissions: number;
  id: number;
}

/** Entries are such as "user:1000:r-x". bsdtar adds the id after a name, and GNU tar gives only the name. */
function parseAcl(path: RawPath, text: string): AclEntry[] {
  const lines = text.split(/[,\n]/).filter(Boolean);
  const entries = lines.map((line) => {
    const [, kind = '', name = '', letters = '', number = name] =
      /^(user|group|mask|other):([^:]*):([r-][w-][x-])(?::(\d+))?$/.exec(line) ?? [];
    const tag = aclTags[kind.charAt(0)]?.[name === '' ? 0 : 1];
    if (tag === undefined || Number(number) >= noId) throw invalidEntry(path, 'has a damaged access list');
    if (!/^\d*$/.test(number)) {
      throw invalidEntry(
        path,
        "has an access list with names for ids, as tar's --acls writes without --xattrs",
      );
    }
    const permissions = Number.parseInt(letters.replace(/\w/g, '1').replaceAll('-', '0'), 2);
    return { tag, permissions, id: name === '' ? noId : Number(number) };
  });
  return entries.sort((a, b) => a.tag - b.tag || a.id - b.id);
}

/** The form that setxattr(2) takes. */
function toXattr(entries: readonly AclEntry[]): string {
  const bytes = Buffer.alloc(4 + 8 * entries.length);
  bytes.writeUInt32LE(2);
  for (const [index, { tag, permissions, id }] of entries.entries()) {
    bytes.writeUInt16LE(tag, 4 + 8 * index);
    bytes.writeUInt16LE(permissions, 6 + 8 * index);
    bytes.writeUInt32LE(id, 8 + 8 * index);
  }
  return bytes.toString('latin1');
}
