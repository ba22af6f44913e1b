import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';

export const packageRoot: string = fileURLToPath(new URL('../..', import.meta.url));

/** A directory of native builds to use instead of the package's own, such as CMake's with sanitizers. */
export const nativeOverride: string | undefined = process.env.VMFORK_NATIVE_DIR || undefined;

/** The path of one of our executables. As with the addon, a local build hides a prebuild. */
export function programPath(name: string): string {
  if (nativeOverride) return join(nativeOverride, name);
  const prebuilt = join(packageRoot, 'prebuilds', `${process.platform}-${process.arch}`, name);
  const built = join(packageRoot, 'build', 'Release', name);
  return !existsSync(built) && existsSync(prebuilt) ? prebuilt : built;
}

/** `description` is what a Firecracker binary says of itself. */
export function isSimulator(description: string): boolean {
  return /simulat/i.test(description);
}
