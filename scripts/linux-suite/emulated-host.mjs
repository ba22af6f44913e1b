// A machine with working KVM, made of software: QEMU emulates AMD-V, and Debian's kernel drives it.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { constants } from 'node:fs';
import { mkdtemp, readFile, realpath, rm, writeFile } from 'node:fs/promises';
import { availableParallelism, tmpdir } from 'node:os';
import { basename, dirname, join } from 'node:path';
import { packageRoot } from '#lib/programs.js';
import { findTool, runTool } from '#lib/run-tool.js';
import { readWhole } from '#lib/sandbox/images/compression.js';
import { cpioArchive } from '#lib/sandbox/images/initrd.js';
import { readKernelImage } from '#lib/sandbox/images/kernel-image.js';
import { cacheDir, cached } from './cache.mjs';
import { hostKernel } from './debian.mjs';

const qemu = { program: 'qemu-system-x86_64', debianPackage: 'qemu-system-x86' };
const busybox = { program: 'busybox', debianPackage: 'busybox-static' };
const modprobe = { program: 'modprobe', debianPackage: 'kmod' };
const setpriv = { program: 'setpriv', debianPackage: 'util-linux' };

/** Those that reach the outer files, and those whose device nodes appear only once they are loaded. */
const earlyModules = [
  'virtio_pci',
  'virtio_console',
  '9pnet_virtio',
  '9p',
  'overlay',
  'kvm_amd',
  'tun',
  'loop',
];
const ports = ['stdout', 'stderr', 'status'];
const passedVariables = /^(PATH|HOME|LANG|CI|NO_COLOR|FORCE_COLOR|NODE_OPTIONS|XDG_CACHE_HOME|VMFORK_\w+)$/;
const kernelArgs = [
  'console=ttyS0 quiet panic=-1 no_timer_check cryptomgr.notests',
  // Hardening costs a great deal under emulation, and protects nothing here.
  'mitigations=off init_on_alloc=0 audit=0 nowatchdog',
].join(' ');

/**
 * Fetches and unpacks what the emulated host boots from.
 * @param {AbortSignal} signal
 * @returns {Promise<{ vmlinux: string, earlyModules: string, modules: string }>}
 */
export async function prepareEmulatedHost(signal) {
  const { vmlinuz, modules } = await hostKernel(signal);
  const name = `host-boot-${basename(vmlinuz)}-${earlyModules.join('-')}`;
  const dir = await cached(name, "unpacking the emulated host's kernel", async (partial) => {
    const { elf, release } = await readKernelImage({ path: vmlinuz, label: vmlinuz }, signal);
    await writeFile(join(partial, 'vmlinux'), elf);
    const args = ['--dirname', join(modules, '../..'), '--set-version', release, '--show-depends', '--all'];
    const plan = await runTool(modprobe, [...args, ...earlyModules], { signal });
    const entries = [{ name: 'modules', mode: constants.S_IFDIR | 0o755 }];
    for (const path of new Set(plan.match(/(?<=^insmod ).*\.ko(\.\w+)?/gm))) {
      const data = await readWhole({ path, label: path }, signal);
      entries.push({ name: `modules/${100 + entries.length}.ko`, mode: constants.S_IFREG | 0o644, data });
    }
    await writeFile(join(partial, 'modules.cpio'), cpioArchive(entries));
  });
  return { vmlinux: join(dir, 'vmlinux'), earlyModules: join(dir, 'modules.cpio'), modules };
}

/**
 * Runs a command in a new emulated host, and relays its output.
 * @param {string[]} command
 * @param {NodeJS.ProcessEnv} env
 * @param {AbortSignal} signal
 * @returns {Promise<number>} its exit status
 */
export async function runEmulated(command, env, signal) {
  const emulator = await findTool(qemu);
  const host = await prepareEmulatedHost(signal);
  const share = env.VMFORK_LINUX_SHARE ? await realpath(env.VMFORK_LINUX_SHARE) : '';
  const dir = await mkdtemp(join(tmpdir(), 'vmfork-host-'));
  try {
    const initrd = join(dir, 'initrd');
    const job = await describeJob(command, env, host.modules, share);
    await writeFile(initrd, [await readFile(host.earlyModules), ...(await initArchive(job))]);
    // QEMU ends with this process, however that ends.
    const args = ['--pdeathsig', 'KILL', emulator, ...machineArgs(host.vmlinux, initrd, share, env)];
    const child = spawn(await findTool(setpriv), args, {
      stdio: ['ignore', 'pipe', 'pipe', ...ports.map(() => 'pipe')],
    });
    signal.addEventListener('abort', () => child.kill('SIGKILL'));
    if (signal.aborted) child.kill('SIGKILL');
    return await relay(child, signal);
  } finally {
    await rm(dir, { recursive: true, force: true });
  }
}

