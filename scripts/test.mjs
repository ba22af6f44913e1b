// npm test [-- vitest arguments]
import { parseCLI } from 'vitest/node';
import { report, runAndCount } from './totals.mjs';

const { filter, options } = parseCLI(['vitest', 'run', ...process.argv.slice(2)]);
process.exitCode = report(await runAndCount(filter, { ...options, run: true }));
