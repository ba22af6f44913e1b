import { open, stat } from 'node:fs/promises';
import { resolve } from 'node:path';
import {
  checkBoolean,
  checkChoice,
  checkInteger,
  checkOptions,
  checkText,
  wrongType,
} from '../base/arguments.js';
import { rethrow, VmforkError } from '../base/errors.js';
import { type WaitOptions, withTimeout } from '../base/waiting.js';
import {
  checkDriveId,
  copiedDisk,
  Disks,
  type DriveSpec,
  diskInPlace,
  fileNameOf,
  linkedDisk,
} from '../disks/index.js';
import { isAtLeast } from '../firecracker/binary.js';
import { checkLimits, type Limits } from '../firecracker/cgroups.js';
import type { DriveKind } from '../firecracker/config.js';
import type { FirecrackerProcess } from '../firecracker/process.js';
import { checkNetworkOptions, guestNetwork, type NetworkOptions } from '../network/index.js';
import type { Metadata, SavedState } from '../store/index.js';
import { capture } from './capture/capture.js';
import { DumpingTracker } from './capture/trackers.js';
import type { VmConsole } from './console.js';
import type { VmIdentity } from './options.js';
import { Restorer } from './restore/restorer.js';
import type { Run } from './run.js';
import { fromJson, maxMemoryMiB, maxVcpus, type VmSpec, vsockName } from './spec.js';
import type { Supervisor } from './supervisor.js';

export interface DriveOptions {
  path: string;
  /** Letters, digits and underscores. Default: `drive0`, `drive1` and so on. */
  id?: string;
  /** Default: false. Children share a read-only drive, and each gets a writable one of its own. */
  readOnly?: boolean;
  /** Has Firecracker name it as the root on the kernel's command line. */
  root?: boolean;
  /** Default: `block`. */
  kind?: DriveKind;
  /** Uses a private copy, so that the file is never written and may go away. A jail implies it for writing. */
  copy?: boolean;
  /** @internal For a read-only file that never changes: 32 hex digits that name its bytes in the store. */
  sharedAs?: string;
}

export interface BootOptions extends VmIdentity, WaitOptions {
  /** An uncompressed ELF kernel. */
  kernel: string;
  initrd?: string;
  /** Default: `console=ttyS0 reboot=k panic=1`. */
  bootArgs?: string;
  /** Default: 128. */
  memoryMiB?: number;
  /** Default: 1. */
  vcpus?: number;
  drives?: readonly DriveOptions[];
  /** Console text to wait for. The VM then moves into lazy memory, without which it cannot fork live. */
  ready?: string;
  /** Default: 60000. */
  readyTimeoutMs?: number;
  /** Adds a vsock device, which `vm.vsockPath` reaches. */
  vsock?: boolean;
  /** Adds a virtio entropy device. */
  entropy?: boolean;
  /** Adds a balloon with free-page reporting, through which the guest gives back what it frees. */
  balloon?: boolean;
  network?: boolean | NetworkOptions;
  limits?: Limits;
  /** @internal */
  labels?: Metadata;
  /** @internal In place of `drives`: those of a snapshot, as a child of it gets them. */
  drivesOf?: SavedState;
}

const optionNames = [
  ...['kernel', 'initrd', 'bootArgs', 'memoryMiB', 'vcpus', 'drives', 'ready', 'readyTimeoutMs'],
  ...['vsock', 'entropy', 'balloon', 'network', 'limits', 'labels', 'drivesOf', 'name', 'metadata', 'signal'],
] as (keyof BootOptions)[];
const bootedReason = 'It was booted without `ready`, so its memory is not served through userfaultfd.';

