import { isAbsolute } from 'node:path';
import { wrongType } from '../base/arguments.js';
import type { DriveKind } from '../firecracker/config.js';

/** A drive as a snapshot describes it. */
export interface DriveSpec {
  id: string;
  kind: DriveKind;
  readOnly: boolean;
  /** The path in a vmstate that somebody else made, which is not yet `fileNameOf` the drive. */
  recordedAs?: string;
}

export function checkDriveId(id: unknown): string {
  if (typeof id === 'string' && /^\w{1,48}$/.test(id)) return id;
  throw wrongType("A drive's id", 'up to 48 letters, digits and underscores', id);
}

/** The relative name under which Firecracker opens the drive. */
export function fileNameOf({ id, kind }: Pick<DriveSpec, 'id' | 'kind'>): string {
  return `${kind === 'pmem' ? 'pmem' : 'drive'}-${id}`;
}

/** Outside a jail, an absolute path in a vmstate cannot be made to lead anywhere else. */
export function namesOf(drive: DriveSpec, jailed: boolean): string[] {
  const { recordedAs } = drive;
  return recordedAs && (jailed || !isAbsolute(recordedAs))
    ? [fileNameOf(drive), recordedAs]
    : [fileNameOf(drive)];
}
