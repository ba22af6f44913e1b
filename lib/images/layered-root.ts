import { writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { type BuildCache, needsFile } from './cache.js';
import { blockBytes } from './data-file.js';
import { type FileSystem, writeFileSystem } from './ext4-writer.js';
import { fileSystemFile, type Layer, standAlone } from './layers.js';
import type { RootContents } from './root-source.js';
import { topLayer } from './top-layer.js';
import type { Content, Tree, TreeNode } from './tree.js';
import type { Workspace } from './workspace.js';

/** Each device slows every start of a sandbox a little, so a smaller layer is cheaper to copy. */
const minLayerBytes = 256 * 1024;

/**
 * Gives a root as at most `maxDevices` file systems for an overlay, the topmost first. The largest layers are
 * used as they are, and the files of the others are copied into the top.
 */
export async function makeLayeredRoot(
  { tree, layers }: RootContents,
  maxDevices: number,
  cache: BuildCache,
  workspace: Workspace,
): Promise<FileSystem[]> {
  const used = await largestLayers(tree, layers, maxDevices - 1, workspace);
  const lower: Tree[] = [];
  for (const { changes } of used) lower.push(await standAlone(changes, workspace));

  // No snapshot links to the copied layers, and the next image on this base must still find them.
  const needs = layers.flatMap((layer) => (used.includes(layer) ? [] : [`${layer.key}\n`])).join('');
  const dir = await workspace.newDirectory();
  await writeFile(join(dir, needsFile), needs);
  const top = await writeFileSystem(await topLayer(tree, lower, workspace), join(dir, fileSystemFile), workspace, needs);
  const shared = await cache.share(`top1-${top.id}`, dir, [fileSystemFile, needsFile]);
  const below = used.map(({ path, id, bytes }) => ({ path, id, bytes })).reverse();
  return [{ ...top, path: join(shared, fileSystemFile) }, ...below];
}

/** By what the image shows of each, and in the image's order. */
async function largestLayers(
  tree: Tree,
  layers: readonly Layer[],
  count: number,
  workspace: Workspace,
): Promise<Layer[]> {
  const shownBytes = new Map<Content['source'], number>(layers.map(({ path }) => [path, 0]));
  const seen = new Set<TreeNode>();
  for (const [, node] of tree.walk()) {
    await workspace.pace();
    if (node.type !== 'file' || seen.has(node)) continue;
    seen.add(node);
    const before = shownBytes.get(node.source);
    if (before !== undefined) shownBytes.set(node.source, before + Math.ceil(node.size / blockBytes) * blockBytes);
  }
  const bytesOf = ({ path }: Layer): number => shownBytes.get(path) ?? 0;
  const largest = layers
    .filter((layer) => bytesOf(layer) >= minLayerBytes)
    .sort((a, b) => bytesOf(b) - bytesOf(a))
    .slice(0, count);
  return layers.filter((layer) => largest.includes(layer));
}