/** Boots a VM. Its console already holds what the guest printed. */
export async function boot(
  supervisor: Supervisor,
  options: BootOptions,
  console: VmConsole,
  signal: AbortSignal,
): Promise<Run> {
  const startedAt = performance.now();
  const spec = describe(options);
  await checkFiles(options, supervisor.context.binary.version);
  using reservation = supervisor.admission.reserve(1, spec.memoryMiB * 2 ** 20);
  const { whyNotLive } =
    options.ready === undefined ? { whyNotLive: bootedReason } : await supervisor.abilities(signal);

  await using disks = await (options.drivesOf
    ? Disks.fromSnapshot(spec.drives, options.drivesOf, supervisor.disks, signal)
    : openDisks(supervisor, spec, options.drives ?? [], signal));
  const first = await startGuest(supervisor, options, {
    spec,
    disks,
    console,
    whyNotLive,
    startedAt,
    signal,
  });
  if (whyNotLive) return first;
  // A booted Firecracker has no userfaultfd, so the VM goes on in another that is loaded with one.
  try {
    await using snapshot = (
      await capture(first, supervisor, { signal, staysPaused: true, withoutDisks: true })
    ).snapshot;
    await snapshot.state.memory.waitUntilDrained({ signal });
    await using restorer = await Restorer.open(supervisor, snapshot.state, { signal });
    if (first.isOver) throw await (first.vmm as FirecrackerProcess).explainExit();
    return await restorer.start(signal, { boot: { disks, startedAt }, reservation });
  } finally {
    await first.end('replaced');
  }
}

function describe(options: BootOptions): VmSpec {
  checkOptions('options', options, optionNames);
  const { memoryMiB = 128, vcpus = 1, drives = [], network = false, limits, readyTimeoutMs = 1 } = options;
  checkText('kernel', options.kernel);
  for (const name of ['initrd', 'ready'] as const)
    if (options[name] !== undefined) checkText(name, options[name]);
  if (options.bootArgs !== undefined && options.bootArgs !== '') checkText('bootArgs', options.bootArgs);
  for (const name of ['vsock', 'entropy', 'balloon'] as const) checkBoolean(name, options[name] ?? false);
  checkInteger('readyTimeoutMs', readyTimeoutMs, 1, 2 ** 31 - 1);
  if (!Array.isArray(drives)) throw wrongType('drives', 'an array', drives);
  const spec = {
    memoryMiB: checkInteger('memoryMiB', memoryMiB, 1, maxMemoryMiB),
    vcpus: checkInteger('vcpus', vcpus, 1, maxVcpus),
    drives: options.drivesOf ? fromJson(options.drivesOf.machine).drives : drives.map(describeDrive),
    vsock: options.vsock ? vsockName : undefined,
    discards: options.balloon ?? false,
    network: network === false ? undefined : checkNetworkOptions(network === true ? {} : network),
    limits: limits === undefined ? undefined : checkLimits(limits),
    labels: options.labels ?? {},
  };
  if (new Set(spec.drives.map(({ id }) => id)).size < drives.length)
    throw new TypeError('Two drives have one id.');
  return spec;
}

function describeDrive(drive: DriveOptions, index: number): DriveSpec {
  checkOptions('A drive', drive, ['path', 'id', 'readOnly', 'root', 'kind', 'copy', 'sharedAs']);
  checkText("A drive's path", drive.path);
  for (const name of ['root', 'copy'] as const) checkBoolean(name, drive[name] ?? false);
  return {
    id: checkDriveId(drive.id ?? `drive${index}`),
    kind: checkChoice('kind', drive.kind ?? 'block', ['block', 'pmem']),
    readOnly: checkBoolean('readOnly', drive.readOnly ?? false),
  };
}

async function checkFiles({ kernel, initrd, drives = [] }: BootOptions, version: string): Promise<void> {
  await checkRegular('The kernel', kernel);
  await checkKernel(kernel, version);
  if (initrd) await checkRegular('The initrd', initrd);
  for (const { path, readOnly, copy } of drives) await checkRegular('A drive', path, readOnly && !copy);
}

/** Opening a FIFO would wait for ever, and a device cannot be cloned. */
async function checkRegular(what: string, path: string, mayBeDevice = false): Promise<void> {
  const status = await stat(path).catch(rethrow);
  if (status.isFile() || (mayBeDevice && status.isBlockDevice())) return;
  throw new VmforkError('INVALID_FILE', `${what} must be a regular file, and ${path} is not one.`, { path });
}

