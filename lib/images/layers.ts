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
import { type FileNode, Tree } from './tree.js';
import type { Budget, Workspace } from './workspace.js';

/** A container image's layer as a file system of its own, which does not depend on the layers below it. */
export interface Layer extends LayerContents {
  key: string;
}

export const fileSystemFile = 'fs.ext4';
const indexFile = 'changes.gz';
const fileNames: readonly string[] = [fileSystemFile, indexFile];

/** The number must rise with any change to the index's format, or to what `standAlone` makes of an index. */
const formatVersion = 1;
const keyPattern = new RegExp(`^(layer|files)${formatVersion}-[0-9a-f]{64,128}$`);
const keyOf = (diffId: string): string => `layer${formatVersion}-${diffId.slice(diffId.indexOf(':') + 1)}`;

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
  has(diffId: string): Promise<boolean> {
    return this.#has(keyOf(diffId));
  }

  /** Once found, a layer lasts as long as the workspace. */
  find(diffId: string): Promise<Layer | undefined> {
    return this.findByKey(keyOf(diffId));
  }

  /** Gives nothing for a key that is malformed. */
  async findByKey(key: string): Promise<Layer | undefined> {
    return keyPattern.test(key) && (await this.#has(key)) ? this.#opened.get(key) : undefined;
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
    return this.#publish(dir, { key, changes, ...(await writer.finish(tree, key)) });
  }

  /** Makes a layer that has no tar. Its key is a hash of the changes and of what `read` gives for their files. */
  async write(given: readonly Change[], read: (file: FileNode) => AsyncIterable<Buffer>): Promise<Layer> {
    const workspace = this.#workspace;
    const dir = await workspace.newDirectory();
    await using writer = await Ext4Writer.create(join(dir, fileSystemFile), workspace);
    const hash = createHash('sha256');
    const changes: Change[] = [];
    for (const change of given) {
      await workspace.pace();
      hash.update(
        JSON.stringify(change, (name, value) => (name === 'source' || name === 'offset' ? 0 : value)),
      );
      if (change.kind === 'node' && change.node.type === 'file') {
        const content = await writer.append(hashing(read(change.node), hash));
        changes.push({ ...change, node: { ...change.node, ...content } });
      } else changes.push(change);
    }
    const key = `files${formatVersion}-${hash.digest('hex')}`;
    const tree = await standAlone(changes, workspace);
    return this.#publish(dir, { key, changes, ...(await writer.finish(tree, key)) });
  }

  async #has(key: string): Promise<boolean> {
    const dir = this.#opened.has(key) ? undefined : await this.#cache?.take(key, fileNames);
    if (dir !== undefined) this.#opened.set(key, optional(this.#open(key, dir)));
    return this.#opened.has(key);
  }

  /** Gives the cache's layer instead if it has one already. */
  async #publish(dir: string, made: Layer): Promise<Layer> {
    let layer = made;
    if (this.#cache) {
      await writeIndex(join(dir, indexFile), made);
      const shared = await this.#cache.share(made.key, dir, fileNames);
      layer = (shared !== dir && (await this.#open(made.key, shared))) || made;
    }
    this.#opened.set(made.key, Promise.resolve(layer));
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
