import { chmod, link, readdir, stat, writeFile } from 'node:fs/promises';
import { homedir } from 'node:os';
import { dirname, isAbsolute, join } from 'node:path';
import { hasCode, unless, VmforkError } from '../base/errors.js';
import { makeDirectory } from '../base/make-directory.js';
import { privateDirectory, privateFile, readSmallFile, syncPath, temporaryDirectory } from './file-system.js';

export const storeFormat = 2;

const formatFile = 'format';
const formatText = `vmfork store ${storeFormat}\n`;
export const imageCacheDir = 'image-layers';
export const remoteCacheDir = 'remote-cache';
const subdirectories: readonly string[] = [
  'records',
  'layers',
  'disks',
  'flat',
  'scratch',
  imageCacheDir,
  remoteCacheDir,
];

/** A kept file's path inside the store, which is also its key in the database. */
export const layerFile = (id: string): string => `layers/${id}`;
export const diskFile = (id: string): string => `disks/${id}`;

export const databaseFile = 'records/store.db';

export function defaultStoreDir(): string {
  const { VMFORK_DIR, XDG_DATA_HOME = '' } = process.env;
  const dataHome = isAbsolute(XDG_DATA_HOME) ? XDG_DATA_HOME : join(homedir(), '.local', 'share');
  return VMFORK_DIR || join(dataHome, 'vmfork');
}

export function newerFormatError(dir: string, format: number): VmforkError {
  const message =
    `The store in ${dir} has format ${format}, and this vmfork reads format ${storeFormat}. ` +
    'It was left untouched. Upgrade vmfork, or use another directory.';
  return new VmforkError('UNSUPPORTED_VERSION', message, { path: dir, format });
}

/** Creates the store's directories, or checks them. Nothing is written before the format is known. */
export async function prepareDirectory(dir: string): Promise<void> {
  const created = await makeDirectory(dir);
  const entries = await readdir(dir).catch((error: unknown) => {
    throw hasCode(error, 'ENOTDIR') ? notAStore(dir, 'it is not a directory') : error;
  });
  let format = await readFormat(dir);
  if (!format) {
    const taken = entries.find((name) => subdirectories.includes(name));
    if (taken) throw notAStore(dir, `it holds "${taken}" but no "${formatFile}" file`);
    await writeFormatFile(dir);
    format = (await readFormat(dir)) as number;
  }
  if (format < storeFormat) await raiseFormat(dir);

  const missing = subdirectories.filter((name) => !entries.includes(name));
  for (const name of missing) await makeDirectory(join(dir, name));
  // A directory that holds other things too, such as /tmp, is not ours to close.
  const isOurs = entries.every((name) => name === formatFile || subdirectories.includes(name));
  await Promise.all(
    [...(isOurs ? ['.'] : []), ...subdirectories].map((name) => makePrivate(join(dir, name))),
  );
  if (missing.length > 0) await syncPath(dir);
  for (const path of created) await syncPath(dirname(path));
}

async function readFormat(dir: string): Promise<number | undefined> {
  const path = join(dir, formatFile);
  const text = await readSmallFile(path, 4096, "a store's format file").catch(unless('ENOENT'));
  if (!text) return undefined;
  const format = Number(/^vmfork store ([1-9]\d*)\n/.exec(text.toString())?.[1]);
  if (Number.isNaN(format)) throw notAStore(dir, `its "${formatFile}" file is not vmfork's`);
  if (format > storeFormat) throw newerFormatError(dir, format);
  const { uid } = await stat(path);
  if (uid !== process.geteuid?.()) {
    const message = `The store in ${dir} belongs to user ${uid}. Run as that user, or use another directory.`;
    throw new VmforkError('PERMISSION_DENIED', message, { path: dir });
  }
  return format;
}

/**
 * It comes before the records are migrated, so that no older release starts to use them. One digit is
 * overwritten, which cannot be torn and needs no room.
 */
async function raiseFormat(dir: string): Promise<void> {
  await writeFile(join(dir, formatFile), formatText, { flag: 'r+' });
  await syncPath(join(dir, formatFile));
}

/** It appears whole or not at all, also when several processes create one store at once. */
async function writeFormatFile(dir: string): Promise<void> {
  await using staging = await temporaryDirectory(dir);
  const path = join(staging.path, formatFile);
  await writeFile(path, formatText, { mode: privateFile });
  await syncPath(path);
  await link(path, join(dir, formatFile)).catch(unless('EEXIST'));
  await syncPath(dir);
}

async function makePrivate(path: string): Promise<void> {
  const { mode, uid } = await stat(path);
  if ((mode & 0o077) !== 0 && uid === process.geteuid?.()) await chmod(path, privateDirectory);
}

function notAStore(dir: string, why: string): VmforkError {
  const message = `${dir} is not a vmfork store: ${why}. Use a new or empty directory.`;
  return new VmforkError('INVALID_FILE', message, { path: dir });
}
