import { listFiles, makeEntry, readFile, writeFile } from './guest-files.js';
import { exec, logs, send } from './guest-streams.js';
import { held, kill, rollback, select, snapshot, suspend } from './life-cycle.js';
import { boot, fork, restore, wake } from './starts.js';

/** All that a command can ask of the holder. Each takes a Call and JSON, and gives JSON. */
export const operations = {
  ...{ boot, restore, wake, fork },
  ...{ held, select, snapshot, rollback, suspend, kill },
  ...{ exec, logs, send },
  ...{ listFiles, readFile, writeFile, makeEntry },
};

export type Operations = typeof operations;
