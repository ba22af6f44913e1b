import { createHash, type Hash } from 'node:crypto';
import { join } from 'node:path';
import { hasCode, VmforkError } from '../base/errors.js';
import { optional } from '../base/waiting.js';
import type { BuildCache } from './cache.js';
import { applyChange, type Change } from './changes.js';
import { type Input, readDecompressed } from './compression.js';
import { blockBytes } from './data-file.js';
import { Ext4Writer } from './ext4-writer.js';
import { type LayerContents, readIndex, writeIndex } from './layer-index.js';
import { readTar } from './read-tar.js';
import { Tree } from './tree.js';
import type { Budget, Workspace } from './workspace.js';

/** A container image's layer as a file system of its own, which does not depend on the layers below it. */
export interface Layer extends LayerContents {
  key: string;
}

export const fileSystemFile = 'fs.ext4';
const indexFile = 'changes.gz';
const fileNames: readonly string[] = [fileSystemFile, indexFile];

/** The number must rise with any change to the index's format, or to what `standAlone` makes of an index. */
const keyOf = (diffId: string): string => `layer1-${diffId.slice(diffId.indexOf(':') + 1)}`;

/** The layers of one build, by the digest of each one's uncompressed tar. */
export class Layers {
  readonly #workspace: Workspace;
  readonly #cache: BuildCache | undefined;
  readonly #opened = new Map<string, Promise<Layer | undefined>>();

  constructor(workspace: Workspace, cache: BuildCache | undefined) {
    this.#workspace = workspace;
    this.#cache = cache;
  }

  /** Whether a layer was converted before. It begins to open it, and `find` tells whether that worked. */
  async has(diffId: string): Promise<boolean> {
    const key = keyOf(diffId);
    const dir = this.#opened.has(key) ? undefined : await this.#cache?.take(key, fileNames);
    if (dir !== undefined) this.#opened.set(key, optional(this.#open(key, dir)));
    return this.#opened.has(key);
  }

  /** Once found, a layer lasts as long as the workspace. */
  async find(diffId: string): Promise<Layer | undefined> {
    return (await this.has(diffId)) ? this.#opened.get(keyOf(diffId)) : undefined;
  }

  /** Waits for those that are being opened, and forgets the damaged ones. Gives whether there were none. */
  async areSound(): Promise<boolean> {
    const count = this.#opened.size;
    for (const [key, opening] of this.#opened) if (!(await opening)) this.#opened.delete(key);
    return this.#opened.size === count;
  }

  /** Converts a tar, which must match `diffId` if the image gives one. */
  async convert(tar: Input, diffId: string | undefined, budget: Budget): Promise<Layer> {
    const [workspace, { label }] = [this.#workspace, tar];
    const dir = await workspace.newDirectory();
    await using writer = await Ext4Writer.create(join(dir, fileSystemFile), workspace);
    const algorithm = diffId?.split(':')[0] ?? 'sha256';
    const hash = createHash(algorithm);
    const changes: Change[] = [];
    await readDecompressed(tar, workspace.signal, async (plain) => {
      const options = { workspace, budget, label, isLayer: true };
      for await (const change of readTar(hashing(plain, hash), {
        ...options,
        keep: ({ body }) => writer.append(body),
      })) {
        changes.push(change);
      }
    });
    const digest = `${algorithm}:${hash.digest('hex')}`;
    if (digest !== (diffId ?? digest)) {
      const message = `${label} does not match its digest in the image's diff_ids. Export the image again.`;
      throw new VmforkError('INVALID_FILE', message, { expected: diffId, actual: digest });
    }

    const tree = await standAlone(changes, workspace);
    // One deep name implies over a thousand directories, and each layer stores its own.
    for (let count = tree.directoriesImplied; count > 0; count--) budget.spend(blockBytes);
    const key = keyOf(digest);
    let layer: Layer = { key, changes, ...(await writer.finish(tree, key)) };
    if (this.#cache) {
      await writeIndex(join(dir, indexFile), layer);
      const shared = await this.#cache.share(key, dir, fileNames);
      layer = (shared !== dir && (await this.#open(key, shared))) || layer;
    }
    this.#opened.set(key, Promise.resolve(layer));
    return layer;
  }

  async #open(key: string, dir: string): Promise<Layer | undefined> {
    const contents = await readIndex(join(dir, indexFile), join(dir, fileSystemFile));
    if (!contents) await this.#cache?.discard(key);
    return contents && { ...contents, key };
  }
}

/** What a layer's own file system holds. An entry that makes sense only on the layers below is left out. */
export async function standAlone(changes: readonly Change[], workspace: Workspace): Promise<Tree> {
  const tree = new Tree();
  for (const change of changes) {
    await workspace.pace();
    try {
      if (change.kind !== 'whiteout' && change.kind !== 'opaque') applyChange(tree, change);
    } catch (error) {
      if (!hasCode(error, 'INVALID_FILE')) throw error;
    }
  }
  return tree;
}

async function* hashing(chunks: AsyncIterable<Buffer>, hash: Hash): AsyncGenerator<Buffer, void> {
  for await (const chunk of chunks) {
    hash.update(chunk);
    yield chunk;
  }
}
