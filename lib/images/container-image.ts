import { createHash } from 'node:crypto';
import { VmforkError } from '../base/errors.js';
import { throwIfAborted } from '../base/waiting.js';
import { readStart, streamOf } from './compression.js';
import { type ImageConfig, readJson, toImageConfig } from './image-config.js';
import { type FileNode, type Tree, toRawPath } from './tree.js';

export interface ContainerImage {
  /** The lowest first. `open` checks and gives the tar, which need not be there if nobody asks for it. */
  layers: { diffId: string | undefined; open(): Promise<FileNode> }[];
  config: ImageConfig;
}

/** Paths within the archive. */
interface Manifest {
  config: string;
  layers: string[];
}

type Json = Readonly<Record<string, unknown>>;

const hostArchitecture: string = process.arch === 'x64' ? 'amd64' : process.arch;
const maxIndexDepth = 8;
const maxManifests = 1000;
const maxLayers = 1000;

/** Reads a tree as an OCI layout, or what `docker save` or skopeo's `dir:` writes. Gives undefined for others. */
export async function openContainerImage(
  archive: Tree,
  label: string,
  signal: AbortSignal | undefined,
): Promise<ContainerImage | undefined> {
  const manifest = (await dockerManifest(archive, label)) ?? (await ociManifest(archive, label));
  if (!manifest) return undefined;
  if (manifest.layers.length > maxLayers) {
    const message = `${label} has more than ${maxLayers} layers. Squash some of them.`;
    throw new VmforkError('RESOURCE_LIMIT', message, { maxLayers });
  }

  await checkedBlob(archive, manifest.config, label, signal);
  const document = await readObject(archive, manifest.config, label);
  const { config, architecture, os, rootfs } = document;
  if (!runsHere({ architecture, os })) throw wrongPlatform(label, [`${os}/${architecture}`]);

  const diffIds = diffIdsOf(document);
  if (asArray(asObject(rootfs).diff_ids).length > 0 && diffIds?.length !== manifest.layers.length) {
    throw damaged(label, 'its diff_ids do not list its layers');
  }
  const layers = manifest.layers.map((path, index) => ({
    diffId: diffIds?.[index],
    open: () => checkedBlob(archive, path, label, signal),
  }));
  return { layers, config: readConfig(asObject(config), label) };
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

/** The digests of an image's uncompressed layers, unless its configuration has no usable list of them. */
export function diffIdsOf(config: unknown): string[] | undefined {
  const { diff_ids: list } = asObject(asObject(config).rootfs);
  return Array.isArray(list) && list.length <= maxLayers && list.every(isDigest) ? list : undefined;
}

export function isDigest(value: unknown): value is string {
  return typeof value === 'string' && /^(sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128})$/.test(value);
}

async function dockerManifest(archive: Tree, label: string): Promise<Manifest | undefined> {
  const images = asArray(await readJson(archive, 'manifest.json'));
  const { Config, Layers } = asObject(images[0]);
  if (typeof Config !== 'string' || !Array.isArray(Layers)) return undefined;
  if (images.length > 1) throw severalImages(label, images.length);
  return { config: Config, layers: Layers.map(String) };
}

async function ociManifest(archive: Tree, label: string): Promise<Manifest | undefined> {
  const isLayout = archive.find('oci-layout') !== undefined;
  if (!isLayout && !(await isSkopeoDirectory(archive))) return undefined;
  const pathOf = (descriptor: unknown, suffix = ''): string => {
    const { digest } = asObject(descriptor);
    if (!isDigest(digest)) throw damaged(label, 'a digest is missing or malformed');
    return isLayout ? `blobs/${digest.replace(':', '/')}` : `${digest.split(':')[1]}${suffix}`;
  };
  const read = (descriptor: Json): Promise<Json> =>
    readObject(archive, pathOf(descriptor, '.manifest.json'), label);

  let document = await readObject(archive, isLayout ? 'index.json' : 'manifest.json', label);
  for (let depth = 0; depth < maxIndexDepth && !Array.isArray(document.layers); depth++) {
    document = await chooseManifest(document, read, label);
  }
  return { config: pathOf(document.config), layers: asArray(document.layers).map((layer) => pathOf(layer)) };
}

