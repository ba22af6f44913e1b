import { keepsAtDepth } from '../busy/keeps.js';
import { memoryUnderWrites } from '../busy/memory.js';
import { pausesUnderLoad } from '../busy/pauses.js';
import { forkRates, poolHits } from '../busy/rates.js';
import type { Suite } from '../lab.js';
import type { SuiteResult } from '../results.js';

/** What VMs cost each other on a busy host, with default options. */
export const busySuite: Suite = async (lab) => {
  const parts: SuiteResult[] = [];
  for (const part of [pausesUnderLoad, forkRates, poolHits, memoryUnderWrites, keepsAtDepth]) {
    parts.push(await part(lab));
  }
  return { tables: parts.flatMap(({ tables }) => tables), targets: parts.flatMap(({ targets }) => targets) };
};
