// Slow things are made once, and shared by every checkout of this user.
import { existsSync } from 'node:fs';
import { chmod, mkdir, mkdtemp, rename, rm } from 'node:fs/promises';
import { homedir } from 'node:os';
import { join } from 'node:path';

export const cacheDir = join(process.env.XDG_CACHE_HOME || join(homedir(), '.cache'), 'vmfork');

/** @param {string} message */
export function say(message) {
  console.error(`vmfork: ${message}`);
}

/**
 * The cache's directory of this name. It appears whole or not at all, so runs may overlap.
 * @param {string} name
 * @param {string} activity
 * @param {(dir: string) => Promise<void>} fill
 * @returns {Promise<string>}
 */
export async function cached(name, activity, fill) {
  const dir = join(cacheDir, name);
  if (existsSync(dir)) return dir;
  say(activity);
  await mkdir(cacheDir, { recursive: true });
  const partial = await mkdtemp(join(cacheDir, 'partial-'));
  try {
    await fill(partial);
    await chmod(partial, 0o755);
    await rename(partial, dir).catch((error) => {
      if (!existsSync(dir)) throw error;
    });
    return dir;
  } finally {
    await rm(partial, { recursive: true, force: true, maxRetries: 2 });
  }
}
