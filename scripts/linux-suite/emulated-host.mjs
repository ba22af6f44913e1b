// A machine with working KVM, made of software: QEMU emulates AMD-V, and Debian's kernel drives it.
import { existsSync } from 'node:fs';
import { realpath } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { nativeOverride, packageRoot } from '#lib/base/programs.js';
import { cacheDir } from './cache.mjs';
import { restoreHost, saveHost } from './saved-host.mjs';

const passedVariables =
  /^(PATH|HOME|LANG|CI|NO_COLOR|FORCE_COLOR|NODE_ENV|NODE_OPTIONS|TEST|VITEST\w*|XDG_CACHE_HOME|VMFORK_\w+)$/;

/**
 * @typedef {object} EmulatedCommand
 * @property {import('node:stream').Duplex} channel what the command reads from descriptor 3 and writes to 4
 * @property {Promise<number>} status its exit status
 * @property {() => Promise<void>} close
 */

/**
 * Starts a command in a new emulated host, and relays its output.
 * @param {string[]} command
 * @param {NodeJS.ProcessEnv} env
 * @param {AbortSignal} [signal]
 * @returns {Promise<EmulatedCommand>}
 */
export async function startEmulated(command, env, signal) {
  const host = await saveHost(signal);
  const share = env.VMFORK_LINUX_SHARE ? await realpath(env.VMFORK_LINUX_SHARE) : '';
  const definitions = await describeJob(command, env, host.modules, share);
  const qemu = await restoreHost(host, { share, signal });
  const { control, stdout, stderr, channel } = qemu.ports;
  stdout.pipe(process.stdout, { end: false });
  stderr.pipe(process.stderr, { end: false });
  const job = `now=${Math.round(Date.now() / 1000)}\n${definitions}`;
  control.write(`${Buffer.from(job).toString('base64')}\n`);

  let reply = '';
  control.on('data', (text) => {
    reply += text;
  });
  const status = qemu.closed.then(async () => {
    if (reply === '') throw await qemu.failure('ended before the command did');
    return Number(reply);
  });
  return { channel, status, close: () => qemu.close() };
}

/**
 * The shell definitions that host-init.sh and host-job.sh read.
 * @param {string[]} command
 * @param {NodeJS.ProcessEnv} env
 * @param {string} modules
 * @param {string} share
 * @returns {Promise<string>}
 */
async function describeJob(command, env, modules, share) {
  const quote = (text) => `'${text.replaceAll("'", `'\\''`)}'`;
  const variables = Object.entries({ ...env, VMFORK_EMULATED_HOST: '1' })
    .filter(([name]) => passedVariables.test(name))
    .map(([name, value]) => `${name}=${value}`);
  const programs = [process.execPath, env.VMFORK_FIRECRACKER].filter(Boolean).map((path) => dirname(path));
  const needed = [packageRoot, join(packageRoot, 'node_modules'), cacheDir, '.', nativeOverride, ...programs];
  const kept = await Promise.all(
    needed.filter((path) => path && existsSync(path)).map((path) => realpath(path)),
  );
  return [
    `modules=${quote(await realpath(modules))} share=${quote(share)} cwd=${quote(process.cwd())}`,
    `each_kept_path() { for path in ${kept.sort().map(quote).join(' ')}; do "$1" "$path"; done; }`,
    `with_command() { "$@" ${[...variables, '/usr/bin/env', '--', ...command].map(quote).join(' ')}; }\n`,
  ].join('\n');
}
