import { dirname } from 'node:path';
import { Problem } from './machine.js';

/** Opens the kernel that a build without `kernel` would use. Tests name the host's. */
export async function checkGuestKernel(signal?: AbortSignal, hostPaths?: readonly string[]): Promise<string> {
  const { findDefaultKernel } = await import('../../images/default-kernel.js');
  const { checkDefaultKernel } = await import('../../images/kernel-check.js');
  const found = await findDefaultKernel(hostPaths);
  const { release, supportsDax } = await checkDefaultKernel(found, signal).catch((error: Error) => {
    if (!found.isInstalled) throw error;
    // The newest version is the one in use, and setup may install an older one.
    const quoted = `'${dirname(found.path).replaceAll("'", "'\\''")}'`;
    throw new Problem(error.message, [`rm -r ${quoted}`, 'npx vmfork setup']);
  });
  const lack = supportsDax ? '' : ' It has no DAX, so roots are block devices.';
  return `Linux ${release} at ${found.path} has the drivers that sandboxes need.${lack}`;
}
