// The archives of COPY steps. They are kept as they came, and only the builder reads them.
import { createHmac, randomUUID, timingSafeEqual } from 'node:crypto';
import { createWriteStream } from 'node:fs';
import { readdir, rename, rm, stat, statfs, utimes } from 'node:fs/promises';
import { join } from 'node:path';
import { pipeline } from 'node:stream/promises';
import { unless } from '../../base/errors.js';
import { makeDirectory } from '../../base/make-directory.js';
import { privateFile } from '../../store/file-system.js';
import { ApiError } from '../context.js';

const maxUploadBytes = 2 ** 32;
const reserveBytes = 2 ** 30;
const checkEveryBytes = 2 ** 24;
const grantSeconds = 3600;

export interface Grant {
  expires: string;
  signature: string;
}

/** SDKs upload without the key, so a URL carries the right to write one archive for an hour. */
export function grantUpload(secret: string, templateId: string, hash: string): Grant {
  const expires = String(Math.floor(Date.now() / 1000) + grantSeconds);
  return { expires, signature: sign(secret, templateId, hash, expires) };
}

export function checkGrant(secret: string, templateId: string, hash: string, grant: Partial<Grant>): void {
  const expected = Buffer.from(sign(secret, templateId, hash, String(grant.expires)));
  const given = Buffer.from(String(grant.signature));
  const isSigned = given.length === expected.length && timingSafeEqual(given, expected);
  if (isSigned && Number(grant.expires) * 1000 > Date.now()) return;
  throw new ApiError(401, "The upload's URL is wrong or has expired. Ask for a new one.");
}

function sign(secret: string, ...parts: string[]): string {
  return createHmac('sha256', secret)
    .update(JSON.stringify(['template upload', ...parts]))
    .digest('hex');
}

/** One template's. A hash is the client's word for the contents, so templates share none. */
export interface UploadStore {
  /** Asking counts as a use, so that it is still there when the build starts. */
  has(hash: string): Promise<boolean>;
  /** It appears whole or not at all. */
  receive(hash: string, body: AsyncIterable<Buffer>, declaredBytes: number): Promise<void>;
  /** Spares those that a build has. */
  removeOlderThan(timeMs: number): Promise<void>;
}

export class Uploads implements UploadStore {
  readonly #dir: string;

  constructor(templateDir: string) {
    this.#dir = join(templateDir, 'uploads');
  }

  async has(hash: string): Promise<boolean> {
    const touching = utimes(this.pathOf(hash), new Date(), new Date());
    return (await touching.then(() => true, unless('ENOENT'))) ?? false;
  }

  async receive(hash: string, body: AsyncIterable<Buffer>, declaredBytes: number): Promise<void> {
    checkSize(declaredBytes);
    await makeDirectory(this.#dir);
    await this.#checkRoom(declaredBytes);
    const partial = join(this.#dir, `${randomUUID()}.part`);
    try {
      await pipeline(this.#bounded(body), createWriteStream(partial, { mode: privateFile, flush: true }));
      await rename(partial, this.pathOf(hash));
    } finally {
      await rm(partial, { force: true });
    }
  }

  /** A build makes a hard link to it, which no later upload changes. */
  pathOf(hash: string): string {
    return join(this.#dir, hash);
  }

  async removeOlderThan(timeMs: number): Promise<void> {
    for (const name of (await readdir(this.#dir).catch(unless('ENOENT'))) ?? []) {
      const found = await stat(join(this.#dir, name)).catch(unless('ENOENT'));
      if (found?.nlink === 1 && found.mtimeMs < timeMs) await rm(join(this.#dir, name), { force: true });
    }
  }

  async *#bounded(body: AsyncIterable<Buffer>): AsyncGenerator<Buffer> {
    let [bytes, checkedAt] = [0, 0];
    for await (const chunk of body) {
      bytes += chunk.length;
      checkSize(bytes);
      if (bytes - checkedAt > checkEveryBytes) {
        checkedAt = bytes;
        await this.#checkRoom(0);
      }
      yield chunk;
    }
  }

  /** Sandboxes' disks lie on the same file system. */
  async #checkRoom(bytes: number): Promise<void> {
    const { bavail, bsize, blocks } = await statfs(this.#dir);
    if (bavail * bsize - bytes >= Math.min(reserveBytes, (blocks * bsize) / 10)) return;
    throw new ApiError(507, "The server's disk has no room for this upload. Delete templates or snapshots.");
  }
}

export function checkSize(bytes: number): void {
  if (bytes <= maxUploadBytes) return;
  throw new ApiError(413, 'An upload can have at most 4 GiB. Split the COPY, or fetch the files in a RUN.');
}
