// Made-up layers, whose files are as large and as compressible as a distribution's.
import { createCipheriv, createHash } from 'node:crypto';
import { buffer } from 'node:stream/consumers';
import { pack } from 'tar-stream';

/** Of each 20 files, in KiB. Most of a Debian root's files are small, and most of its bytes are in a few. */
const sizesKiB: readonly number[] = [
  0.1, 0.3, 0.5, 0.8, 1, 1, 2, 2, 3, 3, 4, 5, 7, 9, 12, 18, 27, 45, 90, 330,
];

/** An uncompressed tar with `count` files under `dir`, ten to a directory and 28 KiB each on average. */
export function madeUpLayer(dir: string, count: number): Promise<Buffer> {
  const key = createHash('md5').update(dir).digest();
  const noise = createCipheriv('aes-128-ctr', key, Buffer.alloc(16));
  const archive = pack();
  for (let index = 0; index < count; index++) {
    const size = Math.round(1024 * (sizesKiB[index % sizesKiB.length] as number));
    // Two random bits in a byte compress to about a third.
    const content = noise.update(Buffer.alloc(size)).map((byte) => 97 + (byte & 3));
    archive.entry(
      { name: `${dir}/${Math.floor(index / 200)}/${Math.floor(index / 10)}/${index}`, mtime: new Date(0) },
      Buffer.from(content),
    );
  }
  archive.finalize();
  return buffer(archive as unknown as AsyncIterable<Buffer>);
}
