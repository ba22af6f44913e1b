import { isAbsolute } from 'node:path';
import { hasCode, VmforkError } from '../base/errors.js';
import type { VmConfig } from '../firecracker/api.js';
import { SavedState } from '../store/index.js';
import { copiedDisk, Disks, diskInPlace, releaseFiles } from './disks.js';
import { Launcher, type LaunchOptions, withProcess } from './launch.js';
import { fileNameOf, fromConfig, toJson, vsockName } from './machine.js';
import type { Services } from './services.js';

/** Firecracker exits after a load that fails, sometimes before it has replied. */
const refusals = ['FIRECRACKER_API', 'FIRECRACKER_EXITED'];

/**
 * Gives a state that can be launched. Imported files come with no description, and only Firecracker can read
 * a vmstate, so one loads it without running it. Its writable drives are cloned as they are now.
 */
export async function describeImported(
  services: Services,
  state: SavedState,
  options: LaunchOptions,
): Promise<SavedState> {
  if (state.machine !== null) return state.clone();
  const config = await inspect(services, state, options).catch(explainRefusal);
  if (config.fileBytes !== state.memory.size) {
    const message = `The vmstate is of a VM with ${config.fileBytes} bytes of memory, and the memory file has ${state.memory.size}. Import the files of one snapshot.`;
    throw new VmforkError('INVALID_FILE', message);
  }
  const machine = fromConfig(config);
  const { scratchDir } = services.store;
  const disks = await Disks.gather(
    machine.drives.map((drive) => {
      const path = drive.recordedAs ?? fileNameOf(drive);
      const own = isAbsolute(path) ? undefined : (state.files[path]?.path ?? state.linked[path]?.path);
      return own ? copiedDisk(drive, own, scratchDir) : diskInPlace(drive, path, true);
    }),
  );
  try {
    const { files, linked } = await disks.capture(scratchDir);
    const { id, vmstate, origin } = state;
    const described = new SavedState({
      id,
      vmstate,
      origin,
      memory: state.memory,
      machine: toJson(machine),
      files,
      linked,
    });
    await releaseFiles({ files, linked, clones: [] });
    return described;
  } finally {
    await disks.close();
  }
}

function explainRefusal(cause: unknown): never {
  if (!hasCode(cause, ...refusals, 'HANDSHAKE_FAILED')) throw cause;
  const message = `The imported snapshot does not load. Its vmstate and memory must belong together, and each drive must be at the path that the vmstate names. ${(cause as Error).message}`;
  throw new VmforkError('INVALID_FILE', message, { cause });
}

async function inspect(services: Services, state: SavedState, options: LaunchOptions): Promise<VmConfig> {
  await using launcher = await Launcher.open(services, state, options);
  const attempt = (movesVsock: boolean): Promise<VmConfig> =>
    withProcess(
      services,
      { outside: Object.fromEntries(Object.entries(state.linked).map(([name, { path }]) => [name, path])) },
      options.signal,
      async (process) => {
        for (const [name, file] of Object.entries(state.files))
          process.quarters.share(name, file.path, 'read');
        const moves = movesVsock && process.api.canMoveVsock;
        await launcher.load(process, { state: 'paused', vsockPath: moves ? vsockName : undefined });
        const config = await process.api.config();
        await process.kill();
        // Any path with a directory makes each launch move the socket.
        return () => (moves ? { ...config, vsockPath: `./${vsockName}` } : config);
      },
    );
  // Its own vsock path may be in use, but asking to move a device that is not there fails the load.
  return await attempt(true).catch((error) =>
    hasCode(error, ...refusals) ? attempt(false) : Promise.reject(error),
  );
}
