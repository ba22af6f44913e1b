import { execFile } from 'node:child_process';
import { fileURLToPath } from 'node:url';
import { test } from 'vitest';
import { makeDirectory } from '../sandbox/agent/setup.js';

const python = process.env.VMFORK_TEST_PYTHON;
const reason = ' (skipped: VMFORK_TEST_PYTHON is not set; see the step "python" in CONTRIBUTING.md)';

export function pythonTest(title, body, timeoutMs = undefined) {
  test.skipIf(!python)(python ? title : title + reason, body, timeoutMs);
}

/** Runs one file of this directory. Its only E2B settings are those in `env`, and no proxy is used. */
export async function pytest(file, env = {}) {
  const inherited = Object.entries(process.env).filter(([name]) => !/^E2B_|_proxy$/i.test(name));
  const options = {
    cwd: await makeDirectory(),
    env: { ...Object.fromEntries(inherited), PYTHONDONTWRITEBYTECODE: '1', E2B_DOMAIN: 'localhost', ...env },
    maxBuffer: 2 ** 26,
  };
  const args = ['-m', 'pytest', fileURLToPath(new URL(file, import.meta.url))];
  return new Promise((resolve) => {
    execFile(python, args, options, (error, stdout, stderr) =>
      resolve({ code: error ? (error.code ?? error.signal) : 0, output: stdout + stderr }),
    );
  });
}
