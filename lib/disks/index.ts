export { type DiskClone, DiskClones } from './clones.js';
export { copiedDisk, type Disk, diskInPlace, linkedDisk } from './disk.js';
export { Disks } from './disks.js';
export { checkDriveId, type DriveSpec, fileNameOf } from './drive.js';
