import type { Probe } from 'vmfork/testing';

/** A running guest that one method can fork. */
export interface Subject extends AsyncDisposable {
  readonly pid: number;
  readonly probe: Probe;
  /** Does what the method allows beforehand, and starts that many Firecracker processes. It is not timed. */
  prepare(processes: number): Promise<void>;
  /** Calls back with each child as soon as it runs. */
  fork(count: number, started: (child: Subject) => void): Promise<Forked>;
}

export interface Forked {
  pauseMs: number;
  /** Resolves, with the bytes that were written to files, once nothing is left to copy. */
  drained: Promise<number>;
}

/** A way to fork. Closing it ends all its VMs and removes their files. */
export interface Method extends AsyncDisposable {
  boot(memoryMiB: number): Promise<Subject>;
}
