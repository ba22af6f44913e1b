import { createHash } from 'node:crypto';
import { once } from 'node:events';
import { mkdir, writeFile } from 'node:fs/promises';
import { createServer, type Server } from 'node:http';
import type { AddressInfo } from 'node:net';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { gzip } from 'node:zlib';

interface Descriptor {
  mediaType: string;
  digest: string;
  size: number;
}

export interface PushedLayer {
  descriptor: Descriptor;
  diffId: string;
  tarBytes: number;
}

const digestOf = (bytes: Buffer): string => `sha256:${createHash('sha256').update(bytes).digest('hex')}`;
const manifestType = 'application/vnd.oci.image.manifest.v1+json';

/** Serves images from memory on the loopback. While it is open, skopeo has a home that allows plain HTTP to it. */
export class Registry implements Disposable {
  /** How many bytes of blobs it has sent. */
  sentBytes = 0;
  readonly #contents = new Map<string, Buffer>();
  readonly #home = process.env.HOME;
  readonly #server: Server = createServer(({ url = '' }, response) => {
    const body = url === '/v2/' ? Buffer.from('{}') : this.#contents.get(url.slice(url.lastIndexOf('/') + 1));
    if (url.includes('/blobs/')) this.sentBytes += body?.length ?? 0;
    response.writeHead(body ? 200 : 404, { 'content-type': manifestType }).end(body);
  });

  static async open(home: string): Promise<Registry> {
    const registry = new Registry();
    const dir = join(home, '.config/containers');
    await mkdir(dir, { recursive: true });
    await once(registry.#server.listen(0, '127.0.0.1').unref(), 'listening');
    await writeFile(
      join(dir, 'registries.conf'),
      `[[registry]]\nlocation = "${registry.#address}"\ninsecure = true\n`,
    );
    process.env.HOME = home;
    return registry;
  }

  async pushLayer(tar: Buffer): Promise<PushedLayer> {
    const descriptor = this.#add('layer.v1.tar+gzip', await promisify(gzip)(tar, { level: 3 }));
    return { descriptor, diffId: digestOf(tar), tarBytes: tar.length };
  }

  /** Gives the image's reference. */
  pushImage(tag: string, layers: readonly PushedLayer[]): string {
    const rootfs = { type: 'layers', diff_ids: layers.map(({ diffId }) => diffId) };
    const architecture = process.arch === 'x64' ? 'amd64' : process.arch;
    const config = this.#add(
      'config.v1+json',
      Buffer.from(JSON.stringify({ os: 'linux', architecture, rootfs })),
    );
    const manifest = { schemaVersion: 2, config, layers: layers.map(({ descriptor }) => descriptor) };
    this.#contents.set(tag, Buffer.from(JSON.stringify(manifest)));
    return `${this.#address}/bench:${tag}`;
  }

  [Symbol.dispose](): void {
    this.#server.close();
    if (this.#home === undefined) delete process.env.HOME;
    else process.env.HOME = this.#home;
  }

  get #address(): string {
    return `127.0.0.1:${(this.#server.address() as AddressInfo).port}`;
  }

  #add(type: string, bytes: Buffer): Descriptor {
    const digest = digestOf(bytes);
    this.#contents.set(digest, bytes);
    return { mediaType: `application/vnd.oci.image.${type}`, digest, size: bytes.length };
  }
}
