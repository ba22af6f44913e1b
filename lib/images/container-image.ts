import { VmforkError } from '../base/errors.js';
import { findCompression, readStart } from './compression.js';
import { isDockerManifest, legacyLayerIds, listDockerImages, listLegacyImages } from './docker-archive.js';
import { chooseImage } from './image-choice.js';
import { type ImageConfig, isText, readJson, toImageConfig } from './image-config.js';
import {
  asArray,
  asObject,
  type Blob,
  isDigest,
  isObject,
  type Json,
  type Listed,
  ManifestFiles,
  maxLayers,
  maxManifests,
} from './manifest-files.js';
import { listDirectory, listLayout } from './oci-manifests.js';
import type { FileNode, Tree } from './tree.js';

export interface ContainerImage {
  /** The lowest first. `open` checks and gives the tar, which need not be there if nobody asks for it. */
  layers: { diffId: string | undefined; open(): Promise<FileNode> }[];
  config: ImageConfig;
  volumes: string[];
  /** Its ONBUILD instructions. */
  triggers: string[];
}

const endMarker = Buffer.alloc(1024);

/** Whether a tree is laid out as some tool exports a container image. It may yet be damaged. */
export async function holdsContainerImage(tree: Tree): Promise<boolean> {
  return (await formatOf(tree)) !== undefined;
}

export async function openContainerImage(
  tree: Tree,
  { label, tag, signal }: { label: string; tag?: string; signal: AbortSignal | undefined },
): Promise<ContainerImage> {
  const files = new ManifestFiles(tree, label, signal);
  const listed = await ((await formatOf(tree)) ?? refuseManifest)(files);
  if (listed.length > maxManifests) throw files.damaged(`it lists over ${maxManifests} images`);
  const { config, layers } = await chooseImage(files, listed, tag);
  if (layers.length > maxLayers) {
    const message = `${label} has more than ${maxLayers} layers. Squash some of them.`;
    throw new VmforkError('RESOURCE_LIMIT', message, { maxLayers });
  }
  const diffIds = diffIdsOf(config);
  if (asObject(config.rootfs).diff_ids && diffIds?.length !== layers.length) {
    throw files.damaged('its diff_ids do not list its layers');
  }
  return {
    layers: layers.map((blob, index) => ({
      diffId: diffIds?.[index],
      open: () => (diffIds || blob.digest ? files.open(blob) : openWithoutDigest(files, blob)),
    })),
    config: readConfig(asObject(config.config), label),
    ...readBuildParts(asObject(config.config), files),
  };
}

/** Docker writes several formats into one archive, and the first of these is the one that it reads back. */
async function formatOf(tree: Tree): Promise<((files: ManifestFiles) => Promise<Listed[]>) | undefined> {
  const has = (name: string): boolean => tree.root.entries.has(name);
  const manifest = await readJson(tree, 'manifest.json');
  if (isDockerManifest(manifest)) return async (files) => listDockerImages(files, manifest);
  if (has('oci-layout') || (has('index.json') && has('blobs'))) return listLayout;
  const { schemaVersion, layers, fsLayers, manifests } = asObject(manifest);
  if ((schemaVersion && (layers ?? fsLayers ?? manifests)) || (await isSkopeoDirectory(tree)))
    return listDirectory;
  if (legacyLayerIds(tree).length > 0) return has('manifest.json') ? refuseManifest : listLegacyImages;
  const isBlobName = (name: string): boolean =>
    /^(blobs|repositories|(sha256:)?[0-9a-f]{64}(\.[\w.]+)?)$/.test(name);
  return has('manifest.json') && [...tree.root.entries.keys()].some(isBlobName) ? refuseManifest : undefined;
}

async function refuseManifest(files: ManifestFiles): Promise<never> {
  await files.json({ path: 'manifest.json' });
  throw files.damaged('manifest.json lists no image');
}

async function isSkopeoDirectory(tree: Tree): Promise<boolean> {
  const [version, mark] = [tree.find('version'), 'Directory Transport Version'];
  return version?.type === 'file' && (await readStart(version, mark.length)).toString() === mark;
}

/** Only its end shows that such a layer is whole. A compressed one has a checksum of its own. */
async function openWithoutDigest(files: ManifestFiles, blob: Blob): Promise<FileNode> {
  const node = await files.open(blob);
  if (await findCompression(node)) return node;
  const size = Math.min(node.size, endMarker.length);
  const end = await readStart({ ...node, offset: node.offset + node.size - size }, size);
  if (node.size % 512 === 0 && end.equals(endMarker)) return node;
  throw files.damaged(`${blob.path} is cut short`);
}

function readConfig(config: Json, label: string): ImageConfig {
  const {
    Env: env,
    WorkingDir: workdir,
    User: user,
    Entrypoint: entrypoint,
    Cmd: cmd,
    Shell: shell,
  } = config;
  const [kind, ...words] = asArray(asObject(config.Healthcheck).Test);
  const checkShell = kind === 'CMD-SHELL' ? asArray(shell ?? ['/bin/sh', '-c']) : [];
  const healthcheck = kind === 'CMD' || kind === 'CMD-SHELL' ? [...checkShell, ...words] : [];
  const parts = { env, workdir, user, entrypoint, cmd, shell, healthcheck };
  return toImageConfig(`The configuration of ${label}`, parts);
}

function readBuildParts(config: Json, files: ManifestFiles): Pick<ContainerImage, 'volumes' | 'triggers'> {
  const [volumes, triggers] = [config.Volumes ?? {}, config.OnBuild ?? []];
  if (!isObject(volumes) || !Object.keys(volumes).every(isText)) {
    throw files.damaged('its Volumes are not an object of paths');
  }
  if (!Array.isArray(triggers) || !triggers.every(isText)) {
    throw files.damaged('its OnBuild is not a list of strings');
  }
  return { volumes: Object.keys(volumes), triggers };
}

/** The digests of an image's uncompressed layers, unless its configuration has no usable list of them. */
export function diffIdsOf(config: unknown): string[] | undefined {
  const { diff_ids: list } = asObject(asObject(config).rootfs);
  return Array.isArray(list) && list.length <= maxLayers && list.every(isDigest) ? list : undefined;
}
