import type { BootFiles } from '#lib/images/index.js';

export interface Fixtures {
  /** A minimal Debian with Python, ready to boot. Its files are shared between runs: never write to them. */
  debian: BootFiles;
  /** What `debian` was built from. */
  kernelPackage: string;
  rootTar: string;
  /** The same kernel uncompressed, with its modules beside it. */
  vmlinux: string;
  /** Commit 8f0047a, or why it is not at hand. */
  release?: Release | string;
  /** A directory with the wheels of pip, pytest and toolz, if this machine has pip. */
  wheels?: string;
}

export interface Release {
  /** Its checkout, built. */
  dir: string;
  /** The same Debian, as it prepares that, with its agent. */
  debian: BootFiles;
}

/** In the emulated host everything is ten or more times slower, and no timing means anything. */
export const isEmulated: boolean = process.env.VMFORK_EMULATED_HOST === '1';

/** A limit for anything that a guest does, such as booting. */
export const guestTimeoutMs: number = isEmulated ? 180_000 : 30_000;

/** Call these in tests and hooks only: the files are also loaded to count the tests that get skipped. */
export function fixtures(): Fixtures {
  return JSON.parse(required('VMFORK_LINUX_FIXTURES')) as Fixtures;
}

export function firecrackerPath(): string {
  return required('VMFORK_FIRECRACKER');
}

/** A directory that all files of one run share, and that goes with the run. It may not exist yet. */
export function runDir(): string {
  return required('VMFORK_LINUX_RUN_DIR');
}

function required(name: string): string {
  const value = process.env[name];
  if (!value) throw new Error(`${name} is not set. Run this suite with: npm run test:linux`);
  return value;
}
