// The directory that COPY and ADD read. Only what they name is listed, so a large one costs nothing in itself.
import type { BigIntStats } from 'node:fs';
import { lstat, readdir, readlink, realpath, stat } from 'node:fs/promises';
import { join } from 'node:path';
import { unless, VmforkError } from '../../base/errors.js';
import { fromNanoseconds } from '../file-time.js';
import {
  type DirectoryNode,
  emptyDirectory,
  pathBytes,
  type RawPath,
  type TreeNode,
  toRawPath,
} from '../tree.js';
import { Budget, type Workspace } from '../workspace.js';
import { judge, mayHoldExceptions, type Rule, readRules, topVerdict, type Verdict } from './ignore.js';
import type { Files } from './paths.js';
import { invalid } from './place.js';
import { readText } from './text.js';

export interface Context {
  /** A real path. */
  dir: string;
  rules: Rule[];
}

const listedAtOnce = 64;

export async function findContext(dir: string, dockerfile: string): Promise<Context> {
  const statOf = (path: string) => stat(path).catch(unless('ENOENT', 'ENOTDIR'));
  if (!(await statOf(dir))?.isDirectory()) {
    throw new VmforkError('FILE_NOT_FOUND', `The context ${dir} is not a directory. Check the path.`, {
      path: dir,
    });
  }
  const context = { dir: await realpath(dir), rules: [] };
  for (const path of [`${dockerfile}.dockerignore`, join(dir, '.dockerignore')]) {
    if ((await statOf(path))?.isFile()) return { ...context, rules: readRules(await readText(path)) };
  }
  return context;
}

/** The context as it is now, without what is ignored. All of it belongs to root. */
export async function listContext({ dir, rules }: Context, workspace: Workspace): Promise<Files> {
  const root = emptyDirectory();
  const unread = new Map<DirectoryNode, [RawPath, Verdict]>([[root, ['', topVerdict]]]);
  const linked = new Map<string, TreeNode>();
  const budget = new Budget(0);
  const ownDir = toRawPath(await realpath(workspace.dir));
  const onHost = (path: RawPath): RawPath => join(toRawPath(dir), path);

  async function entriesOf(directory: DirectoryNode): Promise<DirectoryNode['entries']> {
    const [path, verdict] = unread.get(directory) ?? [];
    if (path === undefined || !verdict) return directory.entries;
    unread.delete(directory);
    if (onHost(path) === ownDir) {
      if (verdict.isIgnored) return directory.entries;
      throw invalid(`The store lies inside the context, ${dir}. Move it, or list it in .dockerignore.`);
    }
    const listing = readdir(pathBytes(onHost(path)), 'latin1');
    const names = (await (verdict.isIgnored ? listing.catch(unless('EACCES')) : listing)) ?? [];
    for (let at = 0; at < names.length; at += listedAtOnce) {
      const some = names.slice(at, at + listedAtOnce);
      const nodes = await Promise.all(some.map((name) => visit(join(path, name), verdict)));
      for (const [index, node] of nodes.entries()) {
        if (node) directory.entries.set(some[index] as RawPath, { node, layer: 0 });
      }
    }
    return directory.entries;
  }

  async function visit(path: RawPath, parent: Verdict): Promise<TreeNode | undefined> {
    await workspace.pace();
    budget.spend(0, path.length);
    const text = pathBytes(path).toString();
    const verdict = judge(rules, text, parent);
    if (verdict.isIgnored && !mayHoldExceptions(rules, text)) return undefined;
    const source = pathBytes(onHost(path));
    const stats = await lstat(source, { bigint: true }).catch(unless('ENOENT'));
    const node = stats && (await describe(source, stats));
    if (node?.type === 'directory') {
      unread.set(node, [path, verdict]);
      return verdict.isIgnored && (await entriesOf(node)).size === 0 ? undefined : node;
    }
    if (!stats || !node || verdict.isIgnored) return undefined;
    const identity = `${stats.dev}:${stats.ino}`;
    if (stats.nlink > 1n && !linked.has(identity)) linked.set(identity, node);
    return linked.get(identity) ?? node;
  }

  return { root, entriesOf };
}

/** Sockets and devices are left out. */
async function describe(source: Buffer, stats: BigIntStats): Promise<TreeNode | undefined> {
  const mtimeSeconds = fromNanoseconds(stats.mtimeNs);
  const attributes = { mode: Number(stats.mode) & 0o7777, uid: 0, gid: 0, mtimeSeconds };
  if (stats.isDirectory()) return emptyDirectory(attributes);
  if (stats.isFile()) return { ...attributes, type: 'file', source, offset: 0, size: Number(stats.size) };
  if (stats.isSymbolicLink())
    return { ...attributes, type: 'symlink', target: await readlink(source, 'latin1') };
  return stats.isFIFO() ? { ...attributes, type: 'fifo', device: 0 } : undefined;
}
