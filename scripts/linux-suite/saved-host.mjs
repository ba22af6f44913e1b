// The emulated host is booted once and saved while it waits for a job. Each run restores it from there.
import { once } from 'node:events';
import { constants } from 'node:fs';
import { readFile, stat, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { setTimeout } from 'node:timers/promises';
import { findTool, runTool } from '#lib/base/run-tool.js';
import { withTimeout } from '#lib/base/waiting.js';
import { readWhole, wholeFile } from '#lib/images/compression.js';
import { cpioArchive } from '#lib/images/initrd.js';
import { readKernelImage } from '#lib/images/kernel-image.js';
import { cached } from './cache.mjs';
import { hostKernel } from './debian.mjs';
import { hardwareArgs, Qemu, qemuTool } from './qemu.mjs';

const busybox = { program: 'busybox', debianPackage: 'busybox-static' };
const modprobe = { program: 'modprobe', debianPackage: 'kmod' };

/** Any other module is loaded on demand, which takes seconds in every run. */
const preloadedModules = [
  'virtio_pci virtio_console virtio_blk 9pnet_virtio 9p overlay kvm_amd',
  'crc32c_generic ext4 loop xfs fuse',
  'tun veth nf_tables nft_chain_nat nft_nat nft_masq nft_ct nft_reject_inet nft_fib_inet',
].flatMap((names) => names.split(' '));

const kernelArgs = [
  'console=ttyS0 quiet panic=-1 no_timer_check cryptomgr.notests tsc=reliable',
  // Hardening costs a great deal under emulation, and protects nothing here.
  'mitigations=off init_on_alloc=0 audit=0 nowatchdog',
].join(' ');
const bootArgs = ['-kernel', 'vmlinux', '-initrd', 'initrd', '-append', kernelArgs];

const bootTimeoutMs = 600_000;
const pollMs = 20;

/**
 * @typedef {{ dir: string, modules: string }} SavedHost
 * @param {AbortSignal} [signal]
 * @returns {Promise<SavedHost>}
 */
export async function saveHost(signal) {
  const emulator = await stat(await findTool(qemuTool));
  const { vmlinuz, modules } = await hostKernel(signal);
  const programs = [
    { name: 'busybox', data: await readFile(await findTool(busybox)) },
    { name: 'init', data: await readFile(new URL('host-init.sh', import.meta.url)) },
    { name: 'run-job', data: await readFile(new URL('host-job.sh', import.meta.url)) },
  ].map((entry) => ({ ...entry, mode: constants.S_IFREG | 0o755 }));
  const inputs = [`${emulator.mtimeMs}`, vmlinuz, kernelArgs, ...hardwareArgs(), ...preloadedModules];
  inputs.push(...programs.map(({ data }) => data));

  const entry = { name: 'saved-host', inputs, activity: 'booting and saving the emulated host', signal };
  const dir = await cached(entry, async (partial) => {
    const { elf, release } = await readKernelImage({ ...(await wholeFile(vmlinuz)), label: vmlinuz }, signal);
    await writeFile(join(partial, 'vmlinux'), elf);
    const entries = [...programs, ...(await moduleEntries(modules, release, signal))];
    await writeFile(join(partial, 'initrd'), cpioArchive(entries));
    await bootAndSave(partial, signal);
  });
  return { dir, modules };
}

/**
 * @param {SavedHost} host
 * @param {{ share?: string, signal?: AbortSignal }} options
 * @returns {Promise<Qemu>} a running machine that waits for its job
 */
export async function restoreHost({ dir }, { share, signal }) {
  const qemu = await Qemu.start({ args: [...bootArgs, '-incoming', 'exec:cat state'], dir, share, signal });
  while ((await qemu.ask('query-status')).status === 'inmigrate') await setTimeout(pollMs);
  await qemu.ask('cont');
  return qemu;
}

/**
 * @param {string} modules
 * @param {string} release
 * @param {AbortSignal} [signal]
 * @returns {Promise<import('#lib/images/initrd.js').InitrdEntry[]>}
 */
async function moduleEntries(modules, release, signal) {
  const args = ['--dirname', join(modules, '../..'), '--set-version', release, '--show-depends', '--all'];
  const plan = await runTool(modprobe, [...args, ...preloadedModules], { signal });
  const entries = [{ name: 'modules', mode: constants.S_IFDIR | 0o755 }];
  for (const path of new Set(plan.match(/(?<=^insmod ).*\.ko(\.\w+)?/gm))) {
    const data = await readWhole({ ...(await wholeFile(path)), label: path }, signal);
    entries.push({ name: `modules/${100 + entries.length}.ko`, mode: constants.S_IFREG | 0o644, data });
  }
  return entries;
}

/**
 * @param {string} dir
 * @param {AbortSignal} [signal]
 */
async function bootAndSave(dir, signal) {
  const qemu = await Qemu.start({ args: bootArgs, dir, signal });
  try {
    const waiting = Promise.race([once(qemu.ports.control, 'data'), qemu.closed]);
    await withTimeout(waiting, bootTimeoutMs, () => `The emulated host did not boot:\n${qemu.log}`);
    await qemu.ask('stop');
    await qemu.ask('migrate-set-parameters', { 'max-bandwidth': 2 ** 40 });
    await qemu.ask('migrate', { uri: 'exec:cat >state' });
    for (let status; status !== 'completed'; await setTimeout(pollMs)) {
      ({ status } = await qemu.ask('query-migrate'));
      if (status === 'failed') throw await qemu.failure('could not be saved');
    }
  } finally {
    // This also waits for the cat, which holds QEMU's output open until it has written everything.
    await qemu.close();
  }
}
