// serve-files.js DIR ADDRESS PORT: stands in for a registry or a package index. It prints its port.
import { readFile } from 'node:fs/promises';
import { createServer } from 'node:http';
import { join } from 'node:path';

const [dir, address, port] = process.argv.slice(2);
const server = createServer(async ({ url }, response) => {
  const body = url === '/v2/' ? '{}' : await readFile(join(dir, join('/', url))).catch(() => undefined);
  if (url.includes('/manifests/'))
    response.setHeader('content-type', 'application/vnd.oci.image.manifest.v1+json');
  response.statusCode = body ? 200 : 404;
  response.end(body);
});
server.listen(Number(port), address, () => console.log(server.address().port));
process.stdin.on('end', () => process.exit()).resume();
