import { constants } from 'node:os';
import { join } from 'node:path';
import { reporting } from '../base/diagnostics.js';
import type { VmforkError } from '../base/errors.js';
import { optional } from '../base/waiting.js';
import type { MemoryGuest, MemoryImage, ServeOptions } from '../memory/index.js';
import type { LoadConfig } from './api.js';
import type { FirecrackerProcess } from './process.js';
import { fullAt } from './shared-path.js';

const socketName = 'memory.sock';

/** Loads a snapshot into a fresh process, with its memory served from an image. */
export async function loadLazily(
  process: FirecrackerProcess,
  image: MemoryImage,
  load: Omit<LoadConfig, 'backend'>,
  options: ServeOptions,
): Promise<MemoryGuest> {
  const { dir, owner } = process.env;
  const server = await image.serve(join(dir, socketName), { ...options, ...owner }).catch((error) => {
    throw fullAt(dir, error);
  });
  const accepted = optional(server.accept());
  try {
    const loaded = process.api.load({ ...load, backend: { type: 'Uffd', path: socketName } });
    // If we cannot take its connection, as when out of descriptors, the load waits for ever on its first fault.
    const [guest] = await Promise.all([accepted, loaded]);
    return guest;
  } catch (failure) {
    const error = showsEnd(failure) ? await process.explainExit() : failure;
    await Promise.all([process.kill(), server.close()]);
    // If we killed it, for a page that could not be served, that is the real cause.
    const [guest] = await Promise.allSettled([accepted]);
    if (guest.status === 'fulfilled') await guest.value.closed;
    throw error;
  } finally {
    server.close().catch(reporting('closing a memory server'));
  }
}

/** Whether a handshake failed only because Firecracker ended in the middle of it. */
function showsEnd(error: unknown): boolean {
  const { ECONNRESET, ESRCH } = constants.errno;
  return [-ECONNRESET, -ESRCH].includes((error as VmforkError).errno as number);
}
