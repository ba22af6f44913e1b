// KVM, userfaultfd, FUSE and the kernel's release.
import { existsSync } from 'node:fs';
import { access, constants, open } from 'node:fs/promises';
import { defaultRequestTimeoutMs } from '../../base/api-connection.js';
import { hasCode, unless } from '../../base/errors.js';
import { native } from '../../base/native.js';
import { findOnPath } from '../../base/run-tool.js';
import { DiskServer } from '../../disks/serving.js';
import { isAtLeast } from '../../firecracker/binary.js';
import type { Host } from '../host.js';
import { asRoot, install, type Machine, Problem, readSetting } from './machine.js';

type Abilities = Awaited<ReturnType<Host['abilities']>>;

/** What came of trying a live fork. */
export type Trial = Abilities | Error;

export async function checkKvm(machine: Machine, trial: Trial): Promise<string> {
  const device = await open('/dev/kvm', 'r+').catch(async (error: NodeJS.ErrnoException) => {
    if (hasCode(error, 'EACCES', 'EPERM')) {
      throw new Problem('This user may not read and write /dev/kvm.', await grantAccess(machine, '/dev/kvm'));
    }
    const message = `/dev/kvm does not open (${error.code}). A VM needs nested virtualisation for it, and a container the device.`;
    throw new Problem(message, ['sudo modprobe kvm_intel || sudo modprobe kvm_amd']);
  });
  await device.close();
  if (hasCode(trial, 'KVM_UNAVAILABLE')) throw trial;
  return '/dev/kvm can be read and written.';
}

export async function checkUserfaultfd(machine: Machine, trial: Trial): Promise<string> {
  const { whyNotLazy } = abilitiesFrom(trial);
  if (!whyNotLazy) return 'Firecracker loaded a snapshot through it.';
  const commands = existsSync('/dev/userfaultfd')
    ? await grantAccess(machine, '/dev/userfaultfd')
    : ['sudo sysctl -w vm.unprivileged_userfaultfd=1'];
  throw new Problem(whyNotLazy.message, commands);
}

export async function checkFuse(machine: Machine, scratchDir: string): Promise<string> {
  const settings = { scratchDir, hasJails: false, requestTimeoutMs: defaultRequestTimeoutMs };
  const server = await DiskServer.start(settings).catch(async (error: Error) => {
    if (!hasCode(error, 'FUSE_UNAVAILABLE')) throw error;
    if (!existsSync('/dev/fuse')) throw new Problem(error.message, ['sudo modprobe fuse']);
    const mayOpen = await access('/dev/fuse', constants.R_OK | constants.W_OK).then(
      () => true,
      unless('EACCES', 'EPERM'),
    );
    throw new Problem(
      error.message,
      mayOpen ? install(machine, ['fuse3']) : await grantAccess(machine, '/dev/fuse'),
    );
  });
  await server.close();
  return 'The disk server mounted its file system.';
}

export function checkWriteProtection(machine: Machine): string {
  if (native().probeUserfault()) return 'The kernel can write-protect through userfaultfd.';
  throw new Problem(
    `Linux ${machine.kernel} cannot write-protect through userfaultfd.`,
    upgradeKernel(machine),
  );
}

export function checkLiveFork(machine: Machine, trial: Trial): string {
  const { whyNotLazy, whyNotLive } = abilitiesFrom(trial);
  if (whyNotLive === undefined)
    return 'A trial guest was saved without its memory, restored, frozen and drained.';
  if (whyNotLazy) throw new Problem('Not tried, since it needs userfaultfd.');
  if (whyNotLive.includes('ptrace'))
    throw new Problem(whyNotLive, ['sudo sysctl -w kernel.yama.ptrace_scope=1']);
  throw new Problem(
    whyNotLive,
    /kernel|Linux/.test(whyNotLive) ? upgradeKernel(machine) : ['npx vmfork setup'],
  );
}

export function checkSharing(machine: Machine, trial: Trial): string {
  const { whyNotShared } = liveAbilitiesFrom(trial);
  if (!whyNotShared) return 'A trial guest mapped shared pages, and its write to one was caught.';
  // Debian 12 has a later kernel only in its backports.
  const { family, version } = machine.distribution;
  const mayUpgrade = whyNotShared.includes('kernel') && !(family === 'debian' && version.startsWith('12'));
  throw new Problem(whyNotShared, mayUpgrade ? upgradeKernel(machine) : []);
}

export function checkParentsEnd(trial: Trial): string {
  const { whyNotHeld } = liveAbilitiesFrom(trial);
  if (whyNotHeld) throw new Problem(whyNotHeld);
  return 'The memory of a trial guest was still there after SIGKILL.';
}

