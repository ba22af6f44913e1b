// The Debian guest that the suite boots, built by the library itself.
import { copyFile, readFile, stat, writeFile } from 'node:fs/promises';
import { basename, join } from 'node:path';
import { packageRoot, programPath } from '#lib/base/programs.js';
import { prepareBootFiles } from '#lib/images/boot-files.js';
import { cpioArchive, initEntry } from '#lib/images/initrd.js';
import { cached } from './cache.mjs';
import { debianRoot, guestKernelPackage, unpackKernel } from './debian.mjs';

/**
 * @param {AbortSignal} [signal]
 * @returns {Promise<import('../../test/linux/fixtures.js').Fixtures>}
 */
export async function prepareGuestFiles(signal) {
  const kernelPackage = await guestKernelPackage(signal);
  const rootTar = await debianRoot(signal);
  const withoutAgent = await buildWithoutAgent(kernelPackage, rootTar, signal);
  const initrd = await addAgent(withoutAgent.initrd, signal);
  const vmlinux = await besideItsModules(withoutAgent.kernel, kernelPackage, signal);
  return { debian: { ...withoutAgent, initrd }, kernelPackage, rootTar, vmlinux };
}

/**
 * For builds inside the emulated host, where unpacking a package takes minutes.
 * @param {string} vmlinux
 * @param {string} kernelPackage
 * @param {AbortSignal} [signal]
 * @returns {Promise<string>}
 */
async function besideItsModules(vmlinux, kernelPackage, signal) {
  const inputs = [`${kernelPackage} ${(await stat(kernelPackage)).mtimeMs}`];
  const entry = { name: 'unpacked-kernel', inputs, activity: "unpacking the guests' kernel", signal };
  const dir = await cached(entry, async (partial) => {
    await unpackKernel(kernelPackage, partial, signal);
    await copyFile(vmlinux, join(partial, 'vmlinux'));
  });
  return join(dir, 'vmlinux');
}

/**
 * @param {string} kernel
 * @param {string} from
 * @param {AbortSignal} [signal]
 * @returns {Promise<import('#lib/images/index.js').BootFiles>}
 */
async function buildWithoutAgent(kernel, from, signal) {
  const inputs = await builderSources();
  const entry = { name: 'debian-guest', inputs, activity: 'building the Debian guest', signal };
  return cachedBootFiles(entry, { from, kernel, agent: '/dev/null' }, prepareBootFiles);
}

/**
 * @param {Parameters<typeof cached>[0]} entry
 * @param {{ from: string, kernel: string, agent: string }} options
 * @param {typeof prepareBootFiles} prepare
 * @returns {Promise<import('#lib/images/index.js').BootFiles>}
 */
export async function cachedBootFiles(entry, options, prepare) {
  const inputs = [...entry.inputs];
  for (const path of [options.kernel, options.from]) inputs.push(`${path} ${(await stat(path)).mtimeMs}`);
  const dir = await cached({ ...entry, inputs }, async (partial) => {
    const files = await prepare({ ...options, dir: partial, signal: entry.signal });
    await writeFile(join(partial, 'files.json'), JSON.stringify(files));
  });
  const files = JSON.parse(await readFile(join(dir, 'files.json'), 'utf8'));
  for (const key of ['kernel', 'initrd', 'root']) files[key] = join(dir, basename(files[key]));
  return files;
}

/**
 * The kernel unpacks a series of archives in order, so the second one's init replaces the first one's.
 * @param {string} initrd
 * @param {AbortSignal} [signal]
 * @returns {Promise<string>}
 */
async function addAgent(initrd, signal) {
  const agent = await readFile(programPath('vmfork-agent'));
  const entry = { name: 'initrd', inputs: [initrd, agent], activity: 'packing the guest agent', signal };
  const dir = await cached(entry, async (partial) => {
    await writeFile(join(partial, 'initrd.cpio'), [
      await readFile(initrd),
      ...cpioArchive([initEntry(agent)]),
    ]);
  });
  return join(dir, 'initrd.cpio');
}

/** @returns {Promise<string[]>} the code of prepareBootFiles, and of what it imports from its directory */
async function builderSources() {
  const names = new Set(['boot-files.js']);
  const sources = [];
  for (const name of names) {
    sources.push(await readFile(join(packageRoot, 'dist/images', name), 'utf8'));
    for (const [, imported] of sources.at(-1).matchAll(/ from '\.\/([\w-]+\.js)'/g)) names.add(imported);
  }
  return sources;
}
