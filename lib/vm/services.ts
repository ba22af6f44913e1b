import type { Semaphore } from '../base/waiting.js';
import type { Shielding } from '../firecracker/cpu-shield.js';
import type { ProcessPool } from '../firecracker/pool.js';
import type { Abilities } from '../firecracker/proof.js';
import type { Grounds } from '../firecracker/quarters.js';
import type { Metadata, Origin, Snapshot, Store } from '../store/index.js';
import type { Fork } from './fork.js';
import type { Run, VmExit } from './run.js';
import type { Vm } from './vm.js';

export interface VmIdentity {
  /** Need not be unique. A name stands for the latest VM that has it. */
  name?: string;
  /** Goes into the lineage, where it can be updated and filtered on. */
  metadata?: Metadata;
}

/** The events of a `Host`, and their arguments. */
export interface HostEvents {
  /** A VM was booted, forked, restored or attached. */
  start: [vm: Vm];
  pause: [vm: Vm];
  resume: [vm: Vm];
  /** A VM's state was captured. The snapshot belongs to whoever asked for it. */
  checkpoint: [vm: Vm, snapshot: Snapshot];
  /** All children of a fork or restore have started. */
  fork: [fork: Fork];
  rollback: [vm: Vm];
  suspend: [vm: Vm];
  wake: [vm: Vm];
  exit: [vm: Vm, exit: VmExit];
}

/** What a VM needs of its host. */
export interface Services {
  readonly grounds: Grounds;
  readonly store: Store;
  readonly origin: Origin;
  readonly pool: ProcessPool;
  /** Bounds the VMs that start at once. */
  readonly starts: Semaphore;
  readonly shieldParents: Shielding;
  readonly minFreeMiB: number;
  /** Aborted when the host closes. */
  readonly closing: AbortSignal;
  /** Every run that has not ended, which the host ends when it closes. */
  readonly runs: Set<Run>;
  /** The host waits for this work when it closes, after ending the runs. Its failure is typed. */
  track<Value>(work: Promise<Value>): Promise<Value>;
  /** For work that makes something durable, which the host finishes before it ends any run. */
  save<Value>(work: () => Promise<Value>): Promise<Value>;
  abilities(): Promise<Abilities>;
  /** Makes a VM of a run that has just started. */
  adopt(run: Run, identity: VmIdentity): Vm;
  emit<Name extends keyof HostEvents>(name: Name, ...args: HostEvents[Name]): void;
}
