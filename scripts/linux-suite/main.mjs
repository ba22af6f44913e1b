// npm run test:linux [-- vitest arguments | exec command... | prepare]. See docs/images.md.
import { spawnSync } from 'node:child_process';
import { constants, tmpdir } from 'node:os';
import { join, resolve } from 'node:path';
import { Lease } from '#lib/base/lease.js';
import { findOnPath } from '#lib/base/run-tool.js';
import { say } from './cache.mjs';
import { startEmulated } from './emulated-host.mjs';
import { prepareGuestFiles } from './guest-files.mjs';
import { kvmBootsLinux } from './native-host.mjs';
import { prepareRelease } from './release.mjs';
import { saveHost } from './saved-host.mjs';
import { fetchWheels } from './wheels.mjs';

const signalNames = ['SIGINT', 'SIGTERM', 'SIGHUP'];
const interruption = new AbortController();
const interrupt = (name) => interruption.abort(name);
const { signal } = interruption;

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
  const [mode, ...command] = args;
  if (mode === 'exec' && command.length === 0)
    throw new Error('exec needs a command, such as: exec uname -a');
  const firecracker = await findFirecracker();
  const skipReason = firecracker
    ? undefined
    : 'Firecracker was not found. Put it on PATH, or set VMFORK_FIRECRACKER.';
  if (firecracker) await prepare(firecracker, mode !== 'exec');
  else if (mode === 'exec' || mode === 'prepare') throw new Error(skipReason);
  else process.env.VMFORK_LINUX_HOST = 'native';

  if (mode === 'prepare') return 0;
  if (mode === 'exec') return execute(command);
  const { runVitest } = await import('./run-vitest.mjs');
  const parent = join(tmpdir(), `vmfork-linux-${process.geteuid()}`);
  await Lease.sweep(parent);
  const lease = await Lease.create(parent);
  process.env.VMFORK_LINUX_RUN_DIR = lease.dir;
  return runVitest(args, skipReason).finally(() => lease.close());
}

/** @returns {Promise<string | undefined>} */
async function findFirecracker() {
  if (process.env.VMFORK_FIRECRACKER) return resolve(process.env.VMFORK_FIRECRACKER);
  return findOnPath('firecracker');
}

/**
 * Fills the cache, chooses the host, and leaves the results in the environment for the tests.
 * @param {string} firecracker
 * @param {boolean} forTests
 */
async function prepare(firecracker, forTests) {
  let host = process.env.VMFORK_LINUX_HOST || 'auto';
  if (!['auto', 'native', 'emulated'].includes(host)) {
    throw new Error(`VMFORK_LINUX_HOST must be auto, native or emulated, but is ${host}.`);
  }
  // Only this part has anything to clean up. Later on, QEMU simply ends with this process.
  for (const name of signalNames) process.once(name, interrupt);
  const fixtures = await prepareGuestFiles(signal);
  if (forTests) {
    fixtures.release = await prepareRelease(fixtures, signal);
    fixtures.wheels = await fetchWheels(signal);
  }
  if (host === 'auto')
    host = (await kvmBootsLinux(firecracker, fixtures.debian, signal)) ? 'native' : 'emulated';
  if (host === 'emulated') await saveHost(signal);
  signal.throwIfAborted();
  for (const name of signalNames) process.off(name, interrupt);

  process.env.VMFORK_LINUX_HOST = host;
  process.env.VMFORK_FIRECRACKER = firecracker;
  process.env.VMFORK_LINUX_FIXTURES = JSON.stringify(fixtures);
}

/**
 * @param {string[]} command
 * @returns {Promise<number>}
 */
async function execute(command) {
  if (process.env.VMFORK_LINUX_HOST === 'emulated') {
    const { channel, status } = await startEmulated(command, process.env);
    channel.resume();
    return status;
  }
  const { error, status, signal: killedBy } = spawnSync(command[0], command.slice(1), { stdio: 'inherit' });
  if (error) throw error;
  return status ?? 128 + constants.signals[killedBy];
}
