export { DiskCaptures, type DiskClone } from './captures.js';
export { ClonedDrive } from './cloned.js';
export { copiedDisk, type Disk, diskInPlace, linkedDisk, sharedDisk } from './disk.js';
export { Disks } from './disks.js';
export { checkDriveId, type DriveSpec, fileNameOf } from './drive.js';
export { checkDiskMode, type DiskMode, DiskProvider } from './provider.js';
