// Whether this machine's own KVM can run the suite. Some have a /dev/kvm on which Linux never finishes booting.
import { access, constants, readFile, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { BareFirecracker } from './bare-firecracker.mjs';
import { cacheDir, say } from './cache.mjs';

const bootTimeoutMs = 10_000;

/**
 * Tries once per boot of this machine.
 * @param {string} firecracker
 * @param {import('#lib/sandbox/images/index.js').BootFiles} files
 * @returns {Promise<boolean>}
 */
export async function kvmBootsLinux(firecracker, files) {
  try {
    await access('/dev/kvm', constants.R_OK | constants.W_OK);
  } catch {
    return false;
  }
  const record = join(cacheDir, 'kvm.json');
  const bootId = await readFile('/proc/sys/kernel/random/boot_id', 'utf8');
  const known = await readFile(record, 'utf8')
    .then(JSON.parse)
    .catch(() => ({}));
  if (known.bootId === bootId) return known.bootsLinux;

  say("trying whether this machine's KVM boots Linux");
  const bootsLinux = await reachesInit(firecracker, files);
  await writeFile(record, JSON.stringify({ bootId, bootsLinux }));
  return bootsLinux;
}

/**
 * @param {string} firecracker
 * @param {import('#lib/sandbox/images/index.js').BootFiles} files
 * @returns {Promise<boolean>}
 */
async function reachesInit(firecracker, files) {
  const vm = await BareFirecracker.start(firecracker);
  try {
    await vm.boot(files);
    // An agent that fails has still shown that the kernel booted.
    await vm.waitFor(/vmfork-agent (ready|failed)/, bootTimeoutMs);
    return true;
  } catch {
    return false;
  } finally {
    await vm.close();
  }
}
