import { realpath, stat } from 'node:fs/promises';
import { checkOptions, checkText } from '../base/arguments.js';
import { unless, VmforkError } from '../base/errors.js';
import { identityOf } from '../base/file-identity.js';
import { abortable, throwIfAborted, type WaitOptions } from '../base/waiting.js';
import { ClonedDrive, copiedDisk, type Disk, Disks, type DriveSpec, fileNameOf } from '../disks/index.js';
import { AttachedProcess } from '../firecracker/attached.js';
import { DumpingTracker } from './capture/trackers.js';
import type { VmIdentity } from './options.js';
import type { Run } from './run.js';
import { fromConfig } from './spec.js';
import type { Supervisor } from './supervisor.js';

export interface AttachOptions extends VmIdentity, WaitOptions {
  /** The `--api-sock` of a Firecracker whose VM has started. */
  apiSocket: string;
}

const whyNotLive = 'It is attached, so its memory is not served by this process.';

export async function attach(
  supervisor: Supervisor,
  options: AttachOptions,
  signal: AbortSignal,
): Promise<Run> {
  const { apiSocket } = checkOptions('options', options, ['apiSocket', 'name', 'metadata', 'signal']);
  const { context } = supervisor;
  const vmm = await AttachedProcess.connect(checkText('apiSocket', apiSocket), context, signal);
  try {
    // Its owner can keep it too busy to answer.
    const state = await abortable(vmm.api.state(), signal);
    if (state === 'Not started') {
      throw new VmforkError(
        'INVALID_STATE',
        `The Firecracker at ${apiSocket} runs no VM yet. Start or load one first.`,
      );
    }
    const config = await abortable(vmm.api.config(), signal);
    const spec = fromConfig(config);
    await using disks = await Disks.gather(
      spec.drives.map(async (drive) => ({
        ...(await diskOf(vmm, drive, context.scratchDir, signal)),
        wasSwapped: () => wasSwapped(vmm, drive),
      })),
    );
    throwIfAborted(signal);
    const { version } = vmm.api;
    return supervisor.newRun({
      vmm,
      spec,
      disks,
      // Its owner may take snapshots too, each of which empties the dirty log. Only a Full one is sure to be whole.
      tracker: new DumpingTracker(vmm, spec, context, {
        whyNotLive,
        base: config.fileBytes,
        hasDirtyLog: false,
      }),
      memory: 'booted',
      state: state === 'Paused' ? 'paused' : 'running',
      parent: null,
      timings: {},
      origin: version === context.binary.version ? undefined : { firecracker: version },
    });
  } catch (error) {
    await vmm.detach();
    throw error;
  }
}

async function wasSwapped(vmm: AttachedProcess, drive: DriveSpec): Promise<boolean> {
  const { drives } = await vmm.api.config();
  const now = drives.find(({ id, kind }) => id === drive.id && kind === drive.kind);
  return now?.path !== (drive.recordedAs ?? fileNameOf(drive));
}

/** A read-only file is shared by its real path, unless that leads elsewhere, as it does from inside a jail. */
async function diskOf(
  vmm: AttachedProcess,
  drive: DriveSpec,
  scratchDir: string,
  signal: AbortSignal,
): Promise<Disk> {
  const path = vmm.resolve(drive.recordedAs ?? fileNameOf(drive));
  const theirs = await stat(path);
  if (!theirs.isFile()) {
    const message = `The drive "${drive.id}" is not a regular file, so it cannot be cloned. Give the VM an image file.`;
    throw new VmforkError(drive.readOnly ? 'UNSUPPORTED' : 'WRITABLE_DRIVE', message, { path });
  }
  const identity = identityOf(path);
  if (!drive.readOnly) {
    const writable = new ClonedDrive(path, scratchDir);
    return { drive, path, identity, writable, free: () => writable.close() };
  }
  const real = await realpath(path).catch(unless('ENOENT', 'EACCES', 'ENOTDIR'));
  return real && identityOf(real) === identity
    ? { drive, path: real, identity }
    : copiedDisk(drive, path, scratchDir, signal);
}
