// Runs the suite, and ends with one plain line of totals.
import { join } from 'node:path';
import { createVitest, parseCLI } from 'vitest/node';
import { packageRoot } from '#lib/base/programs.js';
import { report, runAndCount } from '../totals.mjs';

const config = join(packageRoot, 'vitest.linux.config.ts');

/**
 * @param {string[]} args as `vitest run` takes them
 * @param {string} [skipReason] why the tests that need Firecracker cannot run
 * @returns {Promise<number>} the exit status
 */
export async function runVitest(args, skipReason) {
  const { filter, options } = parseCLI(['vitest', 'run', ...args]);
  const settings = { ...options, config, run: true };
  let unrun = 0;
  if (skipReason) {
    unrun = await countTests(filter, { ...settings, project: 'linux' });
    Object.assign(settings, { project: 'qemu', passWithNoTests: unrun > 0 });
  }

  const totals = await runAndCount(filter, settings);
  if (skipReason) console.log(`Skipped the tests in test/linux. ${skipReason}`);
  return report({ ...totals, skipped: totals.skipped + unrun });
}

/**
 * @param {string[]} filter
 * @param {import('vitest/node').CliOptions} settings
 * @returns {Promise<number>}
 */
async function countTests(filter, settings) {
  const vitest = await createVitest('test', settings);
  try {
    const { testModules } = await vitest.collect(filter);
    const [error] = testModules.flatMap((module) => module.errors());
    if (error) throw new Error(`The Linux suite does not load: ${error.message}`);
    return testModules.flatMap((module) => [...module.children.allTests()]).length;
  } finally {
    await vitest.close();
  }
}
