// Finds what the sources of a COPY or ADD name.
import { posix } from 'node:path';
import { VmforkError } from '../../base/errors.js';
import { pathBytes, type RawPath, type TreeNode, toRawPath } from '../tree.js';
import { hasWildcards, matches, pathPattern } from './glob.js';
import { type Files, namesIn, resolve, shown, sortedEntries } from './paths.js';
import { quoted } from './place.js';

export interface Source {
  /** What a file is called in a directory that it is copied to. */
  name: RawPath;
  /** Never a link: one that is named is followed. */
  node: TreeNode;
}

const remote = /^(https?|git|ssh):\/\/|^[\w-]+@[\w.-]+:/;

export function refuseRemote(source: string): void {
  if (!remote.test(source)) return;
  const message = `${quoted(source)} is a URL or a git repository, which is not supported. Fetch it in a RUN, or put it in the context.`;
  throw new VmforkError('UNSUPPORTED', message);
}

/** As in Docker, a wildcard may match nothing, and ".." stops at the root. `from` is absent for the context. */
export async function findSources(
  files: Files,
  pattern: string,
  from: string | undefined,
): Promise<Source[]> {
  refuseRemote(pattern);
  const follow = async (path: RawPath): Promise<TreeNode> => {
    const { node } = await resolve(files, path);
    if (node) return node;
    const message =
      from === undefined
        ? `${shown(path)} is not in the context. Check the path and .dockerignore, and that no link leads outside.`
        : `${shown(path)} is not in ${from}. Check the path, which starts at the root and not at its WORKDIR.`;
    throw new VmforkError('FILE_NOT_FOUND', message, { path: pathBytes(path).toString() });
  };

  const parts = namesIn(posix.join('/', pattern));
  const firstWild = parts.findIndex(hasWildcards);
  const fixed = toRawPath(parts.splice(0, firstWild < 0 ? parts.length : firstWild).join('/'));
  let found: [RawPath, TreeNode][] = [[fixed, await follow(fixed)]];
  for (const part of parts) {
    const [tokens, parents] = [pathPattern(part, false), found];
    found = [];
    for (const [path, parent] of parents) {
      for (const [name, node] of parent.type === 'directory' ? await sortedEntries(files, parent) : []) {
        if (matches(tokens, [...pathBytes(name).toString()])) found.push([posix.join(path, name), node]);
      }
    }
  }
  const sources: Source[] = [];
  for (const [path] of found) sources.push({ name: posix.basename(path), node: await follow(path) });
  return sources;
}
