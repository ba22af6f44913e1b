import type { Probe } from 'vmfork/testing';

/** A running guest that one method can fork. */
export interface Subject extends AsyncDisposable {
  readonly pid: number;
  readonly probe: Probe;
  /** Resolves when the method has the Firecracker processes ready that it would have for so many children. */
  prepare(children: number): Promise<void>;
  /** Does what a baseline is given for free before a fork. It is never timed. */
  provide(): Promise<void>;
  /** Resolves when all children run. */
  fork(count: number): Promise<Forked>;
}

export interface Forked {
  children: Subject[];
  pauseMs: number;
  /** The part of the call that a baseline is given for free, which no figure counts. */
  freeMs: number;
  /** Resolves once nothing is left to copy, with the size of the files that hold the children's memory. */
  drained: Promise<number>;
}

/** A way to fork. Closing it ends all its VMs and removes their files. */
export interface Method extends AsyncDisposable {
  /** `makeDisk` puts a writable disk into a directory, and gives its path. */
  boot(memoryMiB: number, makeDisk?: (dir: string) => Promise<string>): Promise<Subject>;
}
