import { VmforkError } from '../base/errors.js';
import type { Json } from './manifest-files.js';

const hostArchitecture: string = process.arch === 'x64' ? 'amd64' : process.arch;
/** Old images use the kernel's names. */
const aliases: ReadonlyMap<unknown, string> = new Map([
  ['x86_64', 'amd64'],
  ['aarch64', 'arm64'],
]);

/** Takes a configuration, or the platform in an index. One that says nothing runs anywhere. */
export function runsHere({ os, architecture }: Json): boolean {
  const name = aliases.get(architecture) ?? architecture;
  return (os || 'linux') === 'linux' && (name || hostArchitecture) === hostArchitecture;
}

export function wrongPlatform(label: string, offered: readonly Json[]): VmforkError {
  const platforms = [...new Set(offered.map(({ os, architecture }) => `${os || 'linux'}/${architecture}`))];
  const message = `${label} is for ${platforms.join(', ')}. Use an image for linux/${hostArchitecture}.`;
  return new VmforkError('UNSUPPORTED_PLATFORM', message, { platforms });
}
