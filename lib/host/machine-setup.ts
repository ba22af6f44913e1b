// Few programs set up a machine, so that code is loaded by its first call and not by every import of vmfork.
import type { Installation, InstallOptions } from '../firecracker/install.js';
import type { InstallKernelOptions, KernelInstallation } from '../firecracker/install-kernel.js';
import type { CheckHostOptions, HostCheck } from './checks.js';

/** Finds out what works on this machine, by trying. It changes nothing, and a failed check is no error. */
export async function checkHost(options?: CheckHostOptions): Promise<HostCheck[]> {
  return (await import('./checks.js')).checkHost(options);
}

/** Puts an official release into the cache, whole or not at all. */
export async function installFirecracker(options?: InstallOptions): Promise<Installation> {
  return (await import('../firecracker/install.js')).installFirecracker(options);
}

/** Puts a guest kernel that Firecracker publishes into the cache, whole or not at all. */
export async function installKernel(options?: InstallKernelOptions): Promise<KernelInstallation> {
  return (await import('../firecracker/install-kernel.js')).installKernel(options);
}
