import { realpath, stat } from 'node:fs/promises';
import { basename, dirname, join, resolve } from 'node:path';
import { hasCode, VmforkError } from '../base/errors.js';
import { applyChange, costOf } from './changes.js';
import { type ContainerImage, holdsContainerImage, openContainerImage } from './container-image.js';
import { addXattrs } from './directory-xattrs.js';
import { type ImageConfig, readOwnConfig } from './image-config.js';
import type { Layer, Layers } from './layers.js';
import { readArchive } from './read-archive.js';
import { readDirectory } from './read-directory.js';
import { checkRoot, hasProgram, isEvidentRoot, notARoot } from './root-signs.js';
import { type RawPath, Tree } from './tree.js';
import { Budget, type Workspace } from './workspace.js';

export interface RootSource {
  kind: 'directory' | 'archive' | 'registry';
  /** A real path, or a reference as skopeo takes it. */
  location: string;
}

export interface RootContents extends Partial<Pick<ContainerImage, 'volumes' | 'triggers'>> {
  tree: Tree;
  config: ImageConfig;
  /** Those of a container image, once each and the lowest first. */
  layers: Layer[];
}

export interface RootReading {
  /** What to call the source in errors. */
  label: string;
  tag?: string;
  maxMiB: number;
  layers: Layers;
  workspace: Workspace;
}

const registryScheme = 'docker://';
const maxWrappers = 16;

const hostPattern = String.raw`[a-zA-Z0-9][a-zA-Z0-9.-]*(:\d+)?`;
const namePattern = '[a-z0-9][a-z0-9._-]*';
const versionPattern = String.raw`(:\w[\w.-]*)?(@sha256:[0-9a-f]{64})?`;
const reference = new RegExp(`^(${hostPattern}/)?${namePattern}(/${namePattern})*${versionPattern}$`);
const endsInVersion = /:[^/]+$/;
const endsLikeArchive = /\.(tar|tgz|gz|bz2|xz|lz4|zst)$/;

/** `dir` is where the build will write. */
export async function identifyRootSource(from: string, dir: string): Promise<RootSource> {
  const source = await identify(from);
  const { kind, location } = source;
  if (kind === 'directory' && join(await futureRealPath(dir), '/').startsWith(join(location, '/'))) {
    throw new RangeError(`dir must lie outside the directory that the image is built from, ${location}.`);
  }
  return source;
}

/** Only the scheme, a tag or a digest makes a reference, so that a mistyped path never goes to a registry. */
async function identify(from: string): Promise<RootSource> {
  if (from.startsWith(registryScheme)) {
    if (reference.test(from.slice(registryScheme.length))) return { kind: 'registry', location: from };
    throw new TypeError(
      `from must be a reference such as docker://name:tag, but got ${JSON.stringify(from)}.`,
    );
  }
  const stats = await stat(from).catch((error: unknown) => {
    if (!hasCode(error, 'ENOENT', 'ENOTDIR')) throw error;
  });
  if (stats?.isDirectory()) return { kind: 'directory', location: await realpath(from) };
  if (stats?.isFile()) return { kind: 'archive', location: resolve(from) };
  if (stats) {
    const message = `${from} is neither a directory nor a regular file. Save the archive to a file first.`;
    throw new VmforkError('INVALID_FILE', message, { path: from });
  }
  if (reference.test(from) && endsInVersion.test(from) && !endsLikeArchive.test(from)) {
    return { kind: 'registry', location: registryScheme + from };
  }
  const message = `${from} does not exist. Check the path, or write name:tag or docker://name for an image in a registry.`;
  throw new VmforkError('FILE_NOT_FOUND', message, { path: from });
}

async function futureRealPath(path: string): Promise<string> {
  return realpath(path).catch(async (error: unknown) => {
    if (!hasCode(error, 'ENOENT')) throw error;
    return join(await futureRealPath(dirname(path)), basename(path));
  });
}

/** Reads a directory or archive, and applies its layers if it turns out to hold a container image. */
export async function readRoot({ kind, location }: RootSource, reading: RootReading): Promise<RootContents> {
  const { label, tag, maxMiB, workspace } = reading;
  const outer =
    kind === 'directory'
      ? await readDirectory(location, new Budget(maxMiB), workspace.signal)
      : await readArchive(location, { workspace, budget: new Budget(maxMiB), label });
  if (outer.root.entries.size === 0) {
    throw new VmforkError('INVALID_FILE', `${label} is empty. Name a root file system or a container image.`);
  }
  const { tree, prefix, isImage } = await unwrap(outer, reading);
  if (isImage)
    return stackLayers(await openContainerImage(tree, { label, tag, signal: workspace.signal }), reading);
  if (tag !== undefined) {
    throw new VmforkError('NOT_FOUND', `${label} is a root file system, which has no tags. Leave out tag.`, {
      tags: [],
    });
  }
  await checkRoot(tree, label, workspace);
  if (kind === 'directory') await addXattrs(tree, { dir: location, prefix }, new Budget(maxMiB), workspace);
  return { tree, config: await readOwnConfig(tree), layers: [] };
}

/** `tar cf image.tar rootfs` puts everything in one directory, which the user does not mean to keep. */
async function unwrap(
  outer: Tree,
  { label, workspace }: RootReading,
): Promise<{ tree: Tree; prefix: RawPath; isImage: boolean }> {
  let [tree, prefix] = [outer, ''];
  for (let depth = 0; ; depth++) {
    if (await isEvidentRoot(tree)) return { tree, prefix, isImage: false };
    if (await holdsContainerImage(tree)) return { tree, prefix, isImage: true };
    // Without an etc, app/server is more likely a program in /app than a root in a wrapper.
    const mayBeRoot = depth === 0 || tree.root.entries.has('etc');
    if (mayBeRoot && (await hasProgram(tree, workspace))) return { tree, prefix, isImage: false };

    // macOS adds files of its own.
    const entries = [...tree.root.entries].filter(([name]) => !/^\.(_|DS_Store$)/.test(name));
    const [name, entry] = entries[0] ?? [];
    if (entries.length !== 1 || entry?.node.type !== 'directory' || depth === maxWrappers)
      throw notARoot(tree, label);
    [tree, prefix] = [new Tree(entry.node), `${prefix}${name}/`];
  }
}

async function stackLayers(image: ContainerImage, reading: RootReading): Promise<RootContents> {
  const { workspace } = reading;
  const [tree, budget, layers] = [new Tree(), new Budget(reading.maxMiB), new Set<Layer>()];
  for (const [index, { diffId, open }] of image.layers.entries()) {
    const label = `Layer ${index + 1} of ${reading.label}`;
    const known = diffId === undefined ? undefined : await reading.layers.find(diffId);
    const layer = known ?? (await reading.layers.convert({ ...(await open()), label }, diffId, budget));
    tree.startLayer();
    for (const change of layer.changes) {
      await workspace.pace();
      if (known) budget.spend(...costOf(change));
      applyChange(tree, change);
    }
    // A layer that occurs again takes its later place.
    layers.delete(layer);
    layers.add(layer);
  }
  // Layers from AUFS bring its own directories, which their hard links may lead into.
  for (const name of tree.root.entries.keys())
    if (name.startsWith('.wh..wh.')) tree.root.entries.delete(name);
  return { ...image, tree, layers: [...layers] };
}
