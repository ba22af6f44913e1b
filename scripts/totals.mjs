// Runs Vitest, and reports it in one plain line that any log reader can parse.
import { startVitest } from 'vitest/node';

/** @typedef {{ passed: number, failed: number, skipped: number }} Totals */

/**
 * @param {string[]} filter
 * @param {import('vitest/node').CliOptions} settings
 * @returns {Promise<Totals>}
 */
export async function runAndCount(filter, settings) {
  const vitest = await startVitest('test', filter, settings);
  await vitest.close();
  const totals = { passed: 0, failed: vitest.state.getUnhandledErrors().length, skipped: 0 };
  for (const module of vitest.state.getTestModules()) {
    // A file that does not load, or a hook that throws, fails no single test.
    const suites = [module, ...module.children.allSuites()];
    totals.failed += suites.filter((suite) => suite.errors().length > 0).length;
    for (const test of module.children.allTests()) {
      const { state } = test.result();
      totals[state === 'pending' ? 'skipped' : state]++;
    }
  }
  return totals;
}

/**
 * @param {Totals} totals
 * @returns {number} the exit status
 */
export function report({ passed, failed, skipped }) {
  console.log(`${passed} passed, ${failed} failed, ${skipped} skipped`);
  return failed > 0 ? 1 : Number(process.exitCode ?? 0);
}
