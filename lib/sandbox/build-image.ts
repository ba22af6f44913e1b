import { access } from 'node:fs/promises';
import { join } from 'node:path';
import { hasCode, rethrow, VmforkError } from '../base/errors.js';
import { Lease } from '../base/lease.js';
import { abortable } from '../base/waiting.js';
import { type BootFiles, makeOverlayDisk, prepareBootFiles } from '../images/index.js';
import { type DriveOptions, guestNetwork, type Host, type SnapshotInfo, type Vm } from '../index.js';
import { type BuildImageOptions, checkBuildOptions, stepsOf } from './build-options.js';
import { checkSandboxSupport } from './firecracker-version.js';
import { toLabels } from './label.js';
import type { Overrides } from './options.js';
import { checkHost, Sandbox } from './sandbox.js';

/**
 * Boots a Linux guest once, sets it up, and keeps it as a named snapshot for `Sandbox.create`. That depends on
 * no file outside the store. A failure leaves nothing behind.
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
  const [vm, files] = await boot(host, options, { envs, settings: whileBuilding });
  await using _vm = vm;
  const [sandbox, agent] = await Sandbox.fromBooted(vm, signal);
  if (network) {
    const { address, prefix, gateway, dns } = guestNetwork;
    await agent.configureNetwork({ address, prefix, gateway, dns: [dns], signal });
  }
  await mountDrives(sandbox, files, options);
  await runSetup(sandbox, options);

  onProgress?.({ step: 'snapshot', message: `Keeping the image as ${name}` });
  // Otherwise each sandbox would write the same pages to its own disk.
  if (options.diskMiB) await agent.sync({ signal, requestTimeoutMs: 0 });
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

/** The VM gets its own copy of each drive, so the files that were made for it go once it runs. */
async function boot(host: Host, options: BuildImageOptions, overrides: Overrides): Promise<[Vm, BootFiles]> {
  const { from, kernel, modules, root, maxRootMiB, diskMiB, onProgress, signal } = options;
  // The store sweeps this directory if the process dies.
  const lease = await Lease.create(join(host.dir, 'scratch')).catch(rethrow);
  try {
    const dir = join(lease.dir, 'image');
    const files =
      typeof from === 'string'
        ? await prepareBootFiles({ from, dir, kernel, modules, root, maxRootMiB, onProgress, signal })
        : from;
    const drives: DriveOptions[] = [{ id: 'root', path: files.root, kind: files.rootKind, readOnly: true }];
    if (diskMiB) {
      drives.push({ id: 'disk', path: join(lease.dir, 'disk') });
      await makeOverlayDisk(join(lease.dir, 'disk'), diskMiB, { signal });
    }
    drives.push(...(options.drives ?? []).map(({ path }, i) => ({ id: `drive${i}`, path, readOnly: true })));

    onProgress?.({ step: 'boot', message: 'Booting the guest' });
    const { memoryMiB = 512, vcpus, network, limits, balloon, bootTimeoutMs } = options;
    const vm = await host.boot({
      kernel: files.kernel,
      initrd: files.initrd,
      bootArgs: diskMiB ? `${files.bootArgs} vmfork.overlay=${deviceName(files, 0)}` : files.bootArgs,
      drives: drives.map((drive) => ({ ...drive, copy: true })),
      ...{ memoryMiB, vcpus, network, limits, balloon, vsock: true, entropy: true },
      ready: 'vmfork-agent ready',
      readyTimeoutMs: bootTimeoutMs,
      labels: toLabels({ ...overrides, positions: [] }),
      signal,
    });
    return [vm, files];
  } finally {
    await lease.close();
  }
}

/** Linux names block devices in the order in which they were attached. `index` counts from after the root. */
function deviceName({ rootKind }: BootFiles, index: number): string {
  return `/dev/vd${String.fromCharCode('a'.charCodeAt(0) + index + (rootKind === 'block' ? 1 : 0))}`;
}

async function mountDrives(sandbox: Sandbox, files: BootFiles, options: BuildImageOptions): Promise<void> {
  const { drives = [], diskMiB, signal } = options;
  for (const [index, { mountAt }] of drives.entries()) {
    if (mountAt === undefined) continue;
    const device = deviceName(files, index + (diskMiB ? 1 : 0));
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
