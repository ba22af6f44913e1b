import { readdirSync, readlinkSync } from 'node:fs';

/** What this process's descriptors refer to. */
export function descriptors(matching = /./) {
  const targets = readdirSync('/proc/self/fd').map((fd) => {
    try {
      return readlinkSync(`/proc/self/fd/${fd}`);
    } catch {
      return '';
    }
  });
  return targets.filter((target) => matching.test(target));
}
