import { createHash, type Hash } from 'node:crypto';
import { join } from 'node:path';
import { hasCode, VmforkError } from '../base/errors.js';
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
  readonly #opened = new Map<string, Layer>();

  constructor(workspace: Workspace, cache: BuildCache | undefined) {
    this.#workspace = workspace;
    this.#cache = cache;
  }

  /** A layer that was converted before. Once found, it lasts as long as the workspace. */
  async find(diffId: string): Promise<Layer | undefined> {
    const key = keyOf(diffId);
    if (this.#opened.has(key)) return this.#opened.get(key);
    const dir = await this.#cache?.take(key, fileNames);
    return dir === undefined ? undefined : this.#open(key, dir);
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
    const made = { key, changes, ...(await writer.finish(tree, key)) };
    if (this.#cache) {
      await writeIndex(join(dir, indexFile), made);
      const shared = await this.#cache.share(key, dir, fileNames);
      const earlier = shared !== dir && (await this.#open(key, shared));
      if (earlier) return earlier;
    }
    this.#opened.set(key, made);
    return made;
  }

  async #open(key: string, dir: string): Promise<Layer | undefined> {
    const contents = await readIndex(join(dir, indexFile), join(dir, fileSystemFile));
    if (contents) this.#opened.set(key, { ...contents, key });
    else await this.#cache?.discard(key);
    return this.#opened.get(key);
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
