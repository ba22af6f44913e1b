import { createHash } from 'node:crypto';
import { open } from 'node:fs/promises';
import { checkText, outOfRange, wrongType } from '../base/arguments.js';
import { hasCode, VmforkError } from '../base/errors.js';
import { abortable, throwIfAborted, type WaitOptions } from '../base/waiting.js';

export interface DownloadProgress {
  receivedBytes: number;
  /** Undefined when the server does not say. */
  totalBytes: number | undefined;
}

export interface DownloadOptions extends WaitOptions {
  baseUrl?: string;
  onProgress?: (progress: DownloadProgress) => void;
}

const stallTimeoutMs = 60_000;

/** An official address, or the mirror that stands in for it. Paths start after its `url`. */
export class Server {
  readonly url: string;
  readonly #mirrorVariable: string;
  readonly #options: DownloadOptions;

  constructor(officialUrl: string, mirrorVariable: string, options: DownloadOptions) {
    const { baseUrl, onProgress } = options;
    if (onProgress !== undefined && typeof onProgress !== 'function') {
      throw wrongType('onProgress', 'a function', onProgress);
    }
    this.url =
      baseUrl === undefined
        ? checkBaseUrl(mirrorVariable, process.env[mirrorVariable] || officialUrl)
        : checkBaseUrl('baseUrl', baseUrl);
    this.#mirrorVariable = mirrorVariable;
    this.#options = options;
  }

  async readText(path: string, maxBytes: number): Promise<string> {
    let text = '';
    for await (const { chunk } of this.#download(path, maxBytes))
      text += Buffer.from(chunk).toString('latin1');
    return text;
  }

  /** Makes a new file, and gives its SHA-256. */
  async save(path: string, destination: string, maxBytes: number): Promise<string> {
    const hash = createHash('sha256');
    await using file = await open(destination, 'wx');
    for await (const { chunk, ...progress } of this.#download(path, maxBytes)) {
      hash.update(chunk);
      await file.appendFile(chunk);
      this.#options.onProgress?.(progress);
    }
    await file.sync();
    return hash.digest('hex');
  }

  failure(path: string, reason: string, cause?: unknown): VmforkError {
    const url = this.url + path;
    const message = `Could not download ${url}: ${reason}. Try again, or name a mirror in ${this.#mirrorVariable}.`;
    return new VmforkError('DOWNLOAD_FAILED', message, { url, cause });
  }

  mismatch(path: string, checksum: string, facts: { expected: string; actual?: string }): VmforkError {
    const url = this.url + path;
    const message = `${url} does not match ${checksum}, so nothing was installed. Try again, or use another mirror.`;
    return new VmforkError('INVALID_FILE', message, { url, ...facts });
  }

  async *#download(path: string, maxBytes: number): AsyncGenerator<DownloadProgress & { chunk: Uint8Array }> {
    const [url, { signal }] = [this.url + path, this.#options];
    const request = new AbortController();
    const abort = (): void => request.abort();
    const stall = setTimeout(() => request.abort(new Error('the server stopped sending')), stallTimeoutMs);
    signal?.addEventListener('abort', abort);
    try {
      throwIfAborted(signal);
      // A checksum is of the stored file, which fetch would otherwise be free to decode.
      const response = await fetch(url, {
        signal: request.signal,
        headers: { 'accept-encoding': 'identity' },
      });
      if (response.status === 404) {
        const message = `There is no ${url}. Check the version, and the mirror if you use one.`;
        throw new VmforkError('NOT_FOUND', message, { url });
      }
      if (!response.ok) throw new Error(`the server answered ${response.status}`);
      const totalBytes = Number(response.headers.get('content-length')) || undefined;
      let receivedBytes = 0;
      const reader = response.body?.getReader();
      while (reader) {
        // After an abort, fetch never settles a read of a body that had already arrived in full.
        const { value: chunk } = await abortable(reader.read(), request.signal);
        if (!chunk) return;
        stall.refresh();
        receivedBytes += chunk.length;
        if (Math.max(receivedBytes, totalBytes ?? 0) > maxBytes)
          throw new Error(`it is over ${maxBytes} bytes`);
        yield { chunk, receivedBytes, totalBytes };
      }
    } catch (error) {
      throwIfAborted(signal);
      if (hasCode(error, 'NOT_FOUND')) throw error;
      const { message, cause } = error as Error;
      throw this.failure(path, (cause as Error | undefined)?.message || message, error);
    } finally {
      clearTimeout(stall);
      signal?.removeEventListener('abort', abort);
      abort();
    }
  }
}

function checkBaseUrl(name: string, given: unknown): string {
  const text = checkText(name, given);
  const url = URL.canParse(text) ? new URL(text) : undefined;
  if (url?.username || url?.password) throw new RangeError(`${name} must not hold a user name or password.`);
  if (!url || !/^https?:$/.test(url.protocol) || url.search || url.hash) {
    throw outOfRange(name, 'an http or https address without a query', text);
  }
  return `${url.origin}${url.pathname.replace(/\/+$/, '')}`;
}
