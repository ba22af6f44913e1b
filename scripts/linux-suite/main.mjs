// npm run test:linux [-- vitest arguments | exec command... | prepare [kernel]]. See docs/images.md.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { constants } from 'node:os';
import { join, resolve } from 'node:path';
import { packageRoot } from '#lib/programs.js';
import { findTool } from '#lib/run-tool.js';
import { say } from './cache.mjs';
import { guestKernelPackage } from './debian.mjs';
import { prepareEmulatedHost, runEmulated } from './emulated-host.mjs';
import { prepareGuestFiles } from './guest-files.mjs';
import { kvmBootsLinux } from './native-host.mjs';

const vitestConfig = join(packageRoot, 'vitest.linux.config.ts');
const vitest = [
  process.execPath,
  join(packageRoot, 'node_modules/vitest/vitest.mjs'),
  'run',
  '--config',
  vitestConfig,
];

const interruption = new AbortController();
const { signal } = interruption;
for (const name of ['SIGINT', 'SIGTERM', 'SIGHUP']) process.once(name, () => interruption.abort(name));

try {
  process.exitCode = await main(process.argv.slice(2));
} catch (error) {
  if (!signal.aborted) say(error.message);
  process.exitCode = signal.aborted ? 128 + constants.signals[signal.reason] : 1;
}

/**
 * @param {string[]} args
 * @returns {Promise<number>} the exit status
 */
async function main(args) {
  const [mode, ...rest] = args;
  if (mode === 'prepare') return prepare(rest);
  if (mode === 'exec' && rest.length === 0) throw new Error('exec needs a command, such as: exec uname -a');
  const choice = process.env.VMFORK_LINUX_HOST || 'auto';
  if (!['auto', 'native', 'emulated'].includes(choice)) {
    throw new Error(`VMFORK_LINUX_HOST must be auto, native or emulated, but is ${choice}.`);
  }

  const firecracker = await findFirecracker();
  if (!firecracker) {
    const reason = 'Firecracker was not found. Put it on PATH, or set VMFORK_FIRECRACKER.';
    if (mode === 'exec') throw new Error(reason);
    return skip(reason, args);
  }

  const fixtures = await prepareGuestFiles(signal);
  const env = {
    ...process.env,
    VMFORK_FIRECRACKER: firecracker,
    VMFORK_LINUX_FIXTURES: JSON.stringify(fixtures),
  };
  const command = mode === 'exec' ? rest : [...vitest, ...args];
  if (choice === 'native' || (choice === 'auto' && (await kvmBootsLinux(firecracker, fixtures.debian)))) {
    return runNatively(command, env);
  }
  say('starting the emulated host');
  return runEmulated(command, env, signal);
}

/**
 * @param {string[]} args
 * @returns {Promise<number>}
 */
async function prepare(args) {
  if (args.length > 0 && args.join(' ') !== 'kernel') throw new Error('Use "prepare" or "prepare kernel".');
  await guestKernelPackage(signal);
  if (args.length > 0) return 0;
  await prepareGuestFiles(signal);
  await prepareEmulatedHost(signal);
  return 0;
}

/** @returns {Promise<string | undefined>} */
async function findFirecracker() {
  if (process.env.VMFORK_FIRECRACKER) return resolve(process.env.VMFORK_FIRECRACKER);
  return findTool({ program: 'firecracker', debianPackage: 'firecracker' }).catch(() => undefined);
}

/**
 * @param {string} reason
 * @param {string[]} args
 * @returns {Promise<number>}
 */
async function skip(reason, args) {
  const { createVitest, parseCLI } = await import('vitest/node');
  const { filter, options } = parseCLI(['vitest', 'run', ...args]);
  const runner = await createVitest('test', { ...options, config: vitestConfig });
  try {
    const { testModules } = await runner.collect(filter);
    const [error] = testModules.flatMap((module) => module.errors());
    if (error) throw new Error(`The Linux suite does not load: ${error.message}`);
    const count = testModules.flatMap((module) => [...module.children.allTests()]).length;
    console.log(`Skipping the Linux suite. ${reason}\n0 passed, 0 failed, ${count} skipped`);
    return 0;
  } finally {
    await runner.close();
  }
}

/**
 * @param {string[]} command
 * @param {NodeJS.ProcessEnv} env
 * @returns {Promise<number>}
 */
async function runNatively([program, ...args], env) {
  signal.throwIfAborted();
  const child = spawn(program, args, { env, stdio: 'inherit' });
  signal.addEventListener('abort', () => child.kill(signal.reason));
  const [status, killedBy] = await once(child, 'exit');
  return status ?? 128 + constants.signals[killedBy];
}
