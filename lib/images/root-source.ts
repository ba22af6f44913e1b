import { realpath, stat } from 'node:fs/promises';
import { resolve } from 'node:path';
import { hasCode, VmforkError } from '../base/errors.js';
import { readDecompressed } from './compression.js';
import { openContainerImage } from './container-image.js';
import { type ImageConfig, readOwnConfig } from './image-config.js';
import { readDirectory } from './read-directory.js';
import { readTar } from './read-tar.js';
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
}

const registryScheme = 'docker://';

const hostPattern = String.raw`[a-zA-Z0-9][a-zA-Z0-9.-]*(:\d+)?`;
const namePattern = '[a-z0-9][a-z0-9._-]*';
const versionPattern = String.raw`(:\w[\w.-]*)?(@sha256:[0-9a-f]{64})?`;
const reference = new RegExp(`^(${hostPattern}/)?${namePattern}(/${namePattern})*${versionPattern}$`);
const endsInVersion = /:[^/]+$/;
const endsLikeArchive = /\.(tar|tgz|gz|bz2|xz|lz4|zst)$/;

/** Only the scheme, a tag or a digest makes a reference, so that a mistyped path never goes to a registry. */
export async function identifyRootSource(from: string): Promise<RootSource> {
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

/** Reads a directory or archive, and applies its layers if it turns out to hold a container image. */
export async function readRoot(
  source: RootSource,
  label: string,
  workspace: Workspace,
  maxMiB: number,
): Promise<RootContents> {
  const { signal } = workspace;
  let outer = new Tree();
  if (source.kind === 'directory') outer = await readDirectory(source.location, new Budget(maxMiB), signal);
  else {
    const destination = { tree: outer, workspace, budget: new Budget(maxMiB), label, isLayer: false };
    await readDecompressed({ path: source.location, label }, signal, (plain) => readTar(plain, destination));
    outer = withoutWrapper(outer);
  }
  if (outer.root.entries.size === 0) {
    throw new VmforkError('INVALID_FILE', `${label} is empty. Name a root file system or a container image.`);
  }

  const image = await openContainerImage(outer, label, signal);
  if (!image) return { tree: outer, config: await readOwnConfig(outer) };

  const tree = new Tree();
  const budget = new Budget(maxMiB);
  for (const [index, { content }] of image.layers.entries()) {
    const layer = { path: content, label: `Layer ${index + 1} of ${label}` };
    const destination = { tree, workspace, budget, label: layer.label, isLayer: true };
    tree.startLayer();
    await readDecompressed(layer, signal, (plain) => readTar(plain, destination));
  }
  return { tree, config: image.config };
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