/**
 * @param {import('node:child_process').ChildProcess} child
 * @param {AbortSignal} signal
 * @returns {Promise<number>}
 */
async function relay(child, signal) {
  const [, serial, complaints, stdout, stderr, statusPort] = child.stdio;
  let log = '';
  let status = '';
  for (const stream of [serial, complaints]) {
    stream.on('data', (text) => {
      log = (log + text).slice(-8192);
    });
  }
  statusPort.on('data', (text) => {
    status += text;
  });
  stdout.pipe(process.stdout);
  stderr.pipe(process.stderr);
  await once(child, 'close');
  signal.throwIfAborted();
  if (status === '') throw new Error(`The emulated host ended before the command did. Its console:\n${log}`);
  return Number(status);
}

/**
 * @param {string} vmlinux
 * @param {string} initrd
 * @param {string} share
 * @param {NodeJS.ProcessEnv} env
 * @returns {string[]}
 */
function machineArgs(vmlinux, initrd, share, env) {
  const cpus = env.VMFORK_LINUX_CPUS || String(Math.min(availableParallelism(), 4));
  const exported = (tag, path) =>
    `local,mount_tag=${tag},path=${path.replaceAll(',', ',,')},security_model=none,multidevs=remap`;
  return [
    ['-machine', 'q35,sata=off,smbus=off', '-accel', 'tcg', '-cpu', 'max'],
    ['-smp', cpus, '-m', env.VMFORK_LINUX_MIB || '6144'],
    ['-nodefaults', '-nic', 'none', '-display', 'none', '-no-reboot', '-serial', 'stdio'],
    ['-kernel', vmlinux, '-initrd', initrd, '-append', kernelArgs],
    ['-virtfs', `${exported('outer', '/')},readonly=on`],
    share ? ['-virtfs', exported('share', share)] : [],
    ['-device', 'virtio-serial-pci,max_ports=4'],
    ...ports.map((name, index) => [
      ['-chardev', `socket,id=${name},fd=${3 + index}`],
      ['-device', `virtserialport,chardev=${name},name=${name}`],
    ]),
  ].flat(2);
}

/**
 * The shell definitions that host-init.sh and host-job.sh read.
 * @param {string[]} command
 * @param {NodeJS.ProcessEnv} env
 * @param {string} modules
 * @param {string} share
 * @returns {Promise<string>}
 */
async function describeJob(command, env, modules, share) {
  const quote = (text) => `'${text.replaceAll("'", `'\\''`)}'`;
  const variables = Object.entries({ ...env, VMFORK_EMULATED_HOST: '1' })
    .filter(([name]) => passedVariables.test(name))
    .map(([name, value]) => `${name}=${value}`);
  const kept = [packageRoot, cacheDir, process.cwd(), dirname(process.execPath)].filter(
    (path) => path !== '/',
  );
  return [
    `modules=${quote(await realpath(modules))} share=${quote(share)} cwd=${quote(process.cwd())}`,
    `each_kept_path() { for path in ${kept.sort().map(quote).join(' ')}; do "$1" "$path"; done; }`,
    `with_command() { "$@" ${[...variables, '/usr/bin/env', '--', ...command].map(quote).join(' ')}; }\n`,
  ].join('\n');
}

/**
 * @param {string} job
 * @returns {Promise<Buffer[]>}
 */
async function initArchive(job) {
  const mode = constants.S_IFREG | 0o755;
  return cpioArchive([
    { name: 'busybox', mode, data: await readFile(await findTool(busybox)) },
    { name: 'init', mode, data: await readFile(new URL('host-init.sh', import.meta.url)) },
    { name: 'run-job', mode, data: await readFile(new URL('host-job.sh', import.meta.url)) },
    { name: 'job', mode, data: Buffer.from(job) },
  ]);
}
