import { readFile } from 'node:fs/promises';
import { release } from 'node:os';
import { hasCode, VmforkError } from '../base/errors.js';
import { native } from '../base/native.js';
import { throwIfAborted } from '../base/waiting.js';
import { type MemoryGuest, MemoryImage } from '../memory/index.js';
import { type FirecrackerBinary, isAtLeast } from './binary.js';
import { haltingGuest } from './halting-guest.js';
import { loadLazily } from './lazy-load.js';
import type { ProcessPool } from './pool.js';
import type { FirecrackerProcess } from './process.js';
import type { SpawnContext } from './process-env.js';

/** What works with one Firecracker on this host. An absent field means that it does. */
export interface Abilities {
  whyNotLazy?: VmforkError;
  whyNotLive?: string;
  whyNotShared?: string;
  /** Why a parent that ends takes the children with it that still need its memory. */
  whyNotHeld?: string;
  /** Why a VM with a balloon forks by copy. */
  whyUnguarded?: string;
}

/** Earlier kernels can lose a page's write protection. */
const oldestLiveKernel = '6.1';

/** Tried once in a process for each binary, with and without the jailer. */
const results = [
  new WeakMap<FirecrackerBinary, Abilities>(),
  new WeakMap<FirecrackerBinary, Abilities>(),
] as const;

export async function abilitiesOf(
  pool: ProcessPool,
  { binary, jailer, scratchDir }: SpawnContext,
  signal: AbortSignal,
): Promise<Abilities> {
  const known = results[jailer ? 1 : 0];
  const abilities = known.get(binary) ?? (await runTrial(pool, scratchDir, signal));
  // A trial that was cut short says nothing about the binary.
  throwIfAborted(signal);
  known.set(binary, abilities);
  return abilities;
}

/**
 * Finds out by trying, with a guest that only halts: saving the vmstate alone, sharing memory and holding a
 * process that ends are all behaviour that nobody promises. It throws if no VM can run at all, or if the host is short of something just now.
 */
async function runTrial(pool: ProcessPool, scratchDir: string, signal: AbortSignal): Promise<Abilities> {
  const processes: FirecrackerProcess[] = [];
  const take = async (): Promise<FirecrackerProcess> => {
    const process = await pool.take({ outside: {} }, signal);
    processes.push(process);
    throwIfAborted(signal);
    return process;
  };
  const killAll = (): Promise<unknown> => Promise.all(processes.map((process) => process.kill()));
  signal.addEventListener('abort', killAll);
  try {
    const { alone, whole, memory } = await snapshotHaltingGuest(await take());
    await using image = await MemoryImage.open([memory]);
    const tryFork = (shares: boolean): Promise<Abilities | string> =>
      tryLiveFork(take, image, alone, { dir: scratchDir, shares }).catch(describeUnlessPassing);
    const shared = await tryFork(true);
    if (typeof shared !== 'string') return shared;
    const lazy = await tryFork(false);
    if (typeof lazy !== 'string') return { ...lazy, whyNotShared: shared };
    const whyNotLazy = await tryLazyLoad(await take(), image, whole);
    return { whyNotLazy, whyNotLive: whyNotLazy?.message ?? lazy, whyNotShared: 'It needs live forks.' };
  } finally {
    signal.removeEventListener('abort', killAll);
    await killAll();
  }
}

interface Snapshots {
  alone: Buffer | Error;
  whole: Buffer;
  memory: string;
}

async function snapshotHaltingGuest(process: FirecrackerProcess): Promise<Snapshots> {
  const kernel = process.env.newFile('kernel', false, haltingGuest());
  await process.api.boot({ kernel: kernel.theirs, memoryMiB: 2, vcpus: 1 });
  const [first, second, memory] = [
    process.newFile('alone'),
    process.newFile('whole'),
    process.newFile('memory'),
  ];
  const alone = await process.api.capture({ vmstate: first }, false).then(
    () => readFile(first.ours),
    (error: Error) => error,
  );
  await process.api.capture({ vmstate: second, memory: { dump: memory, type: 'Full', memoryMiB: 2 } }, false);
  return { alone, whole: await readFile(second.ours), memory: memory.ours };
}

async function tryLiveFork(
  take: () => Promise<FirecrackerProcess>,
  image: MemoryImage,
  vmstate: Buffer | Error,
  { dir, shares }: { dir: string; shares: boolean },
): Promise<Abilities | string> {
  if (!isAtLeast(release(), oldestLiveKernel)) {
    return `Live forks need Linux ${oldestLiveKernel}, and this host has ${release()}. Upgrade its kernel.`;
  }
  if (vmstate instanceof Error) throw vmstate;
  if (shares) await native().tryKernelSharing();
  const process = await take();
  const sharing = shares ? { child: process.handle, siblings: 1 } : undefined;
  const guest = await loadLazily(process, image, pausedLoad(process, vmstate), { sharing });
  await using capture = await guest.freeze({ dir });
  const changes = await capture.image.diff(image);
  // Every load writes a new generation id, over the one that the boot wrote.
  if (guest.isShared && (guest.stats().sharedBytes === 0 || changes.length === 0)) {
    return "In the trial, Firecracker's own write to a shared page went unseen.";
  }
  const { whyNotShared, whyUnguarded } = guest;
  return { whyNotShared, whyUnguarded, whyNotHeld: await tryEnding(guest) };
}

async function tryEnding(guest: MemoryGuest): Promise<string | undefined> {
  try {
    if (await native().tryEnding(guest.handle)) return undefined;
    return 'This kernel does not stop a traced process that is killed.';
  } catch (error) {
    if (!hasCode(error, 'UNSUPPORTED')) throw error;
    return (error as Error).message;
  }
}

async function tryLazyLoad(
  process: FirecrackerProcess,
  image: MemoryImage,
  vmstate: Buffer,
): Promise<VmforkError | undefined> {
  try {
    await loadLazily(process, image, pausedLoad(process, vmstate), { track: false });
    return undefined;
  } catch (cause) {
    if (hasCode(cause, 'USERFAULTFD_UNAVAILABLE')) return cause as VmforkError;
    const message = `Loading through userfaultfd does not work here. Use memory 'mapped'. ${describeUnlessPassing(cause)}`;
    return new VmforkError('USERFAULTFD_UNAVAILABLE', message, { cause });
  }
}

function pausedLoad(process: FirecrackerProcess, vmstate: Buffer): Parameters<typeof loadLazily>[2] {
  return {
    vmstate: process.env.newFile('vmstate', false, vmstate).theirs,
    trackDirtyPages: false,
    state: 'paused',
  };
}

/** A shortage says nothing about the binary, so it must not be remembered as its fault. */
function describeUnlessPassing(error: unknown): string {
  const wasKilled = (error as VmforkError).signal === 'SIGKILL';
  if (wasKilled || hasCode(error, 'RESOURCE_LIMIT', 'DISK_FULL', 'TIMEOUT', 'CLOSED', 'ABORTED')) throw error;
  if (hasCode(error, 'LIVE_UNAVAILABLE', 'SHARING_UNAVAILABLE')) return (error as Error).message;
  return `The trial of a live fork failed with this Firecracker. ${(error as Error).message}`;
}
