import type { Readable } from 'node:stream';
import { createGunzip } from 'node:zlib';
import type { ResultOf } from '../../daemon/client.js';
import { ApiError } from '../context.js';
import { notOffered } from '../failures.js';
import { bodyOf, type Exchange, limited, sendJson } from '../http.js';
import type { Services } from '../services.js';
import { fileArgs, type Guest, required } from './guest.js';
import { readParts } from './multipart.js';

const metadataPrefix = 'x-metadata-';

export async function upload(
  services: Services,
  guest: Guest,
  path: string,
  exchange: Exchange,
): Promise<void> {
  const { daemon, limits } = services;
  const { request, response, signal } = exchange;
  const metadata = Object.entries(request.headers).flatMap(([name, value]) =>
    name.startsWith(metadataPrefix) ? `${name.slice(metadataPrefix.length)}=${value}` : [],
  );
  const written: ResultOf<'writeFile'>[] = [];
  const store = async (name: string | undefined, input: Readable): Promise<void> => {
    if (path && written.length > 0)
      throw new ApiError(400, 'A path is for one file. Leave it out to send several.');
    if (written.length >= limits.uploadFiles) {
      throw new ApiError(413, `An upload may have ${limits.uploadFiles} files. Send them in several.`);
    }
    const args = { ...fileArgs(guest, required(path || name)), metadata };
    written.push(await daemon.call('writeFile', args, { input, signal }));
  };
  const type = request.headers['content-type'] ?? '';
  const body = decoded(exchange, limits.uploadBytes);
  try {
    await (/^multipart\//i.test(type) ? readParts(type, body, store) : store(undefined, body));
  } finally {
    body.destroy();
  }
  sendJson(response, 200, written);
}

function decoded(exchange: Exchange, maxBytes: number): Readable {
  const encoding = exchange.request.headers['content-encoding']?.toLowerCase() ?? 'identity';
  if (encoding !== 'identity' && encoding !== 'gzip')
    throw notOffered(`the encoding ${encoding}`, 'Use gzip or none.');
  const body = bodyOf(exchange, maxBytes);
  if (encoding === 'identity') return body;
  const [gunzip, plain] = [createGunzip(), limited(maxBytes)];
  body.on('error', (error) => plain.destroy(error));
  gunzip.on('error', ({ message }) =>
    plain.destroy(new ApiError(400, `The body is not valid gzip: ${message}.`)),
  );
  // Its reader gets the error too, but may not have begun.
  plain
    .on('error', () => undefined)
    .once('close', () => {
      body.destroy();
      gunzip.destroy();
    });
  return body.pipe(gunzip).pipe(plain);
}
