import { randomUUID } from 'node:crypto';
import { createWriteStream } from 'node:fs';
import { pipeline } from 'node:stream/promises';
import { VmforkError } from '../../base/errors.js';
import type { DaemonClient } from '../../daemon/client.js';
import { askShelf } from '../../fleet/calls.js';
import { privateFile } from '../../store/file-system.js';
import { checkSize, type UploadStore } from './uploads.js';

const partBytes = 2 ** 20;

/** One template's files in a fleet's database. An archive is a blob of parts, which several files may share. */
export class FleetFiles implements UploadStore {
  readonly #daemon: DaemonClient;
  readonly #template: string;

  constructor(daemon: DaemonClient, template: string) {
    this.#daemon = daemon;
    this.#template = template;
  }

  async has(hash: string): Promise<boolean> {
    return (await this.read(uploadPath(hash), true)) !== undefined;
  }

  async receive(hash: string, body: AsyncIterable<Buffer>, declaredBytes: number): Promise<void> {
    checkSize(declaredBytes);
    const blob = randomUUID();
    let [waiting, bytes, sent, parts] = [[] as Buffer[], 0, 0, 0];
    const send = async (): Promise<void> => {
      await askShelf(this.#daemon, 'putPart', {
        blob,
        index: parts++,
        base64: Buffer.concat(waiting).toString('base64'),
      });
      [waiting, sent] = [[], bytes];
    };
    for await (const chunk of body) {
      bytes += chunk.length;
      checkSize(bytes);
      waiting.push(chunk);
      if (bytes - sent >= partBytes) await send();
    }
    await send();
    await askShelf(this.#daemon, 'putFile', {
      template: this.#template,
      path: uploadPath(hash),
      value: parts,
      blob,
    });
  }

  async removeOlderThan(timeMs: number): Promise<void> {
    await this.remove(uploadPath(''), Date.now() - timeMs);
  }

  /** `touch` sets its age back to zero. */
  async read<Value>(
    path: string,
    touch = false,
  ): Promise<{ value: Value; blob: string | null; ageMs: number } | undefined> {
    return (await askShelf(this.#daemon, 'getFile', { template: this.#template, path, touch })).file as never;
  }

  async write(path: string, value: unknown, blob?: string): Promise<void> {
    await askShelf(this.#daemon, 'putFile', { template: this.#template, path, value, blob });
  }

  async remove(prefix: string, olderThanMs = 0): Promise<void> {
    await askShelf(this.#daemon, 'removeFiles', { template: this.#template, prefix, olderThanMs });
  }

  /** No later upload changes the new file. */
  async link(from: FleetFiles, source: string, path: string): Promise<void> {
    const { value, blob } = (await from.read<number>(source)) ?? gone(source);
    await this.write(path, value, blob as string);
  }

  async download(path: string, to: string, signal: AbortSignal): Promise<void> {
    const { value: parts, blob } = (await this.read<number>(path)) ?? gone(path);
    const daemon = this.#daemon;
    async function* chunks(): AsyncGenerator<Buffer> {
      for (let index = 0; index < parts; index++) {
        const { base64 } = await askShelf(daemon, 'getPart', { blob: blob as string, index });
        yield Buffer.from(base64 ?? gone(path), 'base64');
      }
    }
    await pipeline(chunks(), createWriteStream(to, { mode: privateFile }), { signal });
  }
}

export function uploadPath(hash: string): string {
  return `uploads/${hash}`;
}

export function gone(path: string): never {
  throw new VmforkError('NOT_FOUND', `The template's file ${path} has been deleted. Build again.`);
}
