import { closeSync, constants, fstatSync, openSync, readFileSync } from 'node:fs';
import { reporting, reportTiming } from '../../base/diagnostics.js';
import { VmforkError } from '../../base/errors.js';
import { newId } from '../../base/ids.js';
import { throwIfAborted, type WaitOptions } from '../../base/waiting.js';
import { DiskCaptures, type DiskClone, Disks, linkedDisk } from '../../disks/index.js';
import { SavedState, type SharedFile, type Snapshot } from '../../store/index.js';
import type { Run } from '../run.js';
import { toJson } from '../spec.js';
import type { Supervisor } from '../supervisor.js';
import { finish } from './drains.js';
import type { Strategy } from './trackers.js';

export interface CaptureOptions extends WaitOptions {
  /** Default: `live` where it works. */
  strategy?: Strategy | 'auto';
}

export interface CaptureTimings {
  /** Work before the pause: waiting for earlier drains, protecting memory ahead, and flushing disks. */
  prepareMs: number;
  /** From asking Firecracker to pause until it had resumed. The guest stands still for less. */
  pauseMs: number;
  /** From the call until the snapshot could be used. */
  captureMs: number;
}

export interface Capture {
  snapshot: Snapshot;
  strategy: Strategy;
  /** Why `auto` did not give `live`, or why the capture would not outlive its VM. */
  fallback: string | undefined;
  timings: CaptureTimings;
  disks: DiskClone[];
}

export interface CapturePlan extends CaptureOptions {
  signal: AbortSignal;
  /** For a VM that is about to end. It is still resumed if the capture fails. */
  staysPaused?: boolean;
  /** For a VM whose next run goes on with the same disks. */
  withoutDisks?: boolean;
  /** Files that never change, to keep beside the drives. Descendants do not get them. */
  files?: Readonly<Record<string, { path: string; id: string }>>;
  /** Awaited as late as can be, since it may stop the guest's processes. */
  beforePause?: () => Promise<void>;
}

const maxVmstateBytes = 10_000_000;
/** A read of the latest capture may have to look through all of them. */
const maxUndrained = 16;

/** Captures memory, disks and vmstate at one instant. Whatever happens, the VM is left as it was. */
export async function capture(run: Run, supervisor: Supervisor, plan: CapturePlan): Promise<Capture> {
  const before = run.state;
  try {
    return await captureOnce(run, supervisor, plan);
  } catch (error) {
    // The pause resumes the VM after its own failures, but not after those that follow it.
    if (plan.staysPaused && before === 'running' && run.state === 'paused') {
      await run.resume().catch(reporting('resuming a VM after a failed capture'));
    }
    throw error;
  }
}

async function captureOnce(run: Run, supervisor: Supervisor, plan: CapturePlan): Promise<Capture> {
  const start = performance.now();
  const { signal, staysPaused } = plan;
  const { store, drains, origin } = supervisor;
  const { strategy, fallback } = chooseStrategy(run, plan.strategy ?? 'auto');
  await waitForRoom(run, supervisor, signal);
  await run.disks.checkNotReplaced();
  const { files, linked } = await run.disks.describeReadOnly();
  await using extras = plan.files && (await linkFiles(plan.files, store.scratchDir));
  for (const { drive, shared } of extras?.list ?? []) files[drive.id] = shared as SharedFile;
  await using disks = await DiskCaptures.prepare(plan.withoutDisks ? [] : run.disks.list, signal);
  using vmstate = run.vmm.newFile(newId('vmstate'));
  const trial = strategy === 'live' ? await supervisor.abilities(signal) : {};

  let askedAt = start;
  const result = await run.tracker.capture(strategy, async (memory) => {
    if (plan.beforePause) {
      if ('freeze' in memory) await memory.freeze.protectAhead({ signal });
      await plan.beforePause();
    }
    askedAt = performance.now();
    return run.capture({ vmstate, memory, ...disks.steps, staysPaused }, signal);
  });
  await using memory = result.image;
  const id = newId('snap');
  drains.add(id, memory.drain, result.dumpBytes);
  throwIfAborted(signal);
  await using state = new SavedState({
    id,
    memory,
    vmstate: readVmstate(vmstate.ours),
    machine: toJson(run.spec),
    origin: { ...origin, ...run.origin },
    files,
    disks: await disks.images(),
    linked,
  });
  const timings = {
    prepareMs: askedAt - start + result.prepareMs,
    pauseMs: result.pauseMs,
    captureMs: performance.now() - start,
  };
  const whyNotHeld = result.whyNotHeld || trial.whyNotHeld;
  reportTiming({ name: 'capture', id, timings });
  return {
    snapshot: store.snapshotOf(state),
    strategy,
    fallback: whyNotHeld ? `Until it is drained, this capture ends with its VM. ${whyNotHeld}` : fallback,
    timings,
    disks: disks.describe(result.disks),
  };
}

function linkFiles(files: NonNullable<CapturePlan['files']>, scratchDir: string): Promise<Disks> {
  return Disks.gather(
    Object.entries(files).map(([name, { path, id }]) =>
      linkedDisk({ id: name, kind: 'block', readOnly: true }, path, id, scratchDir),
    ),
  );
}

/** A VM that is captured faster than it drains waits here, while it runs. Dumps share one budget. */
async function waitForRoom(run: Run, { drains }: Supervisor, signal: AbortSignal): Promise<void> {
  if (run.tracker.whyNotLive !== undefined) return drains.waitForDumps(signal);
  for (const drain of run.drains) {
    if (run.guest?.isPressed || run.drains.length >= maxUndrained) await finish(drain, signal);
  }
}

function chooseStrategy({ tracker }: Run, wanted: Strategy | 'auto'): Pick<Capture, 'strategy' | 'fallback'> {
  const whyNotLive = tracker.whyNotLive ?? tracker.whyDrainsFirst;
  if (wanted === 'copy' || whyNotLive === undefined) {
    return { strategy: wanted === 'copy' ? 'copy' : 'live', fallback: undefined };
  }
  if (wanted === 'auto') return { strategy: 'copy', fallback: whyNotLive };
  throw new VmforkError(
    'LIVE_UNAVAILABLE',
    `This VM cannot fork live. ${whyNotLive} Use strategy 'auto' or 'copy'.`,
  );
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
