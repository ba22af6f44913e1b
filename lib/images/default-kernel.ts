// The kernel of a build that names none.
import { release } from 'node:os';
import { dirname } from 'node:path';
import { installedKernels } from '../base/downloads.js';
import { hasCode, toVmforkError, VmforkError } from '../base/errors.js';
import { firstExisting } from './kernel-source.js';

export interface DefaultKernel {
  path: string;
  isInstalled: boolean;
}

const remedy = 'Run "npx vmfork setup" to install a guest kernel, or set kernel to one of your own.';

/** The one that `vmfork setup` installed, or else the host's. */
export async function findDefaultKernel(hostPaths?: readonly string[]): Promise<DefaultKernel> {
  const [installed] = await installedKernels();
  return installed ? { path: installed.path, isInstalled: true } : findHostKernel(hostPaths);
}

export async function findHostKernel(paths: readonly string[] = usualPaths()): Promise<DefaultKernel> {
  const path = await firstExisting(paths).catch((error: unknown) => {
    throw withRemedy({ path: paths[0] as string, isInstalled: false }, error);
  });
  if (path) return { path, isInstalled: false };
  const message = `This host has no kernel at ${paths[0]}. ${remedy}`;
  throw new VmforkError('FILE_NOT_FOUND', message, { path: paths[0] });
}

/** Whoever did not choose a kernel is better off with another one than with mending it. */
export function withRemedy({ path, isInstalled }: DefaultKernel, error: unknown): unknown {
  const known = toVmforkError(error);
  const codes = ['PERMISSION_DENIED', 'UNSUPPORTED', 'UNSUPPORTED_PLATFORM', 'INVALID_FILE', 'TOOL_MISSING'];
  if (!(known instanceof VmforkError) || !hasCode(known, ...codes)) return error;
  const { code, missing, message } = known;
  let problem = `cannot be used (${message.replace(/\.$/, '')})`;
  if (code === 'PERMISSION_DENIED') problem = 'cannot be read by this user';
  if (Array.isArray(missing)) problem = `lacks drivers that a sandbox needs: ${missing.join(', ')}`;
  const text = isInstalled
    ? `The installed kernel ${path} ${problem}. Remove ${dirname(path)}, and run "npx vmfork setup".`
    : `The host's kernel ${path} ${problem}. ${remedy}`;
  return new VmforkError(code, text, { ...known, cause: error, path });
}

function usualPaths(): string[] {
  return [`/boot/vmlinuz-${release()}`, `/lib/modules/${release()}/vmlinuz`, '/boot/vmlinuz', '/vmlinuz'];
}
