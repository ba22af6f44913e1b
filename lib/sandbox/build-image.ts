import { access } from 'node:fs/promises';
import { join } from 'node:path';
import { hasCode, rethrow, VmforkError } from '../base/errors.js';
import { Lease } from '../base/lease.js';
import { abortable } from '../base/waiting.js';
import { deviceName, makeOverlayDisk } from '../images/index.js';
import { type DriveOptions, guestNetwork, type Host, type SnapshotInfo, type Vm } from '../index.js';
import {
  type BuildImageOptions,
  checkBuildOptions,
  defaultDiskMiB,
  defaultMemoryMiB,
  stepsOf,
} from './build-options.js';
import { checkSandboxSupport } from './firecracker-version.js';
import { toLabels } from './label.js';
import type { Overrides } from './options.js';
import { prepareRoot } from './root-drives.js';
import { checkHost, Sandbox } from './sandbox.js';

/** Linux reports only free runs of 2 MiB by default. These are 64 KiB, from Linux 6.2. */
const reportingArgs = ' page_reporting.page_reporting_order=4';

/**
 * Boots a Linux guest once, sets it up, and keeps it as a named snapshot for `Sandbox.create`. That depends on
 * no file outside the store. A failure leaves only converted layers behind, for the next build or `gc`.
 * @throws CommandExitError if a set-up command fails
 */
export async function buildImage(host: Host, options: BuildImageOptions): Promise<SnapshotInfo> {
  checkHost(host);
  const { envs, settings } = checkBuildOptions(options);
  const { name, metadata, replace, network, onProgress, signal } = options;
  checkSandboxSupport(host.firecracker);
  if (!replace) await checkNameIsFree(host, options);
  for (const { path } of options.drives ?? []) await access(path).catch(rethrow);

  // The lifetime is for the image's sandboxes, and must not cut the build short.
  const { lifetimeMs, ...whileBuilding } = settings;
  const [vm, devices] = await boot(host, options, { envs, settings: whileBuilding });
  await using _vm = vm;
  const [sandbox, agent] = await Sandbox.fromBooted(vm, signal);
  if (network) {
    const { address, prefix, gateway, dns } = guestNetwork;
    await agent.configureNetwork({ address, prefix, gateway, dns: [dns], signal });
  }
  await mountDrives(sandbox, devices, options);
  await runSetup(sandbox, options);

  onProgress?.({ step: 'snapshot', message: `Keeping the image as ${name}` });
  // Otherwise each sandbox would write the same pages to its own disk.
  if (options.diskMiB !== 0) await agent.sync({ signal, requestTimeoutMs: 0 });
  agent.setDescendantLifetime(lifetimeMs ?? 0);
  await using snapshot = await sandbox.snapshot({ name, metadata, replace, signal });
  return await snapshot.info();
}

async function checkNameIsFree(host: Host, { name, signal }: BuildImageOptions): Promise<void> {
  try {
    await (await host.snapshots.get(name, { signal })).close();
  } catch (error) {
    if (hasCode(error, 'NOT_FOUND')) return;
    throw error;
  }
  const message = `There is already a snapshot named ${JSON.stringify(name)}. Use another name, or replace it.`;
  throw new VmforkError('ALREADY_EXISTS', message, { snapshot: name });
}

/** Gives the VM, and the guest's devices for `options.drives`. The files that were made for it go once it runs. */
async function boot(host: Host, options: BuildImageOptions, overrides: Overrides): Promise<[Vm, string[]]> {
  const { diskMiB = defaultDiskMiB, onProgress, signal } = options;
  // The store sweeps this directory if the process dies.
  const lease = await Lease.create(join(host.dir, 'scratch')).catch(rethrow);
  try {
    const { kernel, initrd, bootArgs, drives } = await prepareRoot(host.dir, lease.dir, options);
    const attach = (drive: DriveOptions): string => {
      const index = drives.filter(({ kind }) => kind !== 'pmem').length;
      drives.push({ ...drive, copy: true });
      return deviceName('block', index);
    };
    const disk = join(lease.dir, 'disk');
    if (diskMiB) await makeOverlayDisk(disk, diskMiB, { signal });
    const overlay = diskMiB ? ` vmfork.overlay=${attach({ id: 'disk', path: disk })}` : '';
    const devices = (options.drives ?? []).map(({ path }, i) =>
      attach({ id: `drive${i}`, path, readOnly: true }),
    );

    onProgress?.({ step: 'boot', message: 'Booting the guest' });
    const { memoryMiB = defaultMemoryMiB, vcpus, network, limits, bootTimeoutMs } = options;
    const balloon = options.balloon ?? (await staysLiveWithBalloon(host, signal));
    const vm = await host.boot({
      ...{ kernel, initrd, bootArgs: bootArgs + overlay + (balloon ? reportingArgs : ''), drives },
      ...{ memoryMiB, vcpus, network, limits, balloon, vsock: true, entropy: true },
      ready: 'vmfork-agent ready',
      readyTimeoutMs: bootTimeoutMs,
      labels: toLabels({ ...overrides, positions: [] }),
      signal,
    });
    return [vm, devices];
  } finally {
    await lease.close();
  }
}

async function staysLiveWithBalloon(host: Host, signal: AbortSignal | undefined): Promise<boolean> {
  const { whyNotLive, whyUnguarded } = await abortable(host.abilities(), signal);
  return whyNotLive === undefined && whyUnguarded === undefined;
}

async function mountDrives(
  sandbox: Sandbox,
  devices: readonly string[],
  options: BuildImageOptions,
): Promise<void> {
  const { drives = [], signal } = options;
  for (const [index, device] of devices.entries()) {
    const mountAt = drives[index]?.mountAt;
    if (mountAt === undefined) continue;
    await sandbox.files.makeDir(mountAt, { user: 'root', signal });
    await sandbox.commands.run(['mount', '-o', 'ro', device, mountAt], { user: 'root', signal });
  }
}

async function runSetup(sandbox: Sandbox, options: BuildImageOptions): Promise<void> {
  const { setupTimeoutMs: timeoutMs = 1_800_000, onProgress, onOutput, signal } = options;
  for (const [index, step] of stepsOf(options).entries()) {
    if (typeof step === 'function') {
      onProgress?.({ step: 'setup', message: `Running step ${index + 1}` });
      await abortable(Promise.resolve(step(sandbox)), signal);
      continue;
    }
    onProgress?.({ step: 'setup', message: `Running ${typeof step === 'string' ? step : step.join(' ')}` });
    await sandbox.commands.run(step, {
      onStdout: (text) => onOutput?.(text, 'stdout'),
      onStderr: (text) => onOutput?.(text, 'stderr'),
      timeoutMs,
      signal,
    });
  }
}
