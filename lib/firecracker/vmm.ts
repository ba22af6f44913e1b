import type { FirecrackerApi } from './api.js';

export interface VmmExit {
  code?: number;
  signal?: string;
  /** Why we or the kernel ended it, when that is known. */
  error?: Error;
}

/** A file that both we and Firecracker can reach. */
export interface SharedPath {
  ours: string;
  theirs: string;
}

/** A Firecracker process: one of ours, or one that somebody else started. */
export interface Vmm {
  readonly pid: number;
  readonly api: FirecrackerApi;
  readonly exited: Promise<VmmExit>;
  /** Creates an empty file for Firecracker to write, on tmpfs unless `onDisk`. The caller removes it. */
  newFile(name: string, onDisk?: boolean): SharedPath;
  /** Takes over the serial port's output, with what came before. */
  onOutput(receive: ((chunk: Buffer) => void) | undefined): void;
  writeInput(bytes: Uint8Array): Promise<void>;
  /** Resolves once the process has gone and all that it held is freed. */
  kill(): Promise<void>;
  /** Leaves it running. Only a process that somebody else started has this. */
  detach?(): Promise<void>;
}
