// Opens a kernel as a build would, and builds nothing.
import { VmforkError } from '../base/errors.js';
import { readStart, wholeFile } from './compression.js';
import { type DefaultKernel, withRemedy } from './default-kernel.js';
import { selectDrivers } from './drivers.js';
import { isElf, readKernelImage } from './kernel-image.js';
import { openKernelFile } from './kernel-source.js';

export async function checkDefaultKernel(
  found: DefaultKernel,
  signal: AbortSignal | undefined,
): Promise<{ release: string; supportsDax: boolean }> {
  try {
    const kernel = await openKernelFile(found.path, undefined, signal);
    return { release: kernel.release, supportsDax: (await selectDrivers(kernel, signal)).supportsDax };
  } catch (error) {
    throw withRemedy(found, error);
  }
}

/** Gives the release of a vmlinux that boots a sandbox without any module, and throws for anything else. */
export async function checkBareKernel(path: string, signal: AbortSignal | undefined): Promise<string> {
  const file = { ...(await wholeFile(path)), label: path };
  if (!isElf(await readStart(file, 64))) {
    throw new VmforkError('INVALID_FILE', `${path} is not a vmlinux. Get a new copy of it.`);
  }
  const image = await readKernelImage(file, signal);
  await selectDrivers({ ...image, label: path, moduleFiles: new Map() }, signal);
  return image.release;
}
