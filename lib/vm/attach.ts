import { realpath, stat } from 'node:fs/promises';
import { checkOptions, checkText } from '../base/arguments.js';
import { closedError, VmforkError } from '../base/errors.js';
import { abortable, ignore, type WaitOptions } from '../base/waiting.js';
import { AttachedProcess } from '../firecracker/attached.js';
import { MemoryImage } from '../memory/index.js';
import { copiedDisk, type Disk, Disks, identityOf } from './disks.js';
import { fileNameOf, fromConfig, type MachineDrive } from './machine.js';
import { Run } from './run.js';
import type { Services, VmIdentity } from './services.js';
import { DumpingTracker } from './strategies.js';

export interface AttachOptions extends VmIdentity, WaitOptions {
  /** The `--api-sock` of a Firecracker whose VM has started. */
  apiSocket: string;
}

const whyNotLive = 'It is attached, so its memory is not served by this process.';

export async function attach(services: Services, options: AttachOptions): Promise<Run> {
  const { apiSocket, signal } = checkOptions('options', options, ['apiSocket', 'name', 'metadata', 'signal']);
  // Its owner can keep it too busy to answer.
  const wait = <Value>(reply: Promise<Value>): Promise<Value> =>
    abortable(abortable(reply, signal), services.closing);
  const vmm = await AttachedProcess.connect(checkText('apiSocket', apiSocket), services.grounds, wait);
  try {
    const state = await wait(vmm.api.state());
    if (state === 'Not started') {
      throw new VmforkError(
        'INVALID_STATE',
        `The Firecracker at ${apiSocket} runs no VM yet. Start or load one first.`,
      );
    }
    const config = await wait(vmm.api.config());
    const machine = fromConfig(config);
    const disks = await Disks.gather(
      machine.drives.map(async (drive) => ({
        ...(await diskOf(vmm, drive, services.grounds.scratchDir)),
        wasSwapped: () => wasSwapped(vmm, drive),
      })),
    );
    if (services.closing.aborted) throw await disks.close().then(() => closedError('host'));
    // Its owner may take snapshots too, each of which empties the dirty log. Only a Full one is sure to be whole.
    const base = MemoryImage.zeros(config.fileBytes);
    const tracker = new DumpingTracker(vmm, machine, services, { whyNotLive, base, hasDirtyLog: false });
    const vsockPath = config.vsockPath && vmm.resolve(config.vsockPath);
    const { version } = vmm.api;
    const origin = version === services.grounds.binary.version ? undefined : { firecracker: version };
    const run = new Run(
      { vmm, machine, disks, tracker, memory: 'attached', vsockPath, origin, timings: {} },
      services,
    );
    run.isPaused = state === 'Paused';
    return run;
  } catch (error) {
    await vmm.detach();
    throw error;
  }
}

async function wasSwapped(vmm: AttachedProcess, drive: MachineDrive): Promise<boolean> {
  const { drives } = await vmm.api.config();
  const now = drives.find(({ id, kind }) => id === drive.id && kind === drive.kind);
  return now?.path !== (drive.recordedAs ?? fileNameOf(drive));
}

/** A read-only file is shared by its real path, unless that leads elsewhere, as it does from inside a jail. */
async function diskOf(vmm: AttachedProcess, drive: MachineDrive, scratchDir: string): Promise<Disk> {
  const path = vmm.resolve(drive.recordedAs ?? fileNameOf(drive));
  const theirs = await stat(path);
  if (!theirs.isFile()) {
    const message = `The drive "${drive.id}" is not a regular file, so it cannot be cloned. Give the VM an image file.`;
    throw new VmforkError(drive.readOnly ? 'UNSUPPORTED' : 'WRITABLE_DRIVE', message, { path });
  }
  const identity = await identityOf(path);
  if (!drive.readOnly) return { drive, path, identity };
  const real = await realpath(path).catch(ignore);
  return real && (await identityOf(real).catch(ignore)) === identity
    ? { drive, path: real, identity }
    : copiedDisk(drive, path, scratchDir);
}
