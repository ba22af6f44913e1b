import { readFileSync, writeFileSync } from 'node:fs';
import { access } from 'node:fs/promises';
import { join } from 'node:path';
import { report } from '../base/diagnostics.js';
import { hasCode, unless } from '../base/errors.js';
import { findOwnCgroup } from './own-cgroup.js';

/**
 * The kernel kills the process with the highest score first. Left alone it would choose Node, which holds the
 * memory that is set aside, and every VM would die with it.
 */
export const oomScores = { vm: 1000, parent: 500 } as const;

const maxReadingAgeMs = 100;

/** Kills that a VM has been told of, by their number. All hosts of a process read the same counter. */
const claimed = new Set<number>();

/** Tells a SIGKILL from the OOM killer from any other, by the kernel's count of its kills. */
export class OomKiller {
  readonly #counterFile: string;
  #recent: { count: number | undefined; at: number } | undefined;

  private constructor(counterFile: string) {
    this.#counterFile = counterFile;
  }

  static async open(): Promise<OomKiller> {
    const own = await findOwnCgroup('memory').catch(unless('UNSUPPORTED', 'ENOENT'));
    const file = own && join(own.dir, own.unified ? 'memory.events' : 'memory.oom_control');
    const found = file && (await access(file).then(() => file, unless('ENOENT', 'EACCES')));
    return new OomKiller(found || '/proc/vmstat');
  }

  /** Its kills until a moment ago. The children of a fork share one reading. */
  recentCount(): number | undefined {
    const at = performance.now();
    if (!this.#recent || at - this.#recent.at > maxReadingAgeMs) this.#recent = { count: this.#count(), at };
    return this.#recent.count;
  }

  #count(): number | undefined {
    try {
      return Number(/^oom_kill (\d+)/m.exec(readFileSync(this.#counterFile, 'latin1'))?.[1] ?? 0);
    } catch (error) {
      return void report("reading the OOM killer's count", error);
    }
  }

  /** Whether there has been a kill since an earlier count that no other process accounts for. */
  claim(since: number | undefined): boolean {
    const now = this.#count() ?? 0;
    for (let kill = (since ?? now) + 1; kill <= now; kill++) {
      if (!claimed.has(kill)) return Boolean(claimed.add(kill));
    }
    return false;
  }
}

/** Lets the kernel take children before their parent, whose end could take them all. */
export function spareAsParent(pid: number): void {
  try {
    const own = Number(readFileSync('/proc/self/oom_score_adj', 'latin1'));
    writeFileSync(`/proc/${pid}/oom_score_adj`, `${Math.max(own, oomScores.parent)}`, { flag: 'r+' });
  } catch (error) {
    if (!hasCode(error, 'ENOENT', 'ESRCH')) report("lowering a parent's OOM score", error);
  }
}
