import { existsSync } from 'node:fs';
import type { Suite } from '../lab.js';
import type { SuiteResult } from '../results.js';
import { cpuOfCommands } from '../server/commands.js';
import { driversDir } from '../server/driver.js';
import { endurance } from '../server/endurance.js';
import { forksThroughServer } from '../server/forks.js';
import { importTime } from '../server/imports.js';

const withoutPython: Suite = async () => ({
  tables: [],
  targets: [],
  skipped: [
    'the rows driven from Python, which need a checkout, and VMFORK_TEST_PYTHON naming a Python with e2b and vmfork',
  ],
});

/** What `vmfork serve` costs a client in Python. */
export const serverSuite: Suite = async (lab) => {
  const hasPython = Boolean(process.env.VMFORK_TEST_PYTHON) && existsSync(driversDir);
  const driven = hasPython ? [forksThroughServer, cpuOfCommands, endurance] : [withoutPython];
  const parts: SuiteResult[] = [];
  for (const part of [importTime, ...driven]) parts.push(await part(lab));
  return {
    tables: parts.flatMap(({ tables }) => tables),
    targets: parts.flatMap(({ targets }) => targets),
    skipped: parts.flatMap(({ skipped = [] }) => skipped),
  };
};
