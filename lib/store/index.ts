export type { SnapshotInfo } from './database/names.js';
export type { SuspendedVm } from './database/suspended.js';
export type { GcReport } from './gc.js';
export type { Amendment, Ending, NewRecord } from './history-entries.js';
export { defaultStoreDir } from './layout.js';
export {
  type DepthOptions,
  Lineage,
  type LineageRecord,
  type LineageReference,
  type LineageTree,
} from './lineage.js';
export type { Comparison, LineageFilter, MetadataFilter } from './lineage-filter.js';
export { checkLinkedDrive, describeLinkedDrive, type LinkedDrive } from './linked-drives.js';
export type { Manifest } from './manifest.js';
export { checkCompatible, currentOrigin, type Origin, type OriginDifference } from './origin.js';
export type { SnapshotReference } from './parts.js';
export { SavedState, type SavedStateFields } from './saved-state.js';
export { SharedFile } from './shared-file.js';
export { type KeepOptions, Snapshot, toKeepRequest } from './snapshot.js';
export { type Exported, type ExportOptions, type SnapshotDiff, Snapshots } from './snapshots.js';
export { type GcOptions, Store, type StoreOptions, type StoreSize } from './store.js';
export type { Claim } from './suspensions.js';
export type { FirecrackerFiles } from './transfer/firecracker-files.js';
export type { ImportArchiveOptions, ImportFilesOptions, ImportOptions } from './transfer/import.js';
export { checkMetadata, checkName, type Json, type Metadata } from './values.js';
export type { Damage, Verification } from './verify.js';
