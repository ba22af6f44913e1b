export { needsFile, removeEntry } from './blobs/image-cache.js';
export { layersOf } from './blobs/layers.js';
export { SharedFile } from './blobs/shared-file.js';
export { linkOrClone } from './blobs/staging.js';
export type { Comparison, LineageFilter, MetadataFilter } from './catalog/filter.js';
export type { Amendment, Ending, NewRecord } from './catalog/history.js';
export type { LineageRecord, SnapshotInfo, SuspendedVm } from './catalog/records.js';
export type { Difference, SnapshotDiff } from './diff.js';
export {
  checkDiskSize,
  copyPathToLayers,
  copyToLayers,
  DiskImage,
  LayeredSource,
  tidyLayers,
} from './disk-image.js';
export { syncPath } from './file-system.js';
export { imageBytesFor } from './geometry.js';
export { defaultStoreDir, imageCacheDir } from './layout.js';
export { type DepthOptions, Lineage, type LineageReference, type LineageTree } from './lineage.js';
export { checkLinkedDrive, describeLinkedDrive, type LinkedDrive } from './linked-drives.js';
export type { Manifest } from './manifest.js';
export {
  checkCompatible,
  currentOrigin,
  differencesOf,
  type Origin,
  type OriginDifference,
} from './origin.js';
export type { Pushed, PushOptions, PushProgress } from './remote/push-options.js';
export type { Remote, RemoteGcReport, RemoteSnapshot } from './remote/remote.js';
export { SavedState, type SavedStateFields } from './saved-state.js';
export { type KeepOptions, Snapshot, type SnapshotReference, toKeepRequest } from './snapshot.js';
export { type GetSnapshotOptions, Snapshots } from './snapshots.js';
export { type GcOptions, type GcReport, Store, type StoreOptions, type StoreSize } from './store.js';
export type { Claim } from './suspensions.js';
export type { Exported, ExportOptions } from './transfer/export.js';
export type { FirecrackerFiles } from './transfer/firecracker-files.js';
export type { ImportArchiveOptions, ImportFilesOptions, ImportOptions } from './transfer/import.js';
export { checkMetadata, checkName, type Json, type Metadata } from './values.js';
export type { Damage, Verification } from './verify.js';
