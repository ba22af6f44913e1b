// Kernels and a root file system, from wherever this machine's apt gets its packages.
import { readdir, realpath, rename, rm, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { VmforkError } from '#lib/base/errors.js';
import { runTool } from '#lib/base/run-tool.js';
import { cached, remove } from './cache.mjs';

const aptCache = { program: 'apt-cache', debianPackage: 'apt' };
const aptConfig = { program: 'apt-config', debianPackage: 'apt' };
const aptGet = { program: 'apt-get', debianPackage: 'apt' };
const debootstrap = { program: 'debootstrap', debianPackage: 'debootstrap' };
const depmod = { program: 'depmod', debianPackage: 'kmod' };
const dpkgDeb = { program: 'dpkg-deb', debianPackage: 'dpkg' };
const tar = { program: 'tar', debianPackage: 'tar' };

/**
 * Debian's cloud kernel, for guests.
 * @param {AbortSignal} signal
 * @returns {Promise<string>} the path of its package
 */
export async function guestKernelPackage(signal) {
  if (process.env.VMFORK_LINUX_KERNEL) return realpath(process.env.VMFORK_LINUX_KERNEL);
  const entry = { name: 'guest-kernel', activity: 'fetching a kernel for guests', signal };
  const dir = await cached(entry, (partial) => downloadKernel('cloud-amd64', partial, signal));
  return join(dir, 'kernel.deb');
}

/**
 * Debian's generic kernel, unpacked, for the emulated host. The cloud kernel lacks 9p.
 * @param {AbortSignal} signal
 * @returns {Promise<{ vmlinuz: string, modules: string }>}
 */
export async function hostKernel(signal) {
  const entry = { name: 'host-kernel', activity: 'fetching a kernel for the emulated host', signal };
  const dir = await cached(entry, async (partial) => {
    await downloadKernel('amd64', partial, signal);
    await unpackKernel(join(partial, 'kernel.deb'), partial, signal);
    await rm(join(partial, 'kernel.deb'));
    const [release] = await readdir(join(partial, 'lib/modules'));
    await runTool(depmod, ['--basedir', partial, release], { signal });
  });
  const [release] = await readdir(join(dir, 'lib/modules'));
  return { vmlinuz: join(dir, 'boot', `vmlinuz-${release}`), modules: join(dir, 'lib/modules') };
}

/**
 * Leaves the modules in `lib/modules`.
 * @param {string} kernelPackage
 * @param {string} dir
 * @param {AbortSignal} [signal]
 */
export async function unpackKernel(kernelPackage, dir, signal) {
  await runTool(dpkgDeb, ['--extract', kernelPackage, dir], { signal });
  // Newer packages keep their modules under /usr.
  if (!(await readdir(dir)).includes('lib')) await rename(join(dir, 'usr/lib'), join(dir, 'lib'));
}

/**
 * A minimal Debian with Python.
 * @param {AbortSignal} signal
 * @returns {Promise<string>} the path of a tar
 */
export async function debianRoot(signal) {
  if (process.env.VMFORK_LINUX_ROOT) return realpath(process.env.VMFORK_LINUX_ROOT);
  const entry = { name: 'debian-root', activity: 'installing a Debian root with Python', signal };
  const dir = await cached(entry, async (partial) => {
    if (process.getuid() !== 0) {
      throw new Error('debootstrap needs root. Run this as root, or name a tar in VMFORK_LINUX_ROOT.');
    }
    const { mirror, suite } = await aptSource(signal);
    const proxy = await runTool(aptConfig, ['dump', '--format', '%v', 'Acquire::http::Proxy'], { signal });
    const env = proxy.startsWith('http') ? { http_proxy: proxy } : {};
    const root = join(partial, 'root');
    const args = ['--variant=minbase', '--include=python3,iproute2,procps', suite, root, mirror];
    await runTool(debootstrap, args, { env, signal, ownProcessGroup: true });
    await writeFile(join(root, 'etc/hostname'), 'debian\n');
    const unwanted = ['var/cache/apt/*', 'var/lib/apt/lists/*', 'usr/share/doc/*', 'usr/share/locale/*'];
    const excludes = unwanted.map((pattern) => `--exclude=./${pattern}`);
    await runTool(tar, ['-cf', '../root.tar', '--numeric-owner', ...excludes, '.'], { cwd: root, signal });
    await remove(root);
  });
  return join(dir, 'root.tar');
}

/**
 * @param {string} flavour
 * @param {string} dir
 * @param {AbortSignal} signal
 */
async function downloadKernel(flavour, dir, signal) {
  const pattern = new RegExp(`^linux-image-\\d+\\.\\d+\\.\\d+[^-]*(-\\d+)?-${flavour}$`);
  const names = (await runTool(aptCache, ['pkgnames', 'linux-image-'], { signal }))
    .split('\n')
    .filter((name) => pattern.test(name))
    .sort(new Intl.Collator('en', { numeric: true }).compare);
  const name = names.findLast((candidate) => candidate.startsWith('linux-image-6.12.')) ?? names.at(-1);
  if (!name) {
    const message = `apt offers no Debian ${flavour} kernel. On Debian, run apt-get update first.`;
    throw new VmforkError('NOT_FOUND', message);
  }
  await runTool(aptGet, ['download', name], { cwd: dir, signal });
  const [file] = await readdir(dir);
  await rename(join(dir, file), join(dir, 'kernel.deb'));
}

/**
 * @param {AbortSignal} signal
 * @returns {Promise<{ mirror: string, suite: string }>}
 */
async function aptSource(signal) {
  const args = ['indextargets', '--format', '$(REPO_URI) $(CODENAME)', 'Label: Debian', 'Component: main'];
  const [mirror, suite] =
    (await runTool(aptGet, args, { signal }))
      .split('\n')
      .map((line) => line.split(' '))
      .find(([, codename]) => /^[a-z]+$/.test(codename ?? '')) ?? [];
  if (!mirror) throw new Error('apt knows no Debian mirror. On Debian, run apt-get update first.');
  return { mirror, suite };
}
