// What the build, install and pack scripts share. It is packed, so it needs no dev dependency.
import { spawnSync } from 'node:child_process';
import { existsSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { fileURLToPath } from 'node:url';

export const root = fileURLToPath(new URL('..', import.meta.url));

export const isSupportedPlatform = process.platform === 'linux' && process.arch === 'x64';

export const unsupportedPlatform = `VMs run only on Linux on x86-64, and this is ${process.platform} on ${process.arch}.`;

export const compilerRemedy =
  'It needs python3, make, g++ 12 or newer, and static C and C++ libraries (Debian: apt install build-essential python3; Fedora: dnf install gcc-c++ make python3 glibc-static libstdc++-static).';

/**
 * Progress goes to stderr, which leaves stdout to the command that follows.
 * @param {string} message
 */
export function say(message) {
  console.error(`vmfork: ${message}`);
}

/**
 * @param {string} message
 * @returns {never}
 */
export function fail(message) {
  say(message);
  process.exit(1);
}

/**
 * Runs a command in the package's root, and ends this process if it fails.
 * @param {string[]} words
 * @param {string} remedy
 * @param {NodeJS.ProcessEnv} [env]
 */
export function run([command, ...args], remedy, env = process.env) {
  const { status, error } = spawnSync(command, args, { cwd: root, env, stdio: ['ignore', 2, 2] });
  if (status === 0) return;
  fail(`"${[command, ...args].join(' ')}" ${error ? `did not start (${error.code})` : 'failed'}. ${remedy}`);
}

/**
 * Makes node-gyp parallel and quiet, and spares it a download where Node's headers are installed.
 * @returns {NodeJS.ProcessEnv}
 */
export function gypEnvironment() {
  const prefix = dirname(dirname(process.execPath));
  const headers = existsSync(join(prefix, 'include/node/node_api.h')) ? { npm_config_nodedir: prefix } : {};
  return { JOBS: 'max', MAKEFLAGS: '--silent', npm_config_loglevel: 'error', ...headers, ...process.env };
}
