import { posix } from 'node:path';
import { VmforkError } from '../base/errors.js';
import { FormatError } from './byte-reader.js';
import type { Change } from './changes.js';
import { isSparse, type TarEntry, tarEntries } from './tar.js';
import { modeAndXattrs } from './tar-xattrs.js';
import { type Attributes, type Content, invalidEntry, type RawPath, type SpecialNode } from './tree.js';
import type { Budget, Workspace } from './workspace.js';

export interface TarReading {
  workspace: Workspace;
  budget: Budget;
  /** What to call the archive in errors. */
  label: string;
}

interface TarOptions extends TarReading {
  /** In a container image's layer, names that start with `.wh.` remove files, and the end marker is optional. */
  isLayer: boolean;
  /** Says where a file's bytes can be found later. */
  keep(file: TarEntry): Promise<Content> | Content;
}

const whiteoutPrefix = '.wh.';
const opaqueMarker = '.wh..wh..opq';
const maxId = 2 ** 32 - 2;
const maxTargetBytes = 4095;
const specialTypes: Readonly<Record<string, SpecialNode['type']>> = {
  3: 'character-device',
  4: 'block-device',
  6: 'fifo',
};

/** Gives what each entry of an uncompressed tar does. */
export async function* readTar(
  plain: AsyncIterable<Buffer>,
  options: TarOptions,
): AsyncGenerator<Change, void> {
  try {
    for await (const entry of tarEntries(plain, { needsEndMarker: !options.isLayer })) {
      await options.workspace.pace();
      options.budget.spend(entry.size, entry.headerBytes);
      yield await toChange(entry, options);
    }
  } catch (error) {
    if (!(error instanceof FormatError)) throw error;
    const message =
      `${options.label} is not a complete tar archive. ${error.message}. ` +
      'Check that it is a tar, plain or compressed with gzip, bzip2, xz, lz4 or zstd, and that it was not cut short.';
    throw new VmforkError('INVALID_FILE', message, { cause: error });
  }
}

async function toChange(entry: TarEntry, { isLayer, keep }: TarOptions): Promise<Change> {
  const { path, linkTarget: target, type, pax } = entry;
  if (climbsOut(path)) throw invalidEntry(path, 'points outside the root');
  if (`${path}${target}`.includes('\0')) throw invalidEntry(path, 'has a NUL in a name');
  const whiteout = isLayer && toWhiteout(path);
  if (whiteout) return whiteout;
  const isOldSparse = !isSparse(pax) && [...pax.keys()].some((key) => key.startsWith('GNU.sparse.'));
  if (isOldSparse || !/[0-7]/.test(type)) {
    throw invalidEntry(
      path,
      "is of an unsupported kind, such as those of tar's --sparse without --format=pax",
    );
  }

  const attributes = attributesOf(entry, isLayer);
  const special = specialTypes[type];
  if (special)
    return { kind: 'node', path, node: { ...attributes, type: special, device: deviceNumber(entry) } };
  if (type === '5') return { kind: 'directory', path, attributes };
  if (type === '1') {
    if (climbsOut(target)) throw invalidEntry(path, 'is a hard link that points outside the root');
    return { kind: 'link', path, target };
  }
  if (type === '2') {
    if (target === '' || target.length > maxTargetBytes) throw invalidEntry(path, 'has no valid target');
    return { kind: 'node', path, node: { ...attributes, type: 'symlink', target } };
  }
  return { kind: 'node', path, node: { ...attributes, type: 'file', ...(await keep(entry)) } };
}

function climbsOut(path: RawPath): boolean {
  return path.includes('..') && `${posix.normalize(`./${path}`)}/`.startsWith('../');
}

function toWhiteout(path: RawPath): Change | undefined {
  const { dir, base } = posix.parse(path);
  if (base === opaqueMarker) return { kind: 'opaque', path: dir };
  if (!base.startsWith(whiteoutPrefix)) return undefined;
  const name = base.slice(whiteoutPrefix.length);
  if (['', '.', '..'].includes(name)) throw invalidEntry(path, 'is a whiteout that names no file');
  return { kind: 'whiteout', path: `${dir}/${name}` };
}

function attributesOf(entry: TarEntry, isLayer: boolean): Attributes {
  const { path, uid, gid, mtimeSeconds } = entry;
  if (![uid, gid].every((id) => Number.isInteger(id) && id >= 0 && id <= maxId)) {
    throw invalidEntry(path, 'has an impossible owner');
  }
  const { mode, ...xattrs } = modeAndXattrs(entry, isLayer);
  return { mode, uid, gid, mtimeSeconds, ...xattrs };
}

/** As makedev(3), for the 12 and 20 bits that Linux has. */
function deviceNumber({ major, minor }: TarEntry): number {
  return ((minor & 0xff) | ((major & 0xfff) << 8) | ((minor & 0xfff00) << 12)) >>> 0;
}
