import {
  access,
  constants,
  mkdtemp,
  open,
  readdir,
  readFile,
  readlink,
  rm,
  writeFile,
} from 'node:fs/promises';
import { release, tmpdir } from 'node:os';
import { basename, dirname, join, resolve } from 'node:path';
import { checkOptions, checkText } from '../base/arguments.js';
import { cloneFile } from '../base/clone-file.js';
import { hasCode, type VmforkError } from '../base/errors.js';
import { native } from '../base/native.js';
import { findOnPath } from '../base/run-tool.js';
import { abortable, throwIfAborted, type WaitOptions } from '../base/waiting.js';
import { type FirecrackerBinary, findFirecracker } from '../firecracker/binary.js';
import { Cgroups } from '../firecracker/cgroups.js';
import type { KernelFiles } from '../firecracker/own-cgroup.js';
import type { Abilities } from '../firecracker/proof.js';
import { checkNetworkSupport } from '../network/preflight.js';
import { defaultStoreDir } from '../store/index.js';
import { Host } from './host.js';

export interface CheckHostOptions extends WaitOptions {
  /** The store whose file system is checked. It is not opened, and need not exist. */
  dir?: string;
  /** As for `Host.open`. */
  firecracker?: string;
}

export type HostCheckName =
  | 'addon'
  | 'firecracker'
  | 'kvm'
  | 'store'
  | 'userfaultfd'
  | 'write-protect'
  | 'live-fork'
  | 'reflinks'
  | 'limits'
  | 'cgroups'
  | 'network'
  | 'image-tools';

export interface HostCheck {
  name: HostCheckName;
  ok: boolean;
  /** Whether no VM runs without it. */
  required: boolean;
  /** What was found. */
  detail: string;
  /** After a failure: what does not work. */
  lost?: string;
  /** After a failure: a shell command that mends it. A check that could not be tried has none. */
  fix?: string;
}

interface Examination {
  name: HostCheckName;
  required?: true;
  lost: string;
  fix: string;
  /** Gives the detail, or throws. An error's `commands`, if it has any, replace the usual fix. */
  run(): Promise<string>;
}

const fanOut = 1000;
/** Enough for the widest fork and the pool beside it. */
const neededLimits = [
  { row: 'Max open files', resource: 'nofile', what: 'open files', least: 16 * fanOut },
  { row: 'Max processes', resource: 'nproc', what: 'processes', least: 4 * fanOut },
] as const;
/** A program, and its Debian package. */
const imageTools = {
  mke2fs: 'e2fsprogs',
  fakeroot: 'fakeroot',
  xz: 'xz-utils',
  zstd: 'zstd',
  skopeo: 'skopeo',
};
const upgradeKernel = 'sudo apt install linux-image-amd64 && sudo reboot';

/** Finds out what works on this machine, by trying. It changes nothing, and a failed check is no error. */
export async function checkHost(options: CheckHostOptions = {}): Promise<HostCheck[]> {
  const {
    dir = defaultStoreDir(),
    firecracker,
    signal,
  } = checkOptions('options', options, ['dir', 'firecracker', 'signal']);
  checkText('dir', dir);
  if (firecracker !== undefined) checkText('firecracker', firecracker);
  throwIfAborted(signal);
  const trial = await tryLiveFork(firecracker, signal).catch((error: Error) => error);
  const checks: HostCheck[] = [];
  for (const { name, required = false, lost, fix, run } of examinations(resolve(dir), firecracker, trial)) {
    throwIfAborted(signal);
    try {
      checks.push({ name, ok: true, required, detail: await run() });
    } catch (error) {
      const { message, commands = [fix] } = error as Error & { commands?: string[] };
      const remedy = commands.length > 0 && { fix: commands.join(' && ') };
      checks.push({ name, ok: false, required, detail: message, lost, ...remedy });
    }
  }
  return checks;
}

