import { createHash } from 'node:crypto';
import { join } from 'node:path';
import type { BuildCache } from './cache.js';
import { costOf } from './changes.js';
import { blockBytes } from './data-file.js';
import { describeFileSystem, type FileSystem, writeFileSystem } from './ext4-writer.js';
import { fileSystemFile, type Layer, standAlone } from './layers.js';
import type { RootContents } from './root-source.js';
import { topLayer } from './top-layer.js';
import type { Content, Tree, TreeNode } from './tree.js';
import type { Workspace } from './workspace.js';

/** Each device slows every start of a sandbox a little, so a smaller layer is cheaper to copy. */
const minLayerBytes = 256 * 1024;

/** Layers that lie on one device, the lowest first. */
type Bundle = readonly Layer[];

/**
 * Gives a root as at most `maxDevices` file systems for an overlay, the topmost first. The top is the image's
 * own, and holds the files of the smallest layers. `gc` keeps the cache's entries in `alsoNeeded` while the top is in use.
 */
export async function makeLayeredRoot(
  { tree, layers }: RootContents,
  maxDevices: number,
  cache: BuildCache,
  workspace: Workspace,
  alsoNeeded: readonly string[] = [],
): Promise<FileSystem[]> {
  const bundles = bundle(await layersWorthADevice(tree, layers, workspace), maxDevices - 1);
  const trees: Tree[] = [];
  const below: FileSystem[] = [];
  for (const members of bundles) {
    const changes = members.flatMap((layer) => layer.changes);
    const own = await standAlone(changes, workspace);
    trees.push(own);
    below.unshift(await fileSystemOf(members, own, cache, workspace));
  }

  // No snapshot links to a layer that was copied, and the next image on this base must still find it.
  const copied = layers.filter(({ path }) => !below.some((used) => used.path === path));
  const needs = [...new Set([...copied.map(({ key }) => key), ...alsoNeeded])];
  const dir = await workspace.newDirectory();
  const wanted = await topLayer(tree, trees, workspace);
  const top = await writeFileSystem(wanted, join(dir, fileSystemFile), workspace, needs.join());
  const shared = await cache.share(`top1-${top.id}`, dir, [fileSystemFile], needs);
  return [{ ...top, path: join(shared, fileSystemFile) }, ...below];
}

/** By what the image shows of each. */
async function layersWorthADevice(
  tree: Tree,
  layers: readonly Layer[],
  workspace: Workspace,
): Promise<Layer[]> {
  const shownBytes = new Map<Content['source'], number>();
  const seen = new Set<TreeNode>();
  for (const [, node] of tree.walk()) {
    await workspace.pace();
    if (node.type !== 'file' || seen.has(node)) continue;
    seen.add(node);
    const bytes = Math.ceil(node.size / blockBytes) * blockBytes;
    shownBytes.set(node.source, (shownBytes.get(node.source) ?? 0) + bytes);
  }
  return layers.filter(({ path }) => (shownBytes.get(path) ?? 0) >= minLayerBytes);
}

/**
 * When the devices run out, the two smallest bundles become one. No choice depends on a later layer, so images
 * on one base arrive at the same bundles. Where this changes the order of files, the top puts it right.
 */
function bundle(layers: readonly Layer[], maxBundles: number): Bundle[] {
  let bundles: { members: Bundle; bytes: number }[] = [];
  for (const layer of layers) {
    if (bundles.length >= maxBundles) {
      const smallest = bundles.toSorted((a, b) => a.bytes - b.bytes).slice(0, 2);
      const merged = {
        members: layers.filter((each) => smallest.some(({ members }) => members.includes(each))),
        bytes: smallest.reduce((sum, { bytes }) => sum + bytes, 0),
      };
      const upper = bundles.findLast((each) => smallest.includes(each));
      bundles = bundles.flatMap((each) => (each === upper ? merged : smallest.includes(each) ? [] : each));
    }
    bundles.push({ members: [layer], bytes: layer.changes.reduce((sum, each) => sum + costOf(each)[0], 0) });
  }
  return bundles.map(({ members }) => members);
}

async function fileSystemOf(
  members: Bundle,
  tree: Tree,
  cache: BuildCache,
  workspace: Workspace,
): Promise<FileSystem> {
  const [only] = members;
  if (only && members.length === 1) return { path: only.path, id: only.id, bytes: only.bytes };
  const hash = createHash('sha256').update(members.map((layer) => layer.key).join());
  const key = `bundle1-${hash.digest('hex')}`;
  let dir = await cache.take(key, [fileSystemFile]);
  if (dir === undefined) {
    const made = await workspace.newDirectory();
    await writeFileSystem(tree, join(made, fileSystemFile), workspace, key);
    dir = await cache.share(key, made, [fileSystemFile]);
  }
  return describeFileSystem(join(dir, fileSystemFile));
}