async function isSkopeoDirectory(archive: Tree): Promise<boolean> {
  const [version, mark] = [archive.find('version'), 'Directory Transport Version'];
  return version?.type === 'file' && (await readStart(version, mark.length)).toString() === mark;
}

async function chooseManifest(
  index: Json,
  read: (descriptor: Json) => Promise<Json>,
  label: string,
): Promise<Json> {
  const offered = asArray(index.manifests).map(asObject);
  const platforms = offered.map(({ platform }) => asObject(platform));
  if (offered.length > 0 && !platforms.some(runsHere)) {
    throw wrongPlatform(
      label,
      platforms.map(({ os, architecture }) => `${os}/${architecture}`),
    );
  }
  // One image may be listed under several tags. Variants of one platform, such as amd64/v3, follow the baseline.
  const images = new Map<unknown, Json>();
  for (const descriptor of offered.slice(0, maxManifests)) {
    const platform = asObject(descriptor.platform);
    if (!runsHere(platform) || (images.size > 0 && platform.variant !== undefined)) continue;
    const document = await read(descriptor);
    if (!isArtifact(document)) images.set(descriptor.digest, document);
  }
  const [first] = images.values();
  if (!first) throw damaged(label, 'its index lists no image');
  if (images.size > 1) throw severalImages(label, images.size);
  return first;
}

/** Such as a signature or an SBOM, which registries keep beside an image. */
function isArtifact({ artifactType, config, layers }: Json): boolean {
  const hasOtherType = (descriptor: unknown, expected: RegExp): boolean => {
    const { mediaType } = asObject(descriptor);
    return typeof mediaType === 'string' && !expected.test(mediaType);
  };
  return (
    artifactType !== undefined ||
    hasOtherType(config, /image\.(config\.)?v1\+json$/) ||
    asArray(layers).some((layer) => hasOtherType(layer, /\btar\b/))
  );
}

function runsHere({ os, architecture }: Json): boolean {
  return (os || 'linux') === 'linux' && (architecture || hostArchitecture) === hostArchitecture;
}

async function checkedBlob(
  archive: Tree,
  path: string,
  label: string,
  signal: AbortSignal | undefined,
): Promise<FileNode> {
  const node = archive.find(toRawPath(path));
  if (node?.type !== 'file') throw damaged(label, `it lacks ${path}`);
  const [, algorithm, digest] = /^blobs\/(sha256|sha512)\/(\w+)$/.exec(path) ?? [];
  if (!algorithm) return node;
  const hash = createHash(algorithm);
  for await (const chunk of streamOf(node)) {
    throwIfAborted(signal);
    hash.update(chunk);
  }
  if (hash.digest('hex') !== digest) throw damaged(label, `${path} does not match its digest`);
  return node;
}

async function readObject(archive: Tree, path: string, label: string): Promise<Json> {
  const value = await readJson(archive, path);
  if (value === undefined) throw damaged(label, `${path} is missing or is not JSON`);
  return asObject(value);
}

function asObject(value: unknown): Json {
  return typeof value === 'object' && value !== null ? (value as Json) : {};
}

function asArray(value: unknown): unknown[] {
  return Array.isArray(value) ? value : [];
}

function damaged(label: string, problem: string): VmforkError {
  return new VmforkError(
    'INVALID_FILE',
    `${label} is a damaged container image: ${problem}. Export it again.`,
  );
}

function severalImages(label: string, count: number): VmforkError {
  return new VmforkError(
    'INVALID_FILE',
    `${label} holds ${count} images. Export the one that you want alone.`,
  );
}

function wrongPlatform(label: string, platforms: string[]): VmforkError {
  const message = `${label} is for ${platforms.join(', ')}. Use an image for linux/${hostArchitecture}.`;
  return new VmforkError('UNSUPPORTED_PLATFORM', message, { platforms });
}
