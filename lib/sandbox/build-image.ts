import { createHash } from 'node:crypto';
import { createReadStream } from 'node:fs';
import { access } from 'node:fs/promises';
import { join } from 'node:path';
import { cloneFile } from '../base/clone-file.js';
import { hasCode, rethrow, unless, VmforkError } from '../base/errors.js';
import { newId } from '../base/ids.js';
import { Lease } from '../base/lease.js';
import { abortable } from '../base/waiting.js';
import { deviceName, makeOverlayDisk, type RunStep } from '../images/index.js';
import type { DriveOptions, Host, SnapshotInfo, Vm } from '../index.js';
import { SharedFile } from '../store/index.js';
import {
  type BuildImageOptions,
  checkBuildOptions,
  defaultDiskMiB,
  defaultMemoryMiB,
  stepsOf,
} from './build-options.js';
import { checkSandboxSupport } from './firecracker-version.js';
import { bootGuest } from './guest.js';
import type { Recipe } from './label.js';
import type { Overrides } from './options.js';
import { fromLayeredFiles, type PreparedRoot, prepareRoot } from './root-drives.js';
import { runForBuild, runStep } from './run-step.js';
import { checkHost, Sandbox } from './sandbox.js';
import { startService } from './service.js';
import { toService } from './service-options.js';
import type { VmClient } from './vm-client.js';

/**
 * Boots a Linux guest once, sets it up, and keeps it as a named snapshot for `Sandbox.create`. That depends on
 * no file outside the store. A failure leaves only converted layers behind, for the next build or `gc`.
 * @throws CommandExitError if a set-up command fails
 */
export async function buildImage(host: Host, options: BuildImageOptions): Promise<SnapshotInfo> {
  checkHost(host);
  const overrides = checkBuildOptions(options);
  checkSandboxSupport(host.firecracker);
  if (!options.replace) await checkNameIsFree(host, options);
  for (const { path } of options.drives ?? []) await access(path).catch(rethrow);
  // The store sweeps this directory if the process dies.
  const lease = await Lease.create(join(host.dir, 'scratch')).catch(rethrow);
  return build(host, lease.dir, options, overrides).finally(() => lease.close());
}

async function build(
  host: Host,
  dir: string,
  options: BuildImageOptions,
  overrides: Overrides,
): Promise<SnapshotInfo> {
  const { name, metadata, replace, onProgress, signal } = options;
  const root = await prepareRoot(host.dir, dir, options, async (step: RunStep) => {
    // A step is cached by its own inputs, so it gets neither the image's envs nor its drives.
    const plain = { ...options, drives: [], balloon: false };
    const [vm, agent] = await boot(host, dir, fromLayeredFiles(step.files), plain, {
      ...overrides,
      envs: {},
    });
    await using _vm = vm;
    await runStep(agent, step, options);
  });
  const service = toService(options, root.config);

  onProgress?.({ step: 'boot', message: 'Booting the guest' });
  const [vm, agent] = await boot(host, dir, root, options, overrides);
  await using _vm = vm;
  await runSetup(vm, agent, options);
  Object.assign(agent.label.recipe as Recipe, { service, volatile: await findVolatile(agent, options) });
  if (service) {
    onProgress?.({ step: 'service', message: `Starting ${[service.start].flat().join(' ')}` });
    agent.label.servicePid = await startService(agent, service, options);
  } else if (root.config?.entrypoint && options.start === undefined) {
    onProgress?.({
      step: 'service',
      message: "The image's ENTRYPOINT is not run unless it is started as a service",
    });
  }

  onProgress?.({ step: 'snapshot', message: `Keeping the image as ${name}` });
  // Otherwise each sandbox would write the same pages to its own disk.
  if (options.diskMiB !== 0) await agent.sync({ signal, requestTimeoutMs: 0 });
  const kernel = await identifiedCopy(root.kernel, dir, signal).catch(rethrow);
  const initrd = await identifiedCopy(root.initrd, dir, signal).catch(rethrow);
  await using snapshot = await vm.snapshot({ name, metadata, replace, files: { kernel, initrd }, signal });
  return await snapshot.info();
}

async function checkNameIsFree(host: Host, { name, signal }: BuildImageOptions): Promise<void> {
  try {
    await (await host.snapshots.get(name, { local: true, signal })).close();
  } catch (error) {
    if (hasCode(error, 'NOT_FOUND')) return;
    throw error;
  }
  const message = `There is already a snapshot named ${JSON.stringify(name)}. Use another name, or replace it.`;
  throw new VmforkError('ALREADY_EXISTS', message, { snapshot: name });
}

async function boot(
  host: Host,
  dir: string,
  root: PreparedRoot,
  options: BuildImageOptions,
  overrides: Overrides,
): Promise<[Vm, VmClient]> {
  const { diskMiB = defaultDiskMiB, memoryMiB = defaultMemoryMiB, signal } = options;
  const drives = [...root.drives];
  const attach = (drive: DriveOptions): string => {
    const index = drives.filter(({ kind }) => kind !== 'pmem').length;
    drives.push({ ...drive, copy: true });
    return deviceName('block', index);
  };
  await using disk = new SharedFile(join(dir, newId('disk')));
  if (diskMiB) await makeOverlayDisk(disk.path, diskMiB, { signal });
  const bootArgs =
    root.bootArgs + (diskMiB ? ` vmfork.overlay=${attach({ id: 'disk', path: disk.path })}` : '');
  const mounts = (options.drives ?? []).flatMap(({ path, mountAt }, index) => {
    const device = attach({ id: `drive${index}`, path, readOnly: true });
    return mountAt === undefined ? [] : { device, at: mountAt };
  });
  const { vcpus, network, limits, balloon, bootTimeoutMs } = options;
  return await bootGuest(host, {
    ...{ kernel: root.kernel, initrd: root.initrd, drives, memoryMiB, vcpus, network, limits, balloon },
    ...{
      label: { ...overrides, image: newId('image'), recipe: { bootArgs, mounts } },
      bootTimeoutMs,
      signal,
    },
  });
}

async function runSetup(vm: Vm, agent: VmClient, options: BuildImageOptions): Promise<void> {
  const { onProgress, signal } = options;
  for (const [index, step] of stepsOf(options).entries()) {
    if (typeof step === 'function') {
      onProgress?.({ step: 'setup', message: `Running step ${index + 1}` });
      await abortable(Promise.resolve(step(await Sandbox.from(vm, { signal }))), signal);
    } else {
      onProgress?.({ step: 'setup', message: `Running ${[step].flat().join(' ')}` });
      await runForBuild(agent, step, options);
    }
  }
}

/** Says what another boot of the image's drives would lose, if anything. */
async function findVolatile(agent: VmClient, options: BuildImageOptions): Promise<string | undefined> {
  const hasProcesses = await agent
    .signalAll(0, { signal: options.signal })
    .catch(unless('UNSUPPORTED_VERSION'));
  if (hasProcesses !== false) return 'the processes that its setup left running, which start would run again';
  if (options.diskMiB === 0 && stepsOf(options).length > 0)
    return 'what its setup wrote, since it has no disk';
  return undefined;
}

/** It is named by its contents, so that the store keeps it once for all images. */
async function identifiedCopy(
  path: string,
  dir: string,
  signal: AbortSignal | undefined,
): Promise<{ path: string; id: string }> {
  const copy = join(dir, newId('file'));
  await cloneFile(path, copy, signal);
  const hash = createHash('sha512');
  for await (const chunk of createReadStream(copy, { highWaterMark: 2 ** 20 })) hash.update(chunk);
  return { path: copy, id: hash.digest('hex').slice(0, 32) };
}
