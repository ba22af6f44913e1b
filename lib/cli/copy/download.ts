import { lstat, mkdir, open, realpath, rename, rm, stat, symlink } from 'node:fs/promises';
import { dirname, join, posix } from 'node:path';
import { hasCode, unless, VmforkError } from '../../base/errors.js';
import { newId } from '../../base/ids.js';
import type { Context } from '../context.js';
import { call, converse } from '../daemon.js';
import { entryAt, type GuestEntry, type GuestPath } from './guest-path.js';
import type { Tally } from './tally.js';

/**
 * Copies a guest's file or tree to the host, to where `cp -r` would put it. The guest names all that is in the
 * tree, so nothing is written through a link, and set-id bits are dropped.
 */
export async function download(context: Context, from: GuestPath, to: string, tally: Tally): Promise<void> {
  const top = await entryAt(context, from);
  if (!top) throw new VmforkError('FILE_NOT_FOUND', `There is no ${from.path} in the guest. Check the path.`);
  const isDirectory = top.type === 'dir';
  const below = isDirectory
    ? await call(context, 'listFiles', { ...from, path: top.path, depth: 2 ** 11 })
    : [];
  const existing = await stat(to).catch(unless('ENOENT', 'ENOTDIR'));
  const receive = (path: string, file: string, flags: string, mode?: number): Promise<void> =>
    receiveFile(context, { ...from, path }, { file, flags, mode }, tally);
  const copyFile = ({ path, mode, symlinkTarget: target }: GuestEntry, file: string): Promise<void> =>
    replace(file, (partial) => receive(path, partial, 'wx', target === undefined ? mode & 0o777 : 0o666));

  const isInto = existing ? existing.isDirectory() : to.endsWith('/');
  if (isInto) await mkdir(to, { recursive: true });
  const name = posix.basename(from.path).replace(/^(\.\.|~)$/, '.');
  // A device or a pipe, such as /dev/stdout, cannot be replaced.
  if (existing && !isInto && !existing.isFile() && !isDirectory) return receive(top.path, to, 'w');
  const given = existing ? await realpath(to) : to;
  const root = isInto ? join(given, name) : given;
  if (!isDirectory) return copyFile(top, root);

  const made = new Set([top.path]);
  await makeDirectory(root, top.symlinkTarget === undefined ? top.mode : 0o777);
  for (const entry of below) {
    if (!made.has(posix.dirname(entry.path)) || made.has(entry.path)) {
      const message = `The guest listed ${entry.path}, which is in no directory of ${top.path}. Do not trust it.`;
      throw new VmforkError('GUEST_PROTOCOL', message);
    }
    const path = join(root, posix.relative(top.path, entry.path));
    const { symlinkTarget: target } = entry;
    if (target !== undefined) await replace(path, (partial) => symlink(target, partial));
    else if (entry.type === 'dir') await makeDirectory(path, entry.mode).then(() => made.add(entry.path));
    else {
      await copyFile(entry, path).catch((error) => {
        if (!hasCode(error, 'INVALID_FILE')) throw error;
        context.output.note(`Left out ${entry.path}, which is not a file, a directory or a link.`);
      });
    }
  }
}

async function receiveFile(
  context: Context,
  from: GuestPath,
  { file, flags, mode }: { file: string; flags: string; mode: number | undefined },
  tally: Tally,
): Promise<void> {
  const handle = await open(file, flags, mode);
  await converse(context, async (client, options) => {
    // An abort cuts the connection, since bytes have no place for an answer.
    for await (const bytes of await client.readFile(from, { ...options, signal: context.signal })) {
      tally.add(bytes.length);
      await handle.writeFile(bytes);
    }
  }).finally(() => handle.close());
  tally.files++;
}

/** It appears whole or not at all. */
async function replace(path: string, make: (partial: string) => Promise<void>): Promise<void> {
  await stat(dirname(path));
  const partial = join(dirname(path), `.${newId('vmfork')}`);
  try {
    await make(partial);
    await rename(partial, path);
  } catch (error) {
    await rm(partial, { force: true });
    throw error;
  }
}

async function makeDirectory(path: string, mode: number): Promise<void> {
  await mkdir(path, { mode: (mode & 0o777) | 0o700 }).catch(async (error) => {
    if (!hasCode(error, 'EEXIST')) throw error;
    if ((await lstat(path)).isDirectory()) return;
    throw new VmforkError(
      'ALREADY_EXISTS',
      `${path} exists, and is not a directory. Remove it, or copy elsewhere.`,
    );
  });
}
