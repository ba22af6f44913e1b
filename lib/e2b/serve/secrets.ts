import { randomBytes } from 'node:crypto';
import { rename, stat, writeFile } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { rethrow, unless, VmforkError } from '../../base/errors.js';
import { makeDirectory } from '../../base/make-directory.js';
import { privateFile, readSmallFile, syncPath } from '../../store/file-system.js';

/** It has to fit in a header, and be too long to guess. */
export const keyPattern = /^[\x21-\x7e]{16,256}$/;

export function apiKeyPath(store: string): string {
  return join(store, 'gateway', 'api-key');
}

/** Some releases of E2B's SDKs take no key of another form. */
export function storedApiKey(store: string): Promise<string> {
  return readOrMake(apiKeyPath(store), `e2b_${randomBytes(20).toString('hex')}`).catch(rethrow);
}

export function storedSecret(store: string): Promise<string> {
  return readOrMake(join(store, 'gateway', 'secret'), randomBytes(32).toString('hex')).catch(rethrow);
}

/** The daemon's lock keeps other writers away. */
async function readOrMake(path: string, fresh: string): Promise<string> {
  const bytes = await readSmallFile(path, 4096, 'a key').catch(unless('ENOENT'));
  if (!bytes) {
    await makeDirectory(dirname(path));
    await writeFile(`${path}.new`, `${fresh}\n`, { mode: privateFile, flush: true });
    await rename(`${path}.new`, path);
    await syncPath(dirname(path));
    return fresh;
  }
  if ((await stat(path)).mode & 0o077) {
    const message = `Other users may read ${path}. Give it the mode 600, or delete it to get a new one.`;
    throw new VmforkError('PERMISSION_DENIED', message, { path });
  }
  const stored = bytes.toString().trim();
  if (keyPattern.test(stored)) return stored;
  const message = `${path} must hold 16 to 256 ASCII characters without spaces. Delete it to get a new one.`;
  throw new VmforkError('INVALID_FILE', message, { path });
}
