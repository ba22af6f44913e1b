// Python packages for a guest to install, from wherever this machine's pip gets them.
import { unless } from '#lib/base/errors.js';
import { runTool } from '#lib/base/run-tool.js';
import { cached } from './cache.mjs';

const python = { program: 'python3', debianPackage: 'python3' };

/** All are pure Python, and toolz has its tests in its wheel. */
const requirements = [
  'pip==24.0',
  'toolz==0.12.1',
  'pytest==7.4.4',
  'iniconfig==2.0.0',
  'packaging==23.2',
  'pluggy==1.3.0',
];

/**
 * @param {AbortSignal} signal
 * @returns {Promise<string | undefined>} their directory, unless pip is not installed
 */
export async function fetchWheels(signal) {
  const pip = (...args) => runTool(python, ['-m', 'pip', ...args], { signal });
  if (!(await pip('--version').catch(unless('TOOL_FAILED', 'TOOL_MISSING')))) return undefined;
  const entry = { name: 'wheels', inputs: requirements, activity: 'fetching Python wheels', signal };
  return cached(entry, (dir) =>
    pip('download', '--no-deps', '--only-binary=:all:', '--dest', dir, ...requirements),
  );
}
