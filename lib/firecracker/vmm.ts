import type { FirecrackerApi } from './api.js';
import type { SharedPath } from './shared-path.js';

export interface VmmExit {
  code?: number;
  signal?: string;
  /** Why we or the kernel ended it, when that is known. */
  error?: Error;
}

/** A Firecracker process: one of ours, or one that somebody else started. */
export interface Vmm {
  readonly pid: number;
  readonly api: FirecrackerApi;
  readonly exited: Promise<VmmExit>;
  /** Creates an empty file for Firecracker to write, on tmpfs unless `onDisk`. */
  newFile(name: string, onDisk?: boolean): SharedPath;
  /** Our way to a path of its configuration. */
  resolve(theirs: string): string;
  /** Takes over the serial port's output, with what came before. */
  onOutput(receive: ((chunk: Buffer) => void) | undefined): void;
  writeInput(bytes: Uint8Array): Promise<void>;
  /** Resolves once the process has gone and all that it held is freed. */
  kill(): Promise<void>;
  /** Leaves it running. Only one that somebody else started has this. */
  detach?(): Promise<void>;
}

/** Freeing a large guest's memory takes a while, however short the deadline of a request is. */
export function killTimeoutMs(requestTimeoutMs: number): number {
  return Math.max(requestTimeoutMs, 10_000);
}
