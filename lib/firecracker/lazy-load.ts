import { join } from 'node:path';
import { reporting } from '../base/diagnostics.js';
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
  } catch (error) {
    // If we killed it, for its handshake or for a page that could not be served, that is the real cause.
    await Promise.all([process.kill(), server.close()]);
    const cause = await accepted.then((guest) => guest.closed).catch((failure) => failure);
    throw cause && cause.code !== 'CLOSED' ? cause : error;
  } finally {
    server.close().catch(reporting('closing a memory server'));
  }
}
