import { tmpdir } from 'node:os';
import { resolve } from 'node:path';
import { checkOptions, checkText } from '../base/arguments.js';
import { native } from '../base/native.js';
import { abortable, throwIfAborted, type WaitOptions } from '../base/waiting.js';
import { defaultStoreDir } from '../store/index.js';
import { checkReflinks, inDirectoryNear } from './checks/directories.js';
import { checkGuestKernel } from './checks/guest-kernel.js';
import {
  checkFuse,
  checkKvm,
  checkLiveFork,
  checkParentsEnd,
  checkSharing,
  checkUserfaultfd,
  checkVmCreation,
  checkWriteProtection,
  type Trial,
} from './checks/kernel.js';
import { type Machine, Problem, thisMachine } from './checks/machine.js';
import { checkFirecracker, checkImageTools, checkNetwork, checkSandboxVersion } from './checks/programs.js';
import { checkCgroups, checkOomKills, checkRlimits, fanOut } from './checks/resources.js';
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
  | 'shared-memory'
  | 'parent-exit'
  | 'vm-creation'
  | 'fuse'
  | 'reflinks'
  | 'limits'
  | 'cgroups'
  | 'oom-kills'
  | 'network'
  | 'sandboxes'
  | 'guest-kernel'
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
  /** After a failure: a shell command that mends it. There is none if it could not be tried, or no command would work here. */
  fix?: string;
}

interface Check {
  name: HostCheckName;
  required?: true;
  lost: string;
  /** For a failure that is not a Problem, which has its own. */
  fix?: string;
  /** Gives the detail, or throws. */
  run(): Promise<string> | string;
}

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
  const checks = listChecks(await thisMachine(), resolve(dir), firecracker, trial, signal);
  const results: HostCheck[] = [];
  for (const { name, required = false, lost, fix: usualFix, run } of checks) {
    throwIfAborted(signal);
    try {
      results.push({ name, ok: true, required, detail: await abortable(Promise.resolve(run()), signal) });
    } catch (error) {
      throwIfAborted(signal);
      const fix = error instanceof Problem ? error.commands.join(' && ') : usualFix;
      results.push({
        name,
        ok: false,
        required,
        detail: (error as Error).message,
        lost,
        ...(fix && { fix }),
      });
    }
  }
  return results;
}

function listChecks(
  machine: Machine,
  dir: string,
  firecracker: string | undefined,
  trial: Trial,
  signal: AbortSignal | undefined,
): Check[] {
  const everything = { required: true, lost: 'No VM can run.' } as const;
  const lostLive = "Forks copy the parent's dirty memory while it is paused.";
  return [
    {
      name: 'addon',
      ...everything,
      fix: 'npm rebuild vmfork --build-from-source',
      run: () => native() && `Loaded by Node ${process.versions.node} on Linux ${machine.kernel}.`,
    },
    { name: 'firecracker', ...everything, fix: 'npx vmfork setup', run: () => checkFirecracker(firecracker) },
    { name: 'kvm', ...everything, run: () => checkKvm(machine, trial) },
    {
      name: 'store',
      ...everything,
      fix: 'export VMFORK_DIR="$HOME/vmfork-store"',
      run: () => inDirectoryNear(dir, async () => `${dir} can be written.`),
    },
    {
      name: 'userfaultfd',
      lost: 'Children wait for a flat copy of memory, and no fork is live.',
      run: () => checkUserfaultfd(machine, trial),
    },
    { name: 'write-protect', lost: lostLive, run: () => checkWriteProtection(machine) },
    { name: 'live-fork', lost: lostLive, run: () => checkLiveFork(machine, trial) },
    {
      name: 'shared-memory',
      lost: 'Each child holds its own copy of every page that it reads.',
      run: () => checkSharing(machine, trial),
    },
    {
      name: 'parent-exit',
      lost: 'A parent that ends before its fork is drained takes the children with it.',
      run: () => checkParentsEnd(trial),
    },
    { name: 'vm-creation', lost: 'Every VM takes longer to start.', run: () => checkVmCreation(machine) },
    {
      name: 'fuse',
      lost: "A fork reflinks or copies each writable disk, inside the parent's pause.",
      run: () => inDirectoryNear(tmpdir(), (scratch) => checkFuse(machine, scratch)),
    },
    {
      name: 'reflinks',
      lost: "Without FUSE, and for a writable pmem drive, a fork copies the used part of the disk inside the parent's pause.",
      fix: 'export VMFORK_DIR=/path/on/xfs-or-btrfs',
      run: () => inDirectoryNear(dir, checkReflinks),
    },
    { name: 'limits', lost: `A fork of ${fanOut} children may fail.`, run: () => checkRlimits(machine) },
    {
      name: 'cgroups',
      lost: "A VM's processor time, memory and processes cannot be limited.",
      run: () => checkCgroups(machine),
    },
    {
      name: 'oom-kills',
      lost: 'When memory runs out for one VM, Node and all other VMs end with it.',
      run: () => checkOomKills(machine),
    },
    { name: 'network', lost: 'VMs cannot have a network.', run: () => checkNetwork(machine) },
    {
      name: 'sandboxes',
      lost: 'No image can be built or started.',
      run: () => checkSandboxVersion(firecracker),
    },
    {
      name: 'guest-kernel',
      lost: 'An image is built only if it is given a kernel.',
      fix: 'npx vmfork setup',
      run: () => checkGuestKernel(signal),
    },
    {
      name: 'image-tools',
      lost: 'Images that need these programs cannot be built.',
      run: () => checkImageTools(machine),
    },
  ];
}

function tryLiveFork(firecracker: string | undefined, signal: AbortSignal | undefined): Promise<Trial> {
  return inDirectoryNear(tmpdir(), async (dir) => {
    await using host = await Host.open({ dir, firecracker, pool: 0, signal });
    return await abortable(host.abilities(), signal);
  });
}
