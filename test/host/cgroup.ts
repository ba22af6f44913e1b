// Memory cgroups beneath this process's own, which go with the running test.
import { existsSync, mkdirSync, mkdtempSync, readFileSync, rmdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { onTestFinished } from 'vitest';
import { eventually, mib, works } from '../vm/setup.js';

const memberships = readFileSync('/proc/self/cgroup', 'utf8');
const legacyPath = /^\d+:memory:(.*)$/m.exec(memberships)?.[1];
const ownDir = legacyPath
  ? join('/sys/fs/cgroup/memory', legacyPath)
  : join('/sys/fs/cgroup', /^0::(.*)$/m.exec(memberships)?.[1] ?? '');
const files = legacyPath
  ? {
      limit: 'memory.limit_in_bytes',
      swap: 'memory.memsw.limit_in_bytes',
      usage: 'memory.usage_in_bytes',
      events: 'memory.oom_control',
    }
  : { limit: 'memory.max', swap: 'memory.swap.max', usage: 'memory.current', events: 'memory.events' };

export const whyNoCgroup =
  !(
    works('test', '-w', join(ownDir, 'cgroup.procs')) &&
    (legacyPath || works('grep', '-qw', 'memory', join(ownDir, 'cgroup.subtree_control')))
  ) && 'this process may not make memory cgroups beneath its own';

/** With `onAncestor`, programs join a group that has no limit of its own, inside the limited one. */
export function memoryCgroup(limitMiB: number, { onAncestor = false } = {}) {
  const limited = mkdtempSync(join(ownDir, 'test-'));
  onTestFinished(() => eventually(() => rmdirSync(limited)));
  writeFileSync(join(limited, files.limit), `${limitMiB * mib}`);
  const swap = join(limited, files.swap);
  if (existsSync(swap)) writeFileSync(swap, legacyPath ? `${limitMiB * mib}` : '0');
  // It is inherited, and with the killer off a program at its limit would hang.
  if (legacyPath) writeFileSync(join(limited, files.events), '0');

  const joined = onAncestor ? join(limited, 'inner') : limited;
  if (onAncestor) {
    if (!legacyPath) writeFileSync(join(limited, 'cgroup.subtree_control'), '+memory');
    mkdirSync(joined);
    onTestFinished(() => eventually(() => rmdirSync(joined)));
  }
  return {
    /** Goes before a command. */
    under: ['sh', '-c', 'echo $$ > "$0" && exec "$@"', join(joined, 'cgroup.procs')],
    usageFile: join(limited, files.usage),
    oomKills: () => Number(/^oom_kill (\d+)/m.exec(readFileSync(join(joined, files.events), 'utf8'))?.[1]),
  };
}