function examinations(dir: string, firecracker: string | undefined, trial: Abilities | Error): Examination[] {
  const everything = { required: true, lost: 'No VM can run.' } as const;
  const lostLive = "Forks copy the parent's dirty memory while it is paused.";
  return [
    {
      name: 'addon',
      ...everything,
      fix: 'npm rebuild vmfork --build-from-source',
      run: async () => native() && `Loaded by Node ${process.versions.node} on Linux ${release()}.`,
    },
    {
      name: 'firecracker',
      ...everything,
      fix: 'npx vmfork setup',
      run: async () => describeBinary(await findFirecracker(firecracker)),
    },
    { name: 'kvm', ...everything, fix: 'sudo setfacl -m u:$USER:rw /dev/kvm', run: () => checkKvm(trial) },
    {
      name: 'store',
      ...everything,
      fix: 'export VMFORK_DIR="$HOME/vmfork-store"',
      run: () => inDirectoryNear(dir, async () => `${dir} can be written.`),
    },
    {
      name: 'userfaultfd',
      lost: 'Children wait for a flat copy of memory, and no fork is live.',
      fix: 'sudo setfacl -m u:$USER:rw /dev/userfaultfd',
      run: async () => {
        const { whyNotLazy } = abilitiesFrom(trial);
        if (!whyNotLazy) return 'Firecracker loaded a snapshot through it.';
        if (await exists('/dev/userfaultfd')) throw whyNotLazy;
        throw failure(whyNotLazy.message, 'sudo sysctl -w vm.unprivileged_userfaultfd=1');
      },
    },
    {
      name: 'write-protect',
      lost: lostLive,
      fix: upgradeKernel,
      run: async () => {
        if (native().probeUserfault()) return 'The kernel can write-protect through userfaultfd.';
        throw new Error(`Linux ${release()} cannot write-protect through userfaultfd.`);
      },
    },
    { name: 'live-fork', lost: lostLive, fix: 'npx vmfork setup', run: async () => checkLiveFork(trial) },
    {
      name: 'reflinks',
      lost: "A fork copies the used part of each writable disk, inside the parent's pause.",
      fix: 'export VMFORK_DIR=/path/on/xfs-or-btrfs',
      run: () => inDirectoryNear(dir, checkReflinks),
    },
    { name: 'limits', lost: `A fork of ${fanOut} children may fail.`, fix: 'ulimit -a', run: checkRlimits },
    {
      name: 'cgroups',
      lost: "A VM's processor time, memory and processes cannot be limited.",
      fix: `systemd-run ${process.geteuid?.() === 0 ? '' : '--user '}--scope -p Delegate=yes $SHELL`,
      run: checkCgroups,
    },
    { name: 'network', lost: 'VMs cannot have a network.', fix: 'sudo -s', run: checkNetwork },
    {
      name: 'image-tools',
      lost: 'Images that need these programs cannot be built.',
      fix: `sudo apt install ${Object.values(imageTools).join(' ')}`,
      run: checkImageTools,
    },
  ];
}

function failure(message: string, ...commands: string[]): Error {
  return Object.assign(new Error(message), { commands });
}

function exists(path: string): Promise<boolean> {
  return access(path).then(
    () => true,
    () => false,
  );
}

function tryLiveFork(firecracker: string | undefined, signal: AbortSignal | undefined): Promise<Abilities> {
  return inDirectoryNear(tmpdir(), async (dir) => {
    await using host = await Host.open({ dir, firecracker, pool: 0, signal });
    return await abortable(host.abilities(), signal);
  });
}

/** Works in a temporary directory on the file system where `path` is, or would be made. */
async function inDirectoryNear<Result>(
  path: string,
  work: (dir: string) => Promise<Result>,
): Promise<Result> {
  let dir: string;
  try {
    dir = await mkdtemp(join(path, '.vmfork-check-'));
  } catch (error) {
    if (hasCode(error, 'ENOENT') && path !== dirname(path)) return inDirectoryNear(dirname(path), work);
    throw new Error(`Nothing can be made in ${path} (${(error as NodeJS.ErrnoException).code}).`);
  }
  return work(dir).finally(() => rm(dir, { recursive: true, force: true }));
}

function abilitiesFrom(trial: Abilities | Error): Abilities {
  if (!(trial instanceof Error)) return trial;
  const causes = ['FIRECRACKER_NOT_FOUND', 'UNSUPPORTED_VERSION', 'KVM_UNAVAILABLE', 'NOT_BUILT'];
  const isReported = hasCode(trial, ...causes, 'UNSUPPORTED_PLATFORM');
  throw failure(`Not tried, since no VM could run.${isReported ? '' : ` ${trial.message}`}`);
}

