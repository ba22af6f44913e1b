import { once } from 'node:events';
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { onTestFinished, vi } from 'vitest';
import { scratch } from './harness.js';
import { type Files, writeFiles } from './samples.js';

export interface Registry {
  address: string;
  /** The digests of the blobs that were downloaded. */
  fetched: string[];
}

/** Serves layouts as tags of `team/app` over plain HTTP, which a configuration in a new home tells skopeo to accept. */
export async function serveRegistry(tags: Record<string, Files>): Promise<Registry> {
  const files: Files = Object.assign({}, ...Object.values(tags));
  const digestOf = (name = '') =>
    tags[name] ? JSON.parse(tags[name]['index.json'] as string).manifests[0].digest : name;
  const fetched: string[] = [];
  const server = createServer(({ url = '', method }, response) => {
    const [, kind, name] = /^\/v2\/team\/app\/(manifests|blobs)\/(.+)$/.exec(url) ?? [];
    const body = url === '/v2/' ? '{}' : files[`blobs/${digestOf(name).replace(':', '/')}`];
    if (kind === 'blobs' && method === 'GET') fetched.push(name);
    response.writeHead(body ? 200 : 404, {
      'content-type':
        kind === 'manifests' ? 'application/vnd.oci.image.manifest.v1+json' : 'application/json',
    });
    response.end(body ?? '{"errors":[{"code":"MANIFEST_UNKNOWN","message":"manifest unknown"}]}');
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  const address = `127.0.0.1:${(server.address() as AddressInfo).port}`;
  const settings = `[[registry]]\nlocation = "${address}"\ninsecure = true\n`;
  vi.stubEnv('HOME', writeFiles(scratch(), { '.config/containers/registries.conf': settings }));
  onTestFinished(() => {
    server.close();
    vi.unstubAllEnvs();
  });
  return { address, fetched };
}
