import { createHash } from 'node:crypto';
import { createReadStream } from 'node:fs';
import { VmforkError } from '../base/errors.js';
import { throwIfAborted } from '../base/waiting.js';
import { type ImageConfig, readJson, toImageConfig } from './image-config.js';
import { type FileNode, type Tree, toRawPath } from './tree.js';

export interface ContainerImage {
  /** Tars, the lowest first. */
  layers: FileNode[];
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

/** Reads a tree as an OCI layout or the output of `docker save`. Gives undefined if it is neither. */
export async function openContainerImage(
  archive: Tree,
  label: string,
  signal: AbortSignal | undefined,
): Promise<ContainerImage | undefined> {
  const manifest = (await dockerManifest(archive, label)) ?? (await ociManifest(archive, label));
  if (!manifest) return undefined;

  await checkedBlob(archive, manifest.config, label, signal);
  const { config, architecture, os } = await readObject(archive, manifest.config, label);
  if (!runsHere({ architecture, os })) throw wrongPlatform(label, [`${os}/${architecture}`]);
  const { Env, WorkingDir, User } = asObject(config);

  const layers: FileNode[] = [];
  for (const path of manifest.layers) layers.push(await checkedBlob(archive, path, label, signal));
  return { layers, config: toImageConfig(`The configuration of ${label}`, Env, WorkingDir, User) };
}

async function dockerManifest(archive: Tree, label: string): Promise<Manifest | undefined> {
  const images = asArray(await readJson(archive, 'manifest.json'));
  const { Config, Layers } = asObject(images[0]);
  if (typeof Config !== 'string' || !Array.isArray(Layers)) return undefined;
  if (images.length > 1) throw severalImages(label, images.length);
  return { config: Config, layers: Layers.map(String) };
}

async function ociManifest(archive: Tree, label: string): Promise<Manifest | undefined> {
  if (!archive.find('oci-layout')) return undefined;
  let document = await readObject(archive, 'index.json', label);
  for (let depth = 0; depth < maxIndexDepth && !Array.isArray(document.layers); depth++) {
    document = await readObject(archive, chooseManifest(document, label), label);
  }
  const layers = asArray(document.layers).map((layer) => blobPath(layer, label));
  return { config: blobPath(document.config, label), layers };
}

function chooseManifest(index: Json, label: string): string {
  const offered = asArray(index.manifests).map(asObject);
  if (offered.length === 0) throw damaged(label, 'its index lists no image');
  const usable = offered.filter(({ platform }) => runsHere(asObject(platform)));
  // One image may be listed under several tags.
  const paths = [...new Set(usable.map((descriptor) => blobPath(descriptor, label)))];
  if (paths[0] === undefined) {
    const platforms = offered.map(({ platform }) => asObject(platform));
    throw wrongPlatform(
      label,
      platforms.map(({ os, architecture }) => `${os}/${architecture}`),
    );
  }
  // Variants of one platform, such as amd64/v3, follow the baseline.
  const isVariant = ({ platform }: Json): boolean => asObject(platform).variant !== undefined;
  if (paths.length > 1 && !usable.slice(1).every(isVariant)) throw severalImages(label, paths.length);
  return paths[0];
}

function runsHere({ os, architecture }: Json): boolean {
  return (os || 'linux') === 'linux' && (architecture || hostArchitecture) === hostArchitecture;
}

function blobPath(descriptor: unknown, label: string): string {
  const { digest } = asObject(descriptor);
  if (typeof digest !== 'string' || !/^sha(256|512):[0-9a-f]+$/.test(digest)) {
    throw damaged(label, 'a digest is missing or malformed');
  }
  return `blobs/${digest.replace(':', '/')}`;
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
  for await (const chunk of createReadStream(node.content, { highWaterMark: 2 ** 20 })) {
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
