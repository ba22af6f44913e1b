// S3's ETag is the MD5 of a file. For an upload in parts it is the MD5 of their MD5s, a dash and their number.
import { createHash } from 'node:crypto';
import { createReadStream } from 'node:fs';
import { stat } from 'node:fs/promises';

const mib = 2 ** 20;
/** S3 takes no smaller parts, except for the last. */
const minPartBytes = 5 * mib;

export function isChecksum(etag: string): boolean {
  return /^[0-9a-f]{32}(-[1-9]\d{0,3})?$/.test(etag);
}

export async function matchesEtag(path: string, etag: string, signal?: AbortSignal): Promise<boolean> {
  const md5 = async (start: number, length: number): Promise<Buffer> => {
    const hash = createHash('md5');
    for await (const chunk of createReadStream(path, { start, end: start + length - 1, signal })) {
      hash.update(chunk);
    }
    return hash.digest();
  };
  const [digest, parts] = etag.split('-');
  if (parts === undefined) return (await md5(0, Number.POSITIVE_INFINITY)).toString('hex') === digest;

  // The size of a part is not recorded, and uploaders choose whole MiB.
  const { size } = await stat(path);
  for (let partBytes = minPartBytes; partBytes < Math.max(size, minPartBytes) + mib; partBytes += mib) {
    if (Math.ceil(size / partBytes) !== Number(parts)) continue;
    const hash = createHash('md5');
    for (let start = 0; start < size; start += partBytes) hash.update(await md5(start, partBytes));
    if (hash.digest('hex') === digest) return true;
  }
  return false;
}