async function checkKernel(path: string, version: string): Promise<void> {
  const file = await open(path).catch(rethrow);
  const { buffer } = await file
    .read(Buffer.alloc(4), 0, 4, 0)
    .catch(rethrow)
    .finally(() => file.close());
  if (buffer.toString('latin1') === '\x7fELF' || isAtLeast(version, '1.17.0')) return;
  const message = `${path} is not an ELF file. Firecracker ${version} boots an uncompressed vmlinux; buildImage extracts one from a vmlinuz.`;
  throw new VmforkError('INVALID_FILE', message, { path });
}

function openDisks(
  { context, disks }: Supervisor,
  spec: VmSpec,
  drives: readonly DriveOptions[],
  signal: AbortSignal,
): Promise<Disks> {
  return Disks.gather(
    spec.drives.map((drive, index) => {
      const { path, copy, sharedAs } = drives[index] as DriveOptions;
      if (sharedAs) return linkedDisk(drive, resolve(path), sharedAs, context.scratchDir);
      if (drive.readOnly) {
        return copy
          ? copiedDisk(drive, resolve(path), context.scratchDir, signal)
          : diskInPlace(drive, resolve(path));
      }
      return copy || context.jailer
        ? disks.fromFile(drive, resolve(path), signal)
        : disks.inPlace(drive, resolve(path), signal);
    }),
  );
}

interface Booting {
  spec: VmSpec;
  disks: Disks;
  console: VmConsole;
  whyNotLive: string | undefined;
  startedAt: number;
  signal: AbortSignal;
}

function startGuest(supervisor: Supervisor, options: BootOptions, booting: Booting): Promise<Run> {
  const { spec, disks, console, whyNotLive = bootedReason, startedAt, signal } = booting;
  const { bootArgs = 'console=ttyS0 reboot=k panic=1', initrd, balloon, entropy, ready } = options;
  const wanted = supervisor.processSpecOf(spec, disks);
  const outside = {
    ...wanted.outside,
    kernel: resolve(options.kernel),
    ...(initrd && { initrd: resolve(initrd) }),
  };
  return supervisor.withProcess({ ...wanted, outside }, signal, async (process) => {
    await disks.showTo(process);
    console.connect(process);
    const printed = ready === undefined ? undefined : console.printed(ready);
    await process.api.boot({
      kernel: 'kernel',
      initrd: initrd && 'initrd',
      bootArgs,
      memoryMiB: spec.memoryMiB,
      vcpus: spec.vcpus,
      drives: spec.drives.map((drive, i) => ({
        ...drive,
        path: fileNameOf(drive),
        root: options.drives?.[i]?.root ?? false,
      })),
      vsockPath: spec.vsock,
      nic: spec.network && guestNetwork,
      balloon,
      entropy,
    });
    if (spec.vsock) process.env.holdSocket(spec.vsock);
    if (printed) await waitUntilReady(process, printed, console, options);
    const base = spec.memoryMiB * 2 ** 20;
    return () =>
      supervisor.newRun({
        vmm: process,
        spec,
        disks,
        tracker: new DumpingTracker(process, spec, supervisor.context, {
          whyNotLive,
          base,
          hasDirtyLog: true,
        }),
        memory: 'booted',
        state: 'running',
        parent: null,
        timings: { bootMs: performance.now() - startedAt },
      });
  });
}

function waitUntilReady(
  process: FirecrackerProcess,
  printed: Promise<void>,
  console: VmConsole,
  { ready, readyTimeoutMs = 60_000 }: BootOptions,
): Promise<void> {
  const awaited = JSON.stringify(ready);
  const lastWords = (): string =>
    `The console ends with: ${JSON.stringify(console.recent().subarray(-800).toString())}`;
  const ended = process.exited.then(async () => {
    const cause = await process.explainExit();
    const message = `The guest ended before it printed ${awaited}. ${cause.message} ${lastWords()}`;
    throw new VmforkError('FIRECRACKER_EXITED', message, { cause, console: console.recent().toString() });
  });
  return withTimeout(
    Promise.race([printed, ended]),
    readyTimeoutMs,
    () =>
      `The guest did not print ${awaited} in ${readyTimeoutMs} ms. Check bootArgs, or raise readyTimeoutMs. ${lastWords()}`,
  );
}
