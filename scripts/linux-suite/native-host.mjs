// Whether this machine's own KVM can run the suite. Some have a /dev/kvm on which Linux never finishes booting.
import { spawn } from 'node:child_process';
import { existsSync } from 'node:fs';
import { access, constants, readFile, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { cached } from './cache.mjs';

const bootTimeoutMs = 10_000;

/**
 * Tries once per boot of this machine.
 * @param {string} firecracker
 * @param {import('#lib/images/index.js').BootFiles} files
 * @param {AbortSignal} [signal]
 * @returns {Promise<boolean>}
 */
export async function kvmBootsLinux(firecracker, files, signal) {
  try {
    await access('/dev/kvm', constants.R_OK | constants.W_OK);
  } catch {
    return false;
  }
  const inputs = [await readFile('/proc/sys/kernel/random/boot_id'), firecracker];
  const entry = { name: 'kvm', inputs, activity: "trying whether this machine's KVM boots Linux", signal };
  const dir = await cached(entry, async (partial) => {
    const booted = await reachesInit(firecracker, files, partial, signal);
    signal?.throwIfAborted();
    if (booted) await writeFile(join(partial, 'boots-linux'), '');
  });
  return existsSync(join(dir, 'boots-linux'));
}

/**
 * Stops at the kernel's own announcement, so that the answer does not depend on the agent.
 * @param {string} firecracker
 * @param {import('#lib/images/index.js').BootFiles} files
 * @param {string} dir
 * @param {AbortSignal} [signal]
 * @returns {Promise<boolean>}
 */
async function reachesInit(firecracker, { kernel, initrd, bootArgs }, dir, signal) {
  const config = {
    'boot-source': { kernel_image_path: kernel, initrd_path: initrd, boot_args: `${bootArgs} loglevel=7` },
    'machine-config': { vcpu_count: 1, mem_size_mib: 256 },
    drives: [],
  };
  await writeFile(join(dir, 'config.json'), JSON.stringify(config));
  const child = spawn(firecracker, ['--no-api', '--config-file', 'config.json'], {
    cwd: dir,
    stdio: ['ignore', 'pipe', 'ignore'],
    timeout: bootTimeoutMs,
    killSignal: 'SIGKILL',
    signal,
  });
  const closed = new Promise((resolve, reject) => child.on('close', resolve).on('error', reject));
  let reached = false;
  createInterface(child.stdout).on('line', (line) => {
    if (!line.includes('Run /init as init process')) return;
    reached = true;
    child.kill('SIGKILL');
  });
  await closed;
  return reached;
}
