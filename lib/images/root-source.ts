import { realpath, stat } from 'node:fs/promises';
import { basename, dirname, join, resolve } from 'node:path';
import { hasCode, VmforkError } from '../base/errors.js';
import { applyChange, costOf } from './changes.js';
import { type ContainerImage, openContainerImage } from './container-image.js';
import { type ImageConfig, readOwnConfig } from './image-config.js';
import type { Layer, Layers } from './layers.js';
import { readArchive } from './read-archive.js';
import { readDirectory } from './read-directory.js';
import { Tree } from './tree.js';
import { Budget, type Workspace } from './workspace.js';

export interface RootSource {
  kind: 'directory' | 'archive' | 'registry';
  /** A real path, or a reference as skopeo takes it. */
  location: string;
}

export interface RootContents {
  tree: Tree;
  config: ImageConfig;
  /** Those of a container image, once each and the lowest first. */
  layers: Layer[];
}

export interface RootReading {
  /** What to call the source in errors. */
  label: string;
  maxMiB: number;
  layers: Layers;
  workspace: Workspace;
}

const registryScheme = 'docker://';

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
  const { label, maxMiB, workspace } = reading;
  const outer =
    kind === 'directory'
      ? await readDirectory(location, new Budget(maxMiB), workspace.signal)
      : withoutWrapper(await readArchive(location, { workspace, budget: new Budget(maxMiB), label }));
  if (outer.root.entries.size === 0) {
    throw new VmforkError('INVALID_FILE', `${label} is empty. Name a root file system or a container image.`);
  }
  const image = await openContainerImage(outer, label, workspace.signal);
  return image
    ? stackLayers(image, reading)
    : { tree: outer, config: await readOwnConfig(outer), layers: [] };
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
  return { tree, config: image.config, layers: [...layers] };
}

/** `tar cf image.tar rootfs` puts everything in one directory, which the user does not mean to keep. */
function withoutWrapper(archive: Tree): Tree {
  // Beside each file, macOS's tar adds one for its attributes.
  const entries = [...archive.root.entries].filter(([name]) => !name.startsWith('._'));
  const [name, entry] = entries[0] ?? [];
  if (entries.length !== 1 || name === 'usr' || entry?.node.type !== 'directory') return archive;
  const inside = entry.node.entries;
  const isRoot = inside.has('etc') && (inside.has('bin') || inside.has('usr'));
  return isRoot || inside.has('oci-layout') ? new Tree(entry.node) : archive;
}