/**
 * KVM_CREATE_VM moves a new thread into the caller's cgroups, and since Linux 6.0 such a move waits for every CPU.
 * Firecracker's docs/prod-host-setup.md has the two remedies. Later kernels start that thread in another way.
 */
export async function checkVmCreation(machine: Machine): Promise<string> {
  const { kernel, distribution } = machine;
  if (!isAtLeast(kernel, '6.0') || isAtLeast(kernel, '6.13'))
    return `Linux ${kernel} creates VMs without delay.`;
  if ((await readSetting(machine, '/sys/module/kvm/parameters/nx_huge_pages')) === 'never') {
    return 'KVM has nx_huge_pages=never.';
  }
  const mounts = await readSetting(machine, '/proc/self/mountinfo');
  const options = `${mounts} ${await readSetting(machine, '/proc/cmdline')}`;
  if (/,favordynmods\b|cgroup_favordynmods=(true|1|y|on)/.test(options)) return 'Cgroups have favordynmods.';

  const message = `On Linux ${kernel}, KVM_CREATE_VM can wait for a lock on all cgroups.`;
  const unified = /^(?:\S+ ){4}(\S+) .* - cgroup2 /m.exec(mounts)?.[1];
  if (unified) throw new Problem(message, [`sudo mount -o remount,favordynmods ${unified}`]);
  const multihit = await readSetting(machine, '/sys/devices/system/cpu/vulnerabilities/itlb_multihit');
  const argument = multihit === 'Not affected' ? 'kvm.nx_huge_pages=never' : 'cgroup_favordynmods=true';
  throw new Problem(`${message} Boot with ${argument}.`, addBootArgument(distribution.family, argument));
}

function addBootArgument(family: Machine['distribution']['family'], argument: string): string[] {
  if (family === 'other') return [];
  if (family === 'rhel' || family === 'fedora')
    return asRoot([`grubby --update-kernel=ALL --args=${argument}`, 'reboot']);
  return [
    `echo 'GRUB_CMDLINE_LINUX="$GRUB_CMDLINE_LINUX ${argument}"' | sudo tee /etc/default/grub.d/vmfork.cfg`,
    ...asRoot(['update-grub', 'reboot']),
  ];
}

/** Gives no command where the release offers no Linux 6.1. */
function upgradeKernel({ distribution: { family, version }, kernel }: Machine): string[] {
  const major = Number.parseInt(version, 10);
  const thenReboot = (...commands: string[]): string[] => asRoot([...commands, 'reboot']);
  switch (family) {
    case 'debian':
      return major < 12 ? [] : thenReboot('apt install linux-image-amd64');
    case 'ubuntu': {
      if (major < 22) return ['sudo do-release-upgrade'];
      // A cloud's flavour moves on to newer kernels by itself.
      const cloud = /-(aws|azure|gcp|oracle)$/.exec(kernel)?.[1];
      return thenReboot(`apt install linux-${cloud ?? (major === 22 ? 'generic-hwe-22.04' : 'generic')}`);
    }
    case 'rhel':
      if (major >= 10) return thenReboot('dnf upgrade kernel');
      return thenReboot(
        `dnf install https://www.elrepo.org/elrepo-release-${major}.el${major}.elrepo.noarch.rpm`,
        'dnf --enablerepo=elrepo-kernel install kernel-ml',
      );
    case 'fedora':
      return thenReboot('dnf upgrade kernel');
    case 'other':
      return [];
  }
}

async function grantAccess(machine: Machine, device: string): Promise<string[]> {
  const preparation = (await findOnPath('setfacl')) ? [] : install(machine, ['acl']);
  return [...preparation, `sudo setfacl -m u:$USER:rw ${device}`];
}

function liveAbilitiesFrom(trial: Trial): Abilities {
  const abilities = abilitiesFrom(trial);
  if (abilities.whyNotLive) throw new Problem('Not tried, since it needs live forks.');
  return abilities;
}

function abilitiesFrom(trial: Trial): Abilities {
  if (!(trial instanceof Error)) return trial;
  const causes = ['FIRECRACKER_NOT_FOUND', 'UNSUPPORTED_VERSION', 'KVM_UNAVAILABLE', 'NOT_BUILT'];
  const isReported = hasCode(trial, ...causes, 'UNSUPPORTED_PLATFORM');
  throw new Problem(`Not tried, since no VM could run.${isReported ? '' : ` ${trial.message}`}`);
}
