import { closeSync, constants, fstatSync, openSync, readFileSync, unlinkSync } from 'node:fs';
import { toVmforkError, VmforkError } from '../base/errors.js';
import { newId } from '../base/ids.js';
import { ignore, throwIfAborted, type WaitOptions } from '../base/waiting.js';
import type { Vmm } from '../firecracker/vmm.js';
import { SavedState } from '../store/index.js';
import { type CapturedDisks, type DiskClone, releaseFiles } from './disks.js';
import { toJson } from './machine.js';
import type { Run } from './run.js';
import type { Services } from './services.js';
import type { MemoryPlan, Strategy } from './strategies.js';

export interface CaptureOptions extends WaitOptions {
  /** Default: `live` where it works. */
  strategy?: Strategy | 'auto';
}

export interface CaptureTimings {
  /** Work before the pause: protecting memory ahead, and flushing disks. */
  prepareMs: number;
  /** From asking Firecracker to pause until it had resumed. The guest stands still for less. */
  pauseMs: number;
  /** From the call until the snapshot could be used. */
  captureMs: number;
}

export interface Captured {
  state: SavedState;
  strategy: Strategy;
  /** Why `auto` did not give `live`. */
  fallback: string | undefined;
  timings: CaptureTimings;
  disks: DiskClone[];
  /** The process that was captured, if it runs on. */
  running: Vmm | undefined;
}

export interface Manner extends CaptureOptions {
  /** For a VM that is about to end. It is still resumed if the capture fails. */
  stayPaused?: boolean;
  /** For a VM whose next run takes its disks over. */
  withoutDisks?: boolean;
}

const maxVmstateBytes = 10_000_000;
const discardsReason =
  'The VM has a balloon or memory hotplug, which could discard pages before they are saved.';

/** Captures memory, disks and vmstate at one instant. Whatever happens, the VM is left as it was. */
export async function capture(run: Run, services: Services, manner: Manner): Promise<Captured> {
  const start = performance.now();
  const { vmm, disks, tracker, machine } = run.parts;
  const { strategy, fallback } = chooseStrategy(run, manner.strategy ?? 'auto');
  let plan: MemoryPlan | undefined;
  let files: CapturedDisks | undefined;
  let vmstateFile: string | undefined;
  const wasRunning = !run.isPaused;
  try {
    const { ours, theirs } = vmm.newFile(newId('vmstate'));
    vmstateFile = ours;
    await disks.checkNotReplaced();
    await disks.flush();
    throwIfAborted(manner.signal);
    plan = await tracker.plan(strategy, theirs);
    throwIfAborted(manner.signal);

    const paused = performance.now();
    await whilePaused(run, manner, async () => {
      await vmm.api.pauseAndSnapshot((plan as MemoryPlan).snapshot);
      if (disks.list.length > 0 && !manner.withoutDisks)
        files = await disks.capture(services.store.scratchDir);
      await plan?.whilePaused(manner.signal);
      throwIfAborted(manner.signal);
    });
    const resumed = performance.now();

    const vmstate = readVmstate(ours);
    const memory = await plan.finish();
    if (strategy === 'live') run.feeds(memory);
    const { origin } = services;
    const contents = { memory, vmstate, machine: toJson(machine), files: {}, linked: {}, ...files };
    const state = new SavedState({
      id: newId('snap'),
      origin: { ...origin, ...run.parts.origin },
      ...contents,
    });
    await Promise.all([memory.close(), files && releaseFiles(files)]);
    const timings = {
      prepareMs: paused - start,
      pauseMs: resumed - paused,
      captureMs: performance.now() - start,
    };
    return {
      state,
      strategy,
      fallback,
      timings,
      disks: files?.clones ?? [],
      running: run.isPaused ? undefined : vmm,
    };
  } catch (error) {
    if (manner.stayPaused && wasRunning && run.isPaused) await resume(run).catch(ignore);
    await Promise.allSettled([plan?.abandon(), files && releaseFiles(files)]);
    throw toVmforkError(error);
  } finally {
    removeQuietly(vmstateFile);
  }
}

/** Pauses in a way that leaves vsock working afterwards. */
export async function pause({ parts: { vmm, machine } }: Run): Promise<void> {
  if (!machine.vsock || !vmm.api.pauseNeedsSnapshot) return vmm.api.pause();
  const { ours, theirs } = vmm.newFile(newId('vmstate'));
  // The attempt is what counts.
  await vmm.api.pauseAndSnapshot({ vmstate: theirs }).catch(() => vmm.api.pause());
  removeQuietly(ours);
}

function chooseStrategy({ parts }: Run, wanted: Strategy | 'auto'): Pick<Captured, 'strategy' | 'fallback'> {
  const whyNotLive = parts.tracker.whyNotLive ?? (parts.machine.discards ? discardsReason : undefined);
  if (wanted === 'copy' || whyNotLive === undefined) {
    return { strategy: wanted === 'copy' ? 'copy' : 'live', fallback: undefined };
  }
  if (wanted === 'auto') return { strategy: 'copy', fallback: whyNotLive };
  throw new VmforkError(
    'LIVE_UNAVAILABLE',
    `This VM cannot fork live. ${whyNotLive} Use strategy 'auto' or 'copy'.`,
  );
}

async function whilePaused(
  run: Run,
  { stayPaused = false }: Manner,
  work: () => Promise<void>,
): Promise<void> {
  const wasRunning = !run.isPaused;
  try {
    await work();
  } catch (error) {
    if (wasRunning) await resume(run).catch(ignore);
    throw error;
  }
  if (stayPaused) run.isPaused = true;
  else if (wasRunning) await resume(run);
}

/** A parent that stayed paused would be harmed, so a refusal gets a second try. */
export async function resume(run: Run): Promise<void> {
  const { api } = run.parts.vmm;
  try {
    await api.resume().catch(() => api.resume());
    run.isPaused = false;
  } catch (error) {
    run.isPaused = true;
    throw error;
  }
}

/** It is a few kilobytes on tmpfs, and comes from a process that a guest may have taken over. */
function readVmstate(path: string): Buffer {
  const fd = openSync(path, constants.O_RDONLY | constants.O_NOFOLLOW | constants.O_NONBLOCK);
  try {
    const { size } = fstatSync(fd);
    if (size > 0 && size <= maxVmstateBytes) return readFileSync(fd);
    throw new VmforkError('CAPTURE_FAILED', `Firecracker wrote a vmstate of ${size} bytes. Try again.`);
  } finally {
    closeSync(fd);
  }
}

function removeQuietly(path: string | undefined): void {
  try {
    if (path) unlinkSync(path);
  } catch {
    // It went with its process's directory.
  }
}
