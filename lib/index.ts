export { type ErrorFacts, VmforkError, type VmforkErrorCode } from './base/errors.js';
export type { WaitOptions } from './base/waiting.js';
export type { DriveKind } from './firecracker/api.js';
export type { FirecrackerBinary } from './firecracker/binary.js';
export type { Limits } from './firecracker/cgroups.js';
export {
  type DownloadProgress,
  type Installation,
  type InstallOptions,
  installFirecracker,
} from './firecracker/install.js';
export type { JailerOptions } from './firecracker/jail.js';
export { type CheckHostOptions, checkHost, type HostCheck, type HostCheckName } from './host/checks.js';
export { Host, type HostOptions, type WarmOptions } from './host/host.js';
export type { Vms } from './host/registry.js';
export type { ByteRange, FaultLatency, FillOptions, GuestStats, MemoryMode } from './memory/index.js';
export { type GuestNetwork, guestNetwork, type NetworkOptions } from './network/index.js';
export {
  type Amendment,
  type Comparison,
  type Damage,
  type DepthOptions,
  defaultStoreDir,
  type Ending,
  type Exported,
  type ExportOptions,
  type FirecrackerFiles,
  type GcOptions,
  type GcReport,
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
export type { CaptureOptions, CaptureTimings } from './vm/capture.js';
export type { VmConsole } from './vm/console.js';
export type { DiskClone } from './vm/disks.js';
export type { ChildResult } from './vm/fan-out.js';
export { Fork, type ForkFacts, type ForkTimings } from './vm/fork.js';
export type { LaunchOptions } from './vm/launch.js';
export type { ForkOptions, RestoreOptions } from './vm/options.js';
export type { RunMemory, VmExit } from './vm/run.js';
export type { HostEvents, VmIdentity } from './vm/services.js';
export type { Strategy } from './vm/strategies.js';
export {
  type KillOptions,
  type SnapshotOptions,
  Vm,
  type VmDrive,
  type VmState,
  type VmStats,
} from './vm/vm.js';
