// The Debian guest that the suite boots, built by the library itself.
import { createHash } from 'node:crypto';
import { readdir, readFile, rm, stat, utimes, writeFile } from 'node:fs/promises';
import { basename, join } from 'node:path';
import { packageRoot, programPath } from '#lib/programs.js';
import { prepareBootFiles } from '#lib/sandbox/images/index.js';
import { cacheDir, cached } from './cache.mjs';
import { debianRoot, guestKernelPackage } from './debian.mjs';

const prefix = 'debian-guest-';
/** Other checkouts may be using other builds, so only those that have lain idle are removed. */
const maxIdleMs = 2 * 60 * 60 * 1000;

/**
 * @param {AbortSignal} signal
 * @returns {Promise<import('../../test/linux/fixtures.js').Fixtures>}
 */
export async function prepareGuestFiles(signal) {
  const kernelPackage = await guestKernelPackage(signal);
  const rootTar = await debianRoot(signal);
  const name = prefix + (await fingerprint([kernelPackage, rootTar]));
  const dir = await cached(name, 'building the Debian guest', async (partial) => {
    const files = await prepareBootFiles({ from: rootTar, kernel: kernelPackage, dir: partial, signal });
    await writeFile(join(partial, 'files.json'), JSON.stringify(files));
  });
  await utimes(dir, new Date(), new Date());
  await removeIdleBuilds();

  const debian = JSON.parse(await readFile(join(dir, 'files.json'), 'utf8'));
  for (const key of ['kernel', 'initrd', 'root']) debian[key] = join(dir, basename(debian[key]));
  return { debian, kernelPackage, rootTar };
}

/**
 * Changes with the agent, the builder and the downloads.
 * @param {string[]} downloads
 * @returns {Promise<string>}
 */
async function fingerprint(downloads) {
  const builder = join(packageRoot, 'dist/sandbox/images');
  const sources = (await readdir(builder)).filter((name) => name.endsWith('.js')).sort();
  const hash = createHash('sha256').update(await readFile(programPath('vmfork-agent')));
  for (const name of sources) hash.update(await readFile(join(builder, name)));
  for (const path of downloads) hash.update(String((await stat(path)).ctimeMs));
  return hash.digest('hex').slice(0, 16);
}

async function removeIdleBuilds() {
  for (const name of await readdir(cacheDir)) {
    if (!name.startsWith(prefix)) continue;
    const path = join(cacheDir, name);
    if (Date.now() - (await stat(path)).mtimeMs > maxIdleMs) await rm(path, { recursive: true, force: true });
  }
}
