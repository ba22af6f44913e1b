// What all the formats of container images share: JSON files and blobs, none of which can be trusted.
import { createHash } from 'node:crypto';
import { VmforkError } from '../base/errors.js';
import { throwIfAborted } from '../base/waiting.js';
import { streamOf } from './compression.js';
import { maxJsonBytes, readJson } from './image-config.js';
import { type FileNode, type Tree, toRawPath } from './tree.js';

export type Json = Readonly<Record<string, unknown>>;

export interface Blob {
  path: string;
  digest?: string;
  /** Whether the manifest sends readers elsewhere for it. */
  isForeign?: boolean;
}

export interface Manifest {
  /** Equal for copies of one image. */
  id: string;
  config: Json;
  /** The lowest first. */
  layers: Blob[];
}

/** What an archive lists. It is read only if it is chosen, so that damage to another does no harm. */
export interface Listed {
  tags: string[];
  /** One for each platform, or none for a signature and the like. */
  read(): Promise<Manifest[]>;
}

export const maxLayers = 1000;
export const maxManifests = 1000;

export class ManifestFiles {
  readonly tree: Tree;
  readonly label: string;
  readonly signal: AbortSignal | undefined;

  constructor(tree: Tree, label: string, signal: AbortSignal | undefined) {
    this.tree = tree;
    this.label = label;
    this.signal = signal;
  }

  has(path: string): boolean {
    return this.tree.root.entries.has(path);
  }

  async open({ path, digest, isForeign }: Blob): Promise<FileNode> {
    throwIfAborted(this.signal);
    const node = this.tree.find(toRawPath(path));
    if (node?.type !== 'file') {
      if (!isForeign) throw this.damaged(`it lacks ${path}`);
      const message = `${this.label} only refers to its foreign layer ${path}, which vmfork does not fetch. Use an image that holds all its layers.`;
      throw new VmforkError('UNSUPPORTED', message);
    }
    if (digest === undefined) return node;
    const [algorithm, expected] = digest.split(':') as [string, string];
    const hash = createHash(algorithm);
    for await (const chunk of streamOf(node)) {
      throwIfAborted(this.signal);
      hash.update(chunk);
    }
    if (hash.digest('hex') !== expected) throw this.damaged(`${path} does not match its digest`);
    return node;
  }

  async json(blob: Blob): Promise<unknown> {
    const { size } = await this.open({ path: blob.path });
    if (size > maxJsonBytes) throw this.damaged(`${blob.path} is larger than ${maxJsonBytes / 2 ** 20} MiB`);
    await this.open(blob);
    const value = await readJson(this.tree, blob.path);
    if (value === undefined) throw this.damaged(`${blob.path} is not JSON in UTF-8`);
    return value;
  }

  async object(blob: Blob): Promise<Json> {
    const value = await this.json(blob);
    if (isObject(value)) return value;
    throw this.damaged(`${blob.path} is not a JSON object`);
  }

  damaged(problem: string): VmforkError {
    const message = `${this.label} is a damaged container image: ${problem}. Export it again.`;
    return new VmforkError('INVALID_FILE', message);
  }
}

export function isDigest(value: unknown): value is string {
  return typeof value === 'string' && /^(sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128})$/.test(value);
}

export function isObject(value: unknown): value is Json {
  return typeof value === 'object' && value !== null && !Array.isArray(value);
}

export function asObject(value: unknown): Json {
  return isObject(value) ? value : {};
}

export function asArray(value: unknown): unknown[] {
  return Array.isArray(value) ? value : [];
}

export function textsIn(value: unknown): string[] {
  return asArray(value).filter((each): each is string => typeof each === 'string' && each !== '');
}
