// Firecracker's CI uploads its guest kernels to an S3 bucket, in a new directory each week. No name is fixed,
// so its getting-started guide reads the bucket's listing, as this does.
import { newestFirst, versionPattern } from '../base/downloads.js';
import { VmforkError } from '../base/errors.js';
import type { Server } from './download.js';

export interface ListedKernel {
  version: string;
  /** On the server. */
  path: string;
  etag: string;
}

const buildsPrefix = 'firecracker-ci/';
const buildPattern = /^firecracker-ci\/\d{8}-[\w.-]+\/$/;
const maxListingBytes = 2 ** 21;
const maxBuilds = 26;

/** `wanted` is a whole version, or a series such as 6.18. */
export function isOfVersion(version: string, wanted: string): boolean {
  return `${version}.`.startsWith(`${wanted}.`);
}

/** Takes it from the newest build that has one, since the very newest may still be uploading. */
export async function findListedKernel(server: Server, wanted: string): Promise<ListedKernel> {
  const builds = elements(await list(server, `${buildsPrefix}&delimiter=/`), 'Prefix')
    .filter((prefix) => buildPattern.test(prefix))
    .sort()
    .reverse();
  const others = new Set<string>();
  for (const build of builds.slice(0, maxBuilds)) {
    const kernels = await kernelsOf(server, build);
    const found = kernels.find(({ version }) => isOfVersion(version, wanted));
    if (found) return found;
    for (const { version } of kernels) others.add(version);
  }
  const versions = [...others].sort(newestFirst);
  const remedy =
    versions.length > 0 ? `Choose one of ${versions.join(', ')}.` : 'Name a mirror in VMFORK_KERNEL_MIRROR.';
  const message = `${server.url} lists no guest kernel ${wanted}. ${remedy}`;
  throw new VmforkError('NOT_FOUND', message, { url: server.url, versions });
}

/** Beside each kernel lie its configuration and other flavours, whose names go on after the version. */
async function kernelsOf(server: Server, build: string): Promise<ListedKernel[]> {
  const prefix = `${build}x86_64/vmlinux-`;
  return elements(await list(server, prefix), 'Contents')
    .flatMap((object) => {
      const field = (name: string): string => elements(object, name)[0] ?? '';
      const version = field('Key').slice(prefix.length);
      if (!field('Key').startsWith(prefix) || !versionPattern.test(version)) return [];
      const etag = field('ETag').replace(/"|&quot;|&#34;/g, '');
      return { version, path: `/${prefix}${version}`, etag };
    })
    .sort((a, b) => newestFirst(a.version, b.version));
}

async function list(server: Server, query: string): Promise<string> {
  const path = `?list-type=2&prefix=${query}`;
  const xml = await server.readText(path, maxListingBytes);
  if (xml.includes('</ListBucketResult>')) return xml;
  throw server.failure(path, 'it is not the listing of an S3 bucket');
}

function elements(xml: string, name: string): string[] {
  return xml
    .split(`<${name}>`)
    .slice(1)
    .map((rest) => rest.split(`</${name}>`, 1)[0] as string);
}
