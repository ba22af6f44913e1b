import { appendFileSync, renameSync, statSync } from 'node:fs';
import { daemonPaths } from './paths.js';

const maxBytes = 2 ** 20;

/** For what no command is there to hear. A full log becomes `log.old`. */
export function log(store: string, text: string): void {
  const path = daemonPaths(store).log;
  try {
    if ((statSync(path, { throwIfNoEntry: false })?.size ?? 0) > maxBytes) renameSync(path, `${path}.old`);
    appendFileSync(path, `${new Date().toISOString()} ${text}\n`);
  } catch {
    // Reports end here, so this failure has nowhere left to go. A full disk is the likely reason for both.
  }
}
