import { createHash } from 'node:crypto';
import { constants, open } from 'node:fs/promises';
import { VmforkError } from '../../base/errors.js';
import { throwIfAborted } from '../../base/waiting.js';
import type { FileNode, TreeNode } from '../tree.js';
import type { Budget, Workspace } from '../workspace.js';
import { type Files, walk } from './paths.js';

const chunkBytes = 2 ** 20;
const readAtOnce = 8;

/** Reads the files of one step twice, for its key and for its layer, and makes sure that both get the same bytes. */
export class Contents {
  readonly #workspace: Workspace;
  /** By place, since a node is copied when its owner or mode changes. */
  readonly #digests = new Map<string, string>();

  constructor(workspace: Workspace) {
    this.#workspace = workspace;
  }

  /** A hash of a node and all below it: names, bytes, modes, owners and hard links, but not times. */
  async fingerprint(files: Files, top: TreeNode, budget: Budget): Promise<string> {
    const hash = createHash('sha256');
    const numbers = new Map<TreeNode, number>();
    const regular: FileNode[] = [];
    for await (const [path, node] of walk(files, top)) {
      await this.#workspace.pace();
      const isNewFile = node.type === 'file' && !numbers.has(node);
      if (isNewFile) regular.push(node);
      if (!numbers.has(node)) numbers.set(node, numbers.size);
      budget.spend(isNewFile ? node.size : 0);
      const detail = node.type === 'symlink' ? node.target : 'device' in node ? node.device : undefined;
      hash.update(
        JSON.stringify([
          path,
          numbers.get(node),
          node.type,
          node.mode,
          node.uid,
          node.gid,
          node.xattrs,
          detail,
        ]),
      );
    }
    for (let at = 0; at < regular.length; at += readAtOnce) {
      const digests = await Promise.all(
        regular.slice(at, at + readAtOnce).map((file) => this.#digestOf(file)),
      );
      hash.update(digests.join(''));
    }
    return hash.digest('hex');
  }

  async *read(file: FileNode): AsyncGenerator<Buffer, void> {
    const hash = createHash('sha256');
    for await (const chunk of this.#chunksOf(file)) {
      hash.update(chunk);
      yield chunk;
    }
    const digest = hash.digest('hex');
    if (digest !== (this.#digests.get(placeOf(file)) ?? digest)) throw changed(file);
  }

  async #digestOf(file: FileNode): Promise<string> {
    const hash = createHash('sha256');
    for await (const chunk of this.#chunksOf(file)) hash.update(chunk);
    const digest = hash.digest('hex');
    this.#digests.set(placeOf(file), digest);
    return digest;
  }

  async *#chunksOf(file: FileNode): AsyncGenerator<Buffer, void> {
    const { source, offset, size } = file;
    if (size === 0) return;
    // Only the files of a directory are named by a Buffer. One may have become a link or a FIFO since its listing.
    const flags = Buffer.isBuffer(source) ? constants.O_NOFOLLOW | constants.O_NONBLOCK : 0;
    const handle = await open(source, constants.O_RDONLY | flags);
    try {
      for (let done = 0; done < size; ) {
        throwIfAborted(this.#workspace.signal);
        const buffer = Buffer.allocUnsafe(Math.min(size - done, chunkBytes));
        const { bytesRead } = await handle.read(buffer, 0, buffer.length, offset + done);
        if (bytesRead === 0) throw changed(file);
        done += bytesRead;
        yield buffer.subarray(0, bytesRead);
      }
    } finally {
      await handle.close();
    }
  }
}

function placeOf({ source, offset, size }: FileNode): string {
  return `${offset}+${size}:${source.toString('latin1')}`;
}

function changed({ source }: FileNode): VmforkError {
  const message = `${source} changed while it was being read. Build again once nothing writes to it.`;
  return new VmforkError('INVALID_FILE', message, { path: source.toString() });
}
