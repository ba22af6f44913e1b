import { createRequire } from 'node:module';
import { join } from 'node:path';
import { getSystemErrorName } from 'node:util';
import { report } from './diagnostics.js';
import { toVmforkError, VmforkError, type VmforkErrorCode } from './errors.js';
import type { Addon, Handle } from './native-types.js';
import { nativeOverride, packageRoot } from './programs.js';
import { throwIfAborted } from './waiting.js';

let loaded: Addon | undefined;

/** The addon. It is loaded on first use, so that importing vmfork works on any system and starts no thread. */
export function native(): Addon {
  loaded ??= load();
  return loaded;
}

/** Keeps the process alive until the promise settles. */
export function holding<Value>(promise: Promise<Value>): Promise<Value> {
  native().holdProcess(1);
  return promise.finally(() => native().holdProcess(-1));
}

/** Passes a signal on to native work. */
export async function cancellable<Value>(
  signal: AbortSignal | undefined,
  work: (cancellation: Handle<'cancellation'>) => Promise<Value>,
): Promise<Value> {
  throwIfAborted(signal);
  const cancellation = native().newCancellation();
  const cancel = (): void => native().cancel(cancellation);
  signal?.addEventListener('abort', cancel);
  try {
    return await work(cancellation);
  } catch (error) {
    throwIfAborted(signal);
    throw error;
  } finally {
    signal?.removeEventListener('abort', cancel);
  }
}

function load(): Addon {
  const { platform, arch } = process;
  if (platform !== 'linux' || arch !== 'x64') {
    const message = `vmfork supports Linux on x86-64, and this is ${platform} on ${arch}. Run it on such a host, or in a Linux VM with nested virtualisation.`;
    throw new VmforkError('UNSUPPORTED_PLATFORM', message, { platform, arch });
  }
  const require = createRequire(import.meta.url);
  try {
    const addon: Addon = nativeOverride
      ? require(join(nativeOverride, 'vmfork.node'))
      : require('node-gyp-build')(packageRoot);
    addon.setErrorHandlers(makeError, report);
    return addon;
  } catch (cause) {
    const reason = String((cause as Error).message)
      .trim()
      .split('\n')[0];
    const message = `vmfork's addon did not load (${reason}). Compile it with "npm rebuild vmfork --build-from-source", which needs python3, make and g++ 12 or newer.`;
    throw new VmforkError('NOT_BUILT', message, { cause });
  }
}

/** The error for a failure in native code. `errno` is 0 unless a system call failed. */
export function makeError(code: string, message: string, syscall: string, errno: number): Error {
  if (errno === 0) return new VmforkError(code as VmforkErrorCode, message);
  const facts = { syscall, errno: -errno };
  if (code !== 'SYSTEM_ERROR') return new VmforkError(code as VmforkErrorCode, message, facts);
  return toVmforkError(Object.assign(new Error(message), facts, { code: getSystemErrorName(-errno) }));
}
