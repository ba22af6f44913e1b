import { createHash } from 'node:crypto';
import { once } from 'node:events';
import { Readable, type Writable } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import { createGzip } from 'node:zlib';
import { pack } from 'tar-stream';
import { optional } from '../../base/waiting.js';
import { privateFile } from '../file-system.js';
import { addToDigest, digestEntry, type Entry } from './archive-manifest.js';

/** Guest memory is large, and higher levels take three times as long to save a tenth. */
const gzipLevel = 1;
const chunkBytes = 256 * 1024;

/** Writes a gzip tar that ends with a digest. Ends the destination on success, and destroys it on failure. */
export async function writeEntries(
  entries: AsyncIterable<Entry>,
  destination: Writable,
  signal: AbortSignal,
): Promise<void> {
  const tar = pack();
  const add = ({ name, bytes }: Entry): Promise<void> =>
    new Promise((resolve, reject) => {
      const sink = tar.entry({ name, mode: privateFile }, bytes, (error) =>
        error ? reject(error) : resolve(),
      );
      sink.on('error', reject);
    });
  const fill = async (): Promise<void> => {
    const digest = createHash('sha256');
    for await (const entry of entries) {
      addToDigest(digest, entry);
      await add(entry);
    }
    await add({ name: digestEntry, bytes: Buffer.from(`${digest.digest('hex')}\n`) });
    tar.finalize();
  };
  // The pipeline receives every failure that matters. Destroying the tar afterwards can raise one more.
  optional(once(tar as unknown as Readable, 'close'));
  const filling = fill().catch((error: Error) => tar.destroy(error));
  try {
    const plain = Readable.from(tar, { objectMode: false });
    await pipeline(plain, createGzip({ level: gzipLevel, chunkSize: chunkBytes }), destination, { signal });
  } finally {
    tar.destroy();
    await filling;
  }
}
