import type { WaitOptions } from '../base/waiting.js';
import type { GuestStats } from '../memory/index.js';
import type { KeepOptions } from '../store/index.js';
import type { CaptureOptions } from './capture.js';
import type { RunMemory } from './run.js';

export type VmState = 'running' | 'paused' | 'suspended' | 'exited';

/** The counters are those of the latest run, and stay 0 unless its memory is lazy. */
export interface VmStats extends GuestStats {
  memory: RunMemory;
  /** Why a fork would have to copy inside the pause, if so. */
  whyNotLive: string | undefined;
}

export interface VmDrive {
  id: string;
  /** The file on the host, which changes with each run. */
  path: string;
  readOnly: boolean;
}

export interface SnapshotOptions extends KeepOptions, CaptureOptions {}

export interface KillOptions extends WaitOptions {
  /** Does not wait for drains. Children and snapshots that still depend on this VM then fail. */
  force?: boolean;
}

/** @internal For a layer that keeps connections into the guest. */
export interface VmObserver {
  /** Around anything that drops the guest's vsock connections. */
  interrupting?(): void;
  interrupted?(): void;
  /** The process that it talked to is being left: for a rollback, a suspension or the end. */
  leaving?(reason: 'rolled-back' | 'suspended' | 'exited'): void;
}
