// Firecracker's bucket of guest kernels, on loopback.
import { createHash } from 'node:crypto';
import { once } from 'node:events';
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { onTestFinished } from 'vitest';
import { builtIn, elfHeader } from '../images/samples.js';

export const md5 = (bytes: Buffer) => createHash('md5').update(bytes).digest();

export function kernelOf(release: string, drivers = builtIn.boot, machine?: number): Buffer {
  return Buffer.concat([
    elfHeader(machine),
    Buffer.from([`Linux version ${release}+ (ci)`, ...drivers, ''].join('\0')),
  ]);
}

/** The names are those below firecracker-ci/. */
export async function serveBucket(
  files: Record<string, Buffer>,
  etagOf = (bytes: Buffer) => md5(bytes).toString('hex'),
) {
  const objects = new Map(Object.entries(files).map(([name, bytes]) => [`firecracker-ci/${name}`, bytes]));
  const requests: string[] = [];
  const server = createServer(({ url = '' }, response) => {
    requests.push(url);
    const { pathname, searchParams: query } = new URL(url, 'http://127.0.0.1');
    if (pathname === '/page') return response.end('<html>Index of /</html>');
    if (pathname !== '/bucket' || query.get('list-type') !== '2') {
      const bytes = objects.get(pathname.slice('/bucket/'.length));
      return response.writeHead(bytes ? 200 : 404).end(bytes);
    }
    const prefix = query.get('prefix') ?? '';
    const entries = [...objects]
      .filter(([key]) => key.startsWith(prefix))
      .map(([key, bytes]) =>
        query.has('delimiter')
          ? `<CommonPrefixes><Prefix>${key.slice(0, key.indexOf('/', prefix.length) + 1)}</Prefix></CommonPrefixes>`
          : `<Contents><Key>${key}</Key><ETag>&quot;${etagOf(bytes)}&quot;</ETag><Size>${bytes.length}</Size></Contents>`,
      );
    return response.end(
      `<ListBucketResult><Prefix>${prefix}</Prefix>${[...new Set(entries)].join('')}</ListBucketResult>`,
    );
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  onTestFinished(() => server.close().closeAllConnections());
  return { url: `http://127.0.0.1:${(server.address() as AddressInfo).port}/bucket`, requests };
}
