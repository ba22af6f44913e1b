export type { ErrorMessage, TimingMessage } from './base/diagnostics.js';
export { type ErrorFacts, VmforkError, type VmforkErrorCode } from './base/errors.js';
export type { BudgetUsage } from './base/native-types.js';
export type { WaitOptions } from './base/waiting.js';
export type { DiskClone, DiskMode } from './disks/index.js';
export type { FirecrackerBinary } from './firecracker/binary.js';
export type { Limits } from './firecracker/cgroups.js';
export type { DriveKind } from './firecracker/config.js';
export type { DownloadProgress } from './firecracker/download.js';
export type { Installation, InstallOptions } from './firecracker/install.js';
export type { InstallKernelOptions, KernelInstallation } from './firecracker/install-kernel.js';
export type { JailerOptions } from './firecracker/jail.js';
export type { PoolStats } from './firecracker/pool.js';
export type { CheckHostOptions, HostCheck, HostCheckName } from './host/checks.js';
export { Host, type HostOptions, type WarmOptions } from './host/host.js';
export { checkHost, installFirecracker, installKernel } from './host/machine-setup.js';
export type { Vms } from './host/registry.js';
export type { HostStats, VmUsage } from './host/stats.js';
export type {
  BudgetStats,
  ByteRange,
  FaultLatency,
  FillOptions,
  GuestStats,
  MemoryMode,
} from './memory/index.js';
export { type GuestNetwork, guestNetwork, type NetworkOptions } from './network/index.js';
export type { RemoteCredentials, RemoteOptions } from './remote/options.js';
export {
  type Amendment,
  type Comparison,
  type Damage,
  type DepthOptions,
  type Difference,
  defaultStoreDir,
  type Ending,
  type Exported,
  type ExportOptions,
  type FirecrackerFiles,
  type GcOptions,
  type GcReport,
  type GetSnapshotOptions,
  type ImportArchiveOptions,
  type ImportFilesOptions,
  type ImportOptions,
  type Json,
  type KeepOptions,
  Lineage,
  type LineageFilter,
  type LineageRecord,
  type LineageReference,
  type LineageTree,
  type Metadata,
  type MetadataFilter,
  type NewRecord,
  type Origin,
  type OriginDifference,
  type Pushed,
  type PushOptions,
  type PushProgress,
  type Remote,
  type RemoteGcReport,
  type RemoteSnapshot,
  Snapshot,
  type SnapshotDiff,
  type SnapshotInfo,
  type SnapshotReference,
  Snapshots,
  Store,
  type StoreOptions,
  type StoreSize,
  type SuspendedVm,
  type Verification,
} from './store/index.js';
export type { AttachOptions } from './vm/attach.js';
export type { BootOptions, DriveOptions } from './vm/boot.js';
export type { CaptureOptions, CaptureTimings } from './vm/capture/capture.js';
export type { DrainStats } from './vm/capture/drains.js';
export type { Strategy } from './vm/capture/trackers.js';
export type { VmConsole } from './vm/console.js';
export type { VmEnvironment } from './vm/environment.js';
export type { ForkFacts, ForkTimings, Siblings } from './vm/fork.js';
export type { ChildOptions, ForkOptions, RestoreOptions, VmIdentity } from './vm/options.js';
export type { LaunchOptions } from './vm/restore/memory-choice.js';
export type { VmExit } from './vm/run.js';
export {
  type ChildResult,
  Fork,
  type HostEvents,
  type KillOptions,
  type RunMemory,
  type SnapshotOptions,
  Vm,
  type VmDrive,
  type VmState,
  type VmStats,
} from './vm/vm.js';