function describeBinary({ description, path }: FirecrackerBinary): string {
  return `${description} at ${path}`;
}

async function checkKvm(trial: Abilities | Error): Promise<string> {
  const device = await open('/dev/kvm', 'r+').catch((error: NodeJS.ErrnoException) => {
    if (hasCode(error, 'EACCES', 'EPERM')) throw new Error('This user may not read and write /dev/kvm.');
    const message = `/dev/kvm does not open (${error.code}). A VM needs nested virtualisation for it, and a container the device.`;
    throw failure(message, 'sudo modprobe kvm_intel || sudo modprobe kvm_amd');
  });
  await device.close();
  if (hasCode(trial, 'KVM_UNAVAILABLE')) throw trial;
  return '/dev/kvm can be read and written.';
}

function checkLiveFork(trial: Abilities | Error): string {
  const { whyNotLazy, whyNotLive } = abilitiesFrom(trial);
  if (whyNotLive === undefined)
    return 'A trial guest was saved without its memory, restored, frozen and drained.';
  if (whyNotLazy) throw failure('Not tried, since it needs userfaultfd.');
  if (whyNotLive.includes('ptrace')) throw failure(whyNotLive, 'sudo sysctl -w kernel.yama.ptrace_scope=1');
  throw /kernel|Linux/.test(whyNotLive) ? failure(whyNotLive, upgradeKernel) : new Error(whyNotLive);
}

async function checkReflinks(dir: string): Promise<string> {
  await writeFile(join(dir, 'original'), Buffer.alloc(2 ** 16, 1));
  const { reflinked } = await cloneFile(join(dir, 'original'), join(dir, 'clone'));
  if (reflinked) return "The store's file system clones files without copying.";
  throw new Error(`The file system of ${dirname(dir)} has no reflinks.`);
}

async function checkRlimits(): Promise<string> {
  const table = await readFile('/proc/self/limits', 'utf8');
  const limits = neededLimits.map((limit) => ({
    ...limit,
    value: new RegExp(`^${limit.row} +(\\S+)`, 'm').exec(table)?.[1],
  }));
  const detail = `Up to ${limits.map(({ value, what }) => `${value} ${what}`).join(' and ')}.`;
  const raises = limits
    .filter(({ value, least }) => Number(value) < least)
    .map(({ resource, least }) => `sudo prlimit --pid $$ --${resource}=${least}`);
  if (raises.length > 0) throw failure(detail, ...raises);
  return detail;
}

/** Making a real cgroup can move this process and its neighbours, so each change is only tested for access. */
async function checkCgroups(): Promise<string> {
  const mayChange = async (path: string): Promise<void> => {
    if (await exists(path)) await access(path, constants.W_OK);
  };
  const rehearsal: KernelFiles = {
    read: async (path) => (basename(path) === 'cgroup.procs' ? '' : readFile(path, 'utf8')),
    write: mayChange,
    list: (dir) => readdir(dir),
    readlink: (path) => readlink(path),
    mkdir: (dir) => mayChange(dirname(dir)),
    rmdir: async () => {},
  };
  await using cgroups = new Cgroups(rehearsal);
  await cgroups.create({ cpus: 1, memoryMiB: 128, processes: 64 });
  return 'This process may make cgroups with the cpu, memory and pids controllers.';
}

async function checkNetwork(): Promise<string> {
  await checkNetworkSupport().catch((error: VmforkError) => {
    const commands = error.debianPackage ? [`apt install ${error.debianPackage}`] : error.commands;
    if (!Array.isArray(commands)) throw error;
    throw failure(error.message, ...commands.map((command) => `sudo ${command}`));
  });
  return 'Privileges, tools, forwarding and the firewall allow it.';
}

async function checkImageTools(): Promise<string> {
  const missing: [program: string, debianPackage: string][] = [];
  for (const tool of Object.entries(imageTools)) if (!(await findOnPath(tool[0]))) missing.push(tool);
  if (missing.length === 0) return `Found ${Object.keys(imageTools).join(', ')}.`;
  const install = `sudo apt install ${missing.map(([, debianPackage]) => debianPackage).join(' ')}`;
  throw failure(`Not installed: ${missing.map(([program]) => program).join(', ')}.`, install);
}
