import { execFile } from 'node:child_process';
import { promisify } from 'node:util';
import { packageRoot } from '#lib/base/programs.js';
import { effort, type Lab } from '../lab.js';
import { atMost, type SuiteResult } from '../results.js';
import { inTurns, sample } from '../sampling.js';

const program =
  "const start = performance.now(); await import('vmfork'); console.log(performance.now() - start);";

export async function importTime(lab: Lab): Promise<SuiteResult> {
  const { baseline } = lab;
  if (baseline === undefined) {
    return { tables: [], targets: [], skipped: ['the time of an import, which needs --baseline'] };
  }
  lab.progress('an import');
  const figures = await sample(effort(lab, 100), async (turn) => {
    const [importMs, baselineMs] = await inTurns(
      turn,
      () => importIn(packageRoot),
      () => importIn(baseline),
    );
    return { importMs, baselineMs };
  });
  const ratio = figures.importMs.p50 / figures.baselineMs.p50;
  return {
    tables: [{ title: 'An import in a new process', rows: [{ labels: { module: 'vmfork' }, figures }] }],
    targets: [atMost(1, "Importing vmfork, over the baseline's", ratio)],
  };
}

/** Inside a package, its own name leads to it. */
async function importIn(cwd: string): Promise<number> {
  const { stdout } = await promisify(execFile)(process.execPath, ['--input-type=module', '-e', program], {
    cwd,
  });
  return Number(stdout);
}
