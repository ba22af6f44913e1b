import { chmod, mkdir, mkdtemp, readdir, rename, rm, stat } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { reporting } from '../base/diagnostics.js';
import { hasCode, toVmforkError, unless } from '../base/errors.js';
import { throwIfAborted, type WaitOptions } from '../base/waiting.js';

interface Staging extends WaitOptions {
  /** Writes the files into a hidden directory. */
  fill(staging: string): Promise<void>;
  /** Whether the directory that is there already can stay. */
  isSound(): Promise<boolean>;
}

const stagingPrefix = '.partial-';
const abandonedAfterMs = 24 * 3600 * 1000;

/** Makes a directory of the cache, whole or not at all. */
export async function installWhole(dir: string, { fill, isSound, signal }: Staging): Promise<void> {
  const cache = dirname(dir);
  let staging: string | undefined;
  try {
    await mkdir(cache, { recursive: true });
    await removeAbandoned(cache);
    staging = await mkdtemp(join(cache, stagingPrefix));
    await fill(staging);
    await chmod(staging, 0o755);
    throwIfAborted(signal);
    await publish(staging, dir, isSound);
  } catch (error) {
    throwIfAborted(signal);
    throw toVmforkError(error);
  } finally {
    if (staging) await rm(staging, { recursive: true, force: true });
  }
}

/** What a killed installer left. Age tells it from the work of one that still runs, on any machine. */
async function removeAbandoned(cache: string): Promise<void> {
  for (const name of await readdir(cache)) {
    if (!name.startsWith(stagingPrefix)) continue;
    const found = await stat(join(cache, name)).catch(unless('ENOENT'));
    if (!found || Date.now() - found.mtimeMs < abandonedAfterMs) continue;
    await rm(join(cache, name), { recursive: true, force: true }).catch(
      reporting('removing an abandoned download'),
    );
  }
}

async function publish(staging: string, dir: string, isSound: Staging['isSound']): Promise<void> {
  try {
    await rename(staging, dir);
  } catch (error) {
    if (!hasCode(error, 'ENOTEMPTY', 'EEXIST')) throw error;
    // Another installer was quicker, or else this is an installation that is damaged.
    if (await isSound()) return;
    for (const name of await readdir(staging)) await rename(join(staging, name), join(dir, name));
  }
}
