import { ApiError } from '../context.js';
import { type Exchange, write } from '../http.js';
import type { Services } from '../services.js';
import { fileArgs, type Guest } from './guest.js';

/** Up to this size the length is that of what was read, since files under /proc claim none. */
const smallBytes = 2 ** 18;

/** A signed URL may be opened in a browser, which must not run a guest's file as a page of the gateway's. */
const headers = { 'content-type': 'application/octet-stream', 'x-content-type-options': 'nosniff' };

export async function download(
  { daemon }: Services,
  guest: Guest,
  path: string,
  exchange: Exchange,
): Promise<void> {
  const { response, signal } = exchange;
  const args = fileArgs(guest, path);
  const chunks = await daemon.readFile(args, { signal });
  const start: Buffer[] = [];
  let sent = 0;
  while (sent <= smallBytes) {
    const { value } = await chunks.next();
    if (!value)
      return void response.writeHead(200, { ...headers, 'content-length': sent }).end(Buffer.concat(start));
    start.push(value);
    sent += value.length;
  }

  const { size, symlinkTarget } = await daemon.call('fileInfo', args, { signal });
  const length = symlinkTarget === undefined && size >= sent && Number.isSafeInteger(size) ? size : undefined;
  response.writeHead(200, { ...headers, ...(length && { 'content-length': length }) });
  await write(exchange, Buffer.concat(start.splice(0)));
  for await (const chunk of chunks) {
    // A file that grows meanwhile is sent as long as it was.
    await write(exchange, length ? chunk.subarray(0, length - sent) : chunk);
    sent += chunk.length;
    if (length && sent >= length) break;
  }
  if (length && sent < length) throw new ApiError(409, `${path} shrank while it was read. Read it again.`);
  response.end();
}
