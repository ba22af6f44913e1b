import { posix } from 'node:path';
import type { Readable } from 'node:stream';
import { extract, type Header } from 'tar-stream';
import { VmforkError } from '../base/errors.js';
import { throwIfAborted } from '../base/waiting.js';
import { type Attributes, emptyDirectory, invalidEntry, type RawPath, type Tree, toRawPath } from './tree.js';
import type { Budget, Workspace } from './workspace.js';

export interface TarDestination {
  tree: Tree;
  workspace: Workspace;
  budget: Budget;
  /** What to call the archive in errors. */
  label: string;
  /** In a container image's layer, names that start with `.wh.` remove files, and the end marker is optional. */
  isLayer: boolean;
}

type Pax = Readonly<Record<string, string | undefined>>;
type TarEntry = AsyncIterable<Uint8Array> & { header: Header };

const whiteoutPrefix = '.wh.';
const opaqueMarker = '.wh..wh..opq';
const blockBytes = 512;
const maxId = 2 ** 32 - 2;
const maxTargetBytes = 4095;

/** Adds the entries of an uncompressed tar to a tree. */
export async function readTar(plain: Readable, destination: TarDestination): Promise<void> {
  const entries = extract({ filenameEncoding: 'latin1' } as object);
  plain.on('error', (error) => entries.destroy(error)).pipe(entries as unknown as NodeJS.WritableStream);
  let bytesRead = 0;
  let entriesEnd = 0;
  plain.on('data', (chunk: Buffer) => {
    bytesRead += chunk.length;
  });
  try {
    for await (const entry of entries) {
      const { size, type } = entry.header;
      const { byteOffset } = entry.header as Header & { byteOffset: number };
      entriesEnd = byteOffset + (type === 'directory' ? 0 : size);
      throwIfAborted(destination.workspace.signal);
      destination.budget.spend(size);
      await addEntry(entry as TarEntry, destination);
      entry.resume();
    }
    // The parser accepts an archive that was cut between two entries.
    if (!destination.isLayer && bytesRead - entriesEnd < blockBytes) throw new Error('No end marker');
  } catch (error) {
    // Any other error comes from the parser, and is about the format.
    if (error instanceof VmforkError || (error as NodeJS.ErrnoException).syscall) throw error;
    const message =
      `${destination.label} is not a complete tar archive. ` +
      'Check that it is a tar, plain or compressed with gzip, bzip2, xz, lz4 or zstd, and that it was not cut short.';
    throw new VmforkError('INVALID_FILE', message, { cause: error });
  }
}

async function addEntry(entry: TarEntry, { tree, workspace, isLayer }: TarDestination): Promise<void> {
  const { header } = entry;
  const pax = (header.pax ?? {}) as Pax;
  // Names in pax records have been decoded as UTF-8; the others are still bytes.
  const path = pax.path ? toRawPath(pax.path) : header.name;
  const target = pax.linkpath ? toRawPath(pax.linkpath) : (header.linkname ?? '');
  if (climbsOut(path)) throw invalidEntry(path, 'points outside the root');
  if (isLayer && applyWhiteout(tree, path)) return;
  if (header.type === null || Object.keys(pax).some((key) => key.startsWith('GNU.sparse.'))) {
    throw invalidEntry(path, "is of an unsupported kind, such as the files of tar's --sparse");
  }

  const attributes = attributesOf(path, header, pax);
  switch (header.type) {
    case 'directory':
      return tree.add(path, emptyDirectory(attributes));
    case 'link':
      if (climbsOut(target)) throw invalidEntry(path, 'is a hard link that points outside the root');
      return tree.addHardLink(path, target);
    case 'symlink':
      if (target === '' || target.length > maxTargetBytes) throw invalidEntry(path, 'has no valid target');
      return tree.add(path, { ...attributes, type: 'symlink', target });
    case 'file':
    case 'contiguous-file': {
      const content = await workspace.store(entry);
      return tree.add(path, { ...attributes, type: 'file', size: header.size, content });
    }
    default:
      return tree.add(path, { ...attributes, type: header.type, device: deviceNumber(header) });
  }
}

function climbsOut(path: RawPath): boolean {
  return `${posix.normalize(`./${path}`)}/`.startsWith('../');
}

function applyWhiteout(tree: Tree, path: RawPath): boolean {
  const { dir, base } = posix.parse(path);
  if (base === opaqueMarker) tree.hideContents(dir);
  else if (base.startsWith(whiteoutPrefix)) {
    const name = base.slice(whiteoutPrefix.length);
    if (['', '.', '..'].includes(name)) throw invalidEntry(path, 'is a whiteout that names no file');
    tree.hide(`${dir}/${name}`);
  } else return false;
  return true;
}

function attributesOf(path: RawPath, header: Header, pax: Pax): Attributes {
  const uid = Number(pax.uid ?? header.uid);
  const gid = Number(pax.gid ?? header.gid);
  if (![uid, gid].every((id) => Number.isInteger(id) && id >= 0 && id <= maxId)) {
    throw invalidEntry(path, 'has an impossible owner');
  }
  const mtimeSeconds = Math.floor(Number(pax.mtime ?? header.mtime.getTime() / 1000)) || 0;
  return { mode: header.mode & 0o7777, uid, gid, mtimeSeconds };
}

/** As makedev(3), for the 12 and 20 bits that Linux has. */
function deviceNumber({ devmajor, devminor }: Header): bigint {
  const major = BigInt(devmajor & 0xfff);
  const minor = BigInt(devminor & 0xfffff);
  return (minor & 0xffn) | (major << 8n) | ((minor >> 8n) << 20n);
}
