import { link } from 'node:fs/promises';
import { basename, join } from 'node:path';
import { cloneFile } from '../base/clone-file.js';
import { hasCode, VmforkError } from '../base/errors.js';
import { throwIfAborted } from '../base/waiting.js';
import type { MemoryLayer } from '../memory/index.js';
import { finishAll, syncPath, withDirectory } from './file-system.js';
import { diskFile, layerFile } from './layout.js';

/** Ways to write each of a state's files, flushed, to a given path; by the file's path in the store. */
export type Sources = Map<string, (path: string) => Promise<void>>;

/** Half of libuv's threads, so that a deep stack does not hold up the process's other file work. */
const filesAtOnce = 2;

export function layerSources(layers: readonly MemoryLayer[]): Sources {
  return new Map(
    layers.map((layer) => [layerFile(layer.id), (path) => layer.saveAs(path, { durable: true })]),
  );
}

export function addDiskSource(sources: Sources, id: string, from: string): void {
  sources.set(diskFile(id), async (path) => {
    await linkOrClone(from, path);
    await syncPath(path);
  });
}

/** For files that never change. */
export async function linkOrClone(from: string, to: string): Promise<void> {
  try {
    await link(from, to);
  } catch (error) {
    if (!hasCode(error, 'EXDEV', 'EMLINK', 'EPERM')) throw error;
    await cloneFile(from, to);
  }
}

/**
 * Tries a transaction, stages the files that it misses, and tries again. It can miss more the second time,
 * when another process has just deleted a snapshot; a file that is open here can always be staged.
 */
export function commitWithFiles<Result extends { missing: string[] }>(
  scratchDir: string,
  sources: Sources,
  signal: AbortSignal | undefined,
  commit: (staging: string) => Promise<Result>,
): Promise<Result> {
  return withDirectory(scratchDir, async (staging) => {
    const stage = async (name: string): Promise<void> => {
      const save = sources.get(name);
      sources.delete(name);
      if (!save)
        throw new VmforkError('LAYER_DAMAGED', `${name} is gone from the store. Restore it from a copy.`);
      await save(join(staging, basename(name)));
    };
    for (;;) {
      throwIfAborted(signal);
      const result = await commit(staging);
      if (result.missing.length === 0) return result;
      for (let start = 0; start < result.missing.length; start += filesAtOnce) {
        throwIfAborted(signal);
        await finishAll(result.missing.slice(start, start + filesAtOnce).map(stage));
      }
    }
  });
}
