import { createReadStream, type Stats } from 'node:fs';
import { lstat, readdir, readlink, stat } from 'node:fs/promises';
import { basename, join, posix } from 'node:path';
import { VmforkError } from '../../base/errors.js';
import type { Context } from '../context.js';
import { call } from '../daemon.js';
import { entryAt, type GuestPath } from './guest-path.js';
import type { Tally } from './tally.js';

/** Copies files and trees of the host's into a guest, to where `cp -r` would put them. */
export async function upload(
  context: Context,
  sources: readonly string[],
  to: GuestPath,
  tally: Tally,
): Promise<void> {
  const found = await Promise.all(sources.map(async (source) => [source, await stat(source)] as const));
  const existing = await entryAt(context, to);
  const isInto = existing ? existing.type === 'dir' : sources.length > 1 || to.path.endsWith('/');
  if (!isInto && (sources.length > 1 || (existing && found[0]?.[1].isDirectory()))) {
    throw new VmforkError('INVALID_FILE', `${to.path} in the guest is not a directory. Name one that is.`);
  }

  const copy = async (source: string, status: Stats, path: string, isNamed: boolean): Promise<void> => {
    const entry = { ...to, path, mode: status.mode & 0o777 };
    if (status.isSymbolicLink()) {
      await call(context, 'makeLink', { ...to, path, target: await readlink(source) });
    } else if (status.isDirectory()) {
      await call(context, 'makeDir', entry);
      for (const name of await readdir(source)) {
        // Not join(), which would drop a ".." that follows a link.
        const inner = `${source}/${name}`;
        await copy(inner, await lstat(inner), posix.join(path, name), false);
      }
    } else if (status.isFile() || isNamed) {
      const mode = status.isFile() ? entry.mode : 0o644;
      await call(context, 'writeFile', { ...entry, mode }, { input: counting(source, tally) });
      tally.files++;
    } else context.output.note(`Left out ${join(source)}, which is not a file, a directory or a link.`);
  };
  for (const [source, status] of found) {
    const name = basename(source) === '..' ? '.' : basename(source);
    await copy(source, status, isInto ? posix.join(existing?.path ?? to.path, name) : to.path, true);
  }
}

async function* counting(path: string, tally: Tally): AsyncGenerator<Buffer> {
  for await (const chunk of createReadStream(path, { highWaterMark: 2 ** 18 })) {
    tally.add(chunk.length);
    yield chunk;
  }
}
