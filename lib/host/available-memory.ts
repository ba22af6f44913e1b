import { existsSync, readFileSync } from 'node:fs';
import { freemem, totalmem } from 'node:os';
import { dirname, join } from 'node:path';
import { unless } from '../base/errors.js';
import { findOwnCgroup } from '../firecracker/own-cgroup.js';

const unifiedFiles = { limit: 'memory.max', usage: 'memory.current', cache: /^(?:in)?active_file (\d+)/gm };
const legacyFiles = {
  limit: 'memory.limit_in_bytes',
  usage: 'memory.usage_in_bytes',
  cache: /^total_(?:in)?active_file (\d+)/gm,
};

/**
 * The memory that this process and its VMs may use: the machine's, within the limit of each cgroup above them.
 * It is read anew each time, since limits can change, and synchronously, since a fork waits for it.
 */
export class HostMemory {
  readonly #dirs: readonly string[];
  readonly #files: typeof unifiedFiles;

  private constructor(dirs: readonly string[], files: typeof unifiedFiles) {
    this.#dirs = dirs;
    this.#files = files;
  }

  static async open(): Promise<HostMemory> {
    const own = await findOwnCgroup('memory').catch(unless('UNSUPPORTED', 'ENOENT'));
    const files = own?.unified ? unifiedFiles : legacyFiles;
    const dirs: string[] = [];
    for (
      let dir = own?.dir;
      own && dir;
      dir = dir.length > own.mountPoint.length ? dirname(dir) : undefined
    ) {
      if (existsSync(join(dir, files.limit))) dirs.push(dir);
    }
    return new HostMemory(dirs, files);
  }

  totalBytes(): number {
    return Math.min(totalmem(), ...this.#limits().map(({ bytes }) => bytes));
  }

  /** Cached files count as available, since the kernel drops them before it kills anything. */
  availableBytes(): number {
    const rooms = this.#limits().map(({ dir, bytes }) => {
      const cached = Array.from(read(dir, 'memory.stat').matchAll(this.#files.cache), ([, size]) =>
        Number(size),
      );
      return cached.reduce((sum, size) => sum + size, bytes - Number(read(dir, this.#files.usage)));
    });
    return Math.max(0, Math.min(freemem(), ...rooms));
  }

  /** No limit reads as "max", or as a huge number. */
  #limits(): { dir: string; bytes: number }[] {
    const limits = this.#dirs.map((dir) => ({ dir, bytes: Number(read(dir, this.#files.limit)) }));
    return limits.filter(({ bytes }) => bytes <= Number.MAX_SAFE_INTEGER);
  }
}

/** A cgroup that was removed, after this process was moved out of it, limits nothing. */
function read(dir: string, name: string): string {
  try {
    return readFileSync(join(dir, name), 'latin1');
  } catch (error) {
    return unless('ENOENT')(error) ?? 'max';
  }
}
