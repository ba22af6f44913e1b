import { mkdir } from 'node:fs/promises';
import { dirname } from 'node:path';
import { hasCode } from './errors.js';

/**
 * Makes a private directory and its missing parents, and gives those that it made, outermost first.
 * Node's `recursive` option would report a full disk as ENOENT.
 */
export async function makeDirectory(path: string): Promise<string[]> {
  const make = async (): Promise<string[]> => {
    try {
      await mkdir(path, { mode: 0o700 });
      return [path];
    } catch (error) {
      if (hasCode(error, 'EEXIST')) return [];
      throw error;
    }
  };
  try {
    return await make();
  } catch (error) {
    if (!hasCode(error, 'ENOENT') || dirname(path) === path) throw error;
    return [...(await makeDirectory(dirname(path))), ...(await make())];
  }
}
