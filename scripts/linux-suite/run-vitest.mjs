// Runs the suite, and ends with one plain line of totals.
import { join } from 'node:path';
import { createVitest, parseCLI, startVitest } from 'vitest/node';
import { packageRoot } from '#lib/programs.js';

const config = join(packageRoot, 'vitest.linux.config.ts');

/**
 * @param {string[]} args as `vitest run` takes them
 * @param {string} [skipReason] why the tests that need Firecracker cannot run
 * @returns {Promise<number>} the exit status
 */
export async function runVitest(args, skipReason) {
  const { filter, options } = parseCLI(['vitest', 'run', ...args]);
  const settings = { ...options, config, run: true };
  const totals = { passed: 0, failed: 0, skipped: 0 };
  if (skipReason) {
    totals.skipped = await countTests(filter, { ...settings, project: 'linux' });
    Object.assign(settings, { project: 'qemu', passWithNoTests: totals.skipped > 0 });
  }

  const vitest = await startVitest('test', filter, settings);
  await vitest.close();
  totals.failed += vitest.state.getUnhandledErrors().length;
  for (const module of vitest.state.getTestModules()) {
    // A file that does not load, or a hook that throws, fails no single test.
    const suites = [module, ...module.children.allSuites()];
    totals.failed += suites.filter((suite) => suite.errors().length > 0).length;
    for (const test of module.children.allTests()) {
      const { state } = test.result();
      totals[state === 'pending' ? 'skipped' : state]++;
    }
  }
  if (skipReason) console.log(`Skipped the tests in test/linux. ${skipReason}`);
  console.log(`${totals.passed} passed, ${totals.failed} failed, ${totals.skipped} skipped`);
  return totals.failed > 0 ? 1 : Number(process.exitCode ?? 0);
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
