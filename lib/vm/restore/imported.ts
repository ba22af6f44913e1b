import { isAbsolute } from 'node:path';
import { hasCode, VmforkError } from '../../base/errors.js';
import { copiedDisk, Disks, diskInPlace, fileNameOf, sharedDisk } from '../../disks/index.js';
import type { VmConfig } from '../../firecracker/config.js';
import { SavedState } from '../../store/index.js';
import { fromConfig, toJson, vsockName } from '../spec.js';
import type { Supervisor } from '../supervisor.js';
import type { Company, LaunchOptions } from './memory-choice.js';
import { Restorer } from './restorer.js';

type Options = LaunchOptions & { signal: AbortSignal };

/** Opens a restorer for any state, also one of Firecracker's own files. */
export function openRestorer(
  supervisor: Supervisor,
  state: SavedState,
  options: LaunchOptions,
  company?: Company,
): Promise<Restorer> {
  return supervisor.calls.run(options.signal, async (signal) => {
    await using described =
      state.machine === null ? await describeImported(supervisor, state, { ...options, signal }) : undefined;
    return await Restorer.open(supervisor, described ?? state, { ...options, signal }, company);
  });
}

/**
 * Imported files come with no description, and only Firecracker can read a vmstate, so one loads it without
 * running it. Its writable drives are cloned as they are now.
 */
async function describeImported(
  supervisor: Supervisor,
  state: SavedState,
  options: Options,
): Promise<SavedState> {
  await state.fetchFiles(options.signal);
  const config = await inspect(supervisor, state, options).catch(explainRefusal);
  if (config.fileBytes !== state.memory.size) {
    const message = `The vmstate is of a VM with ${config.fileBytes} bytes of memory, and the memory file has ${state.memory.size}. Import the files of one snapshot.`;
    throw new VmforkError('INVALID_FILE', message);
  }
  const spec = fromConfig(config);
  const { scratchDir } = supervisor.store;
  await using disks = await Disks.gather(
    spec.drives.map(async (drive) => {
      const path = drive.recordedAs ?? fileNameOf(drive);
      const file = isAbsolute(path) ? undefined : state.files[path];
      if (file) return sharedDisk(drive, file);
      const linked = isAbsolute(path) ? undefined : state.linked[path]?.path;
      if (linked) return copiedDisk(drive, linked, scratchDir, options.signal);
      const inPlace = await diskInPlace(drive, path, true);
      if (drive.readOnly) return inPlace;
      return copiedDisk(drive, path, scratchDir, options.signal).finally(inPlace.free);
    }),
  );
  const { files, linked } = await disks.describeReadOnly();
  const { id, vmstate, origin, memory } = state;
  return new SavedState({
    id,
    vmstate,
    origin,
    memory,
    machine: toJson(spec),
    files,
    linked,
  });
}

/** Firecracker exits after a load that fails, sometimes before it has replied. A kill says nothing of the files. */
function isRefusal(error: unknown): boolean {
  return (
    hasCode(error, 'FIRECRACKER_API', 'FIRECRACKER_EXITED') && (error as VmforkError).signal !== 'SIGKILL'
  );
}

function explainRefusal(cause: unknown): never {
  if (!isRefusal(cause) && !hasCode(cause, 'HANDSHAKE_FAILED')) throw cause;
  const message = `The imported snapshot does not load. Its vmstate and memory must belong together, and each drive must be at the path that the vmstate names. ${(cause as Error).message}`;
  throw new VmforkError('INVALID_FILE', message, { cause });
}

async function inspect(supervisor: Supervisor, state: SavedState, options: Options): Promise<VmConfig> {
  await using restorer = await Restorer.open(supervisor, state, options);
  const attempt = (movesVsock: boolean): Promise<VmConfig> =>
    supervisor.withProcess(
      { outside: Object.fromEntries(Object.entries(state.linked).map(([name, { path }]) => [name, path])) },
      options.signal,
      async (process) => {
        for (const [name, file] of Object.entries(state.files)) process.env.share(name, file.path, 'read');
        const moves = movesVsock && process.api.canMoveVsock;
        await restorer.load(process, { state: 'paused', vsockPath: moves ? vsockName : undefined });
        const config = await process.api.config();
        await process.kill();
        // Any path with a directory makes each start move the socket.
        return () => (moves ? { ...config, vsockPath: `./${vsockName}` } : config);
      },
    );
  // Its own vsock path may be in use, but asking to move a device that is not there fails the load.
  return await attempt(true).catch((error) => (isRefusal(error) ? attempt(false) : Promise.reject(error)));
}
