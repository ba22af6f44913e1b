import { checkInteger, wrongType } from '../../base/arguments.js';
import { VmforkError } from '../../base/errors.js';
import { checkOrigin, type Origin } from '../origin.js';
import {
  checkJson,
  checkMetadata,
  checkName,
  isDriveName,
  isPlainObject,
  type Json,
  type Metadata,
} from '../values.js';

/** The first entry of an archive. docs/store-format.md describes the others. */
export interface Manifest {
  vmforkArchive: number;
  id: string;
  name: string | null;
  metadata: Metadata;
  origin: Origin;
  machine: Json;
  memoryBytes: number;
  drives: { name: string; bytes: number }[];
}

export const archiveFormat = 1;
export const manifestEntry = 'manifest.json';
export const vmstateEntry = 'vmstate';
export const digestEntry = 'sha256';
export const maxManifestBytes = 256 * 1024;
/** Memory and drives travel in pieces of this size, and those that are all zeros are left out. */
export const pieceBytes = 2 ** 20;

const maxFileBytes = 2 ** 40;
const maxDrives = 64;

export const memoryFolder = 'memory';
export const driveFolder = (name: string): string => `drives/${name}`;
export const pieceEntry = (folder: string, offset: number): string =>
  `${folder}/${String(offset / pieceBytes).padStart(7, '0')}`;

export function invalidArchive(why: string, cause?: unknown): VmforkError {
  const message = `This is not a whole vmfork archive: ${why.replace(/\.$/, '')}. Export the snapshot again.`;
  return new VmforkError('INVALID_FILE', message, { cause });
}

/** Fields that a later release adds are ignored. */
export function parseManifest(bytes: Buffer): Manifest {
  let manifest: unknown;
  try {
    manifest = JSON.parse(bytes.toString());
  } catch (error) {
    throw invalidArchive('its manifest is not JSON', error);
  }
  if (!isPlainObject(manifest)) throw invalidArchive('its manifest is not an object');
  const format = manifest.vmforkArchive;
  if (Number.isInteger(format) && (format as number) > archiveFormat) {
    const message = `This archive has format ${format}, and this vmfork reads format ${archiveFormat}. Upgrade vmfork.`;
    throw new VmforkError('UNSUPPORTED_VERSION', message, { format });
  }
  try {
    return checkManifest(manifest);
  } catch (error) {
    throw invalidArchive(`in its manifest, ${(error as Error).message}`, error);
  }
}

export function checkManifest(manifest: Partial<Record<keyof Manifest, unknown>>): Manifest {
  const memoryBytes = checkInteger('memoryBytes', manifest.memoryBytes, 4096, maxFileBytes);
  if (memoryBytes % 4096 !== 0) throw wrongType('memoryBytes', 'a whole number of pages', memoryBytes);
  const { firecracker, cpu, kernel } = (manifest.origin ?? {}) as Origin;
  return {
    vmforkArchive: checkInteger('vmforkArchive', manifest.vmforkArchive, 1, archiveFormat),
    id: checkName(manifest.id, 'id'),
    name: manifest.name === null ? null : checkName(manifest.name),
    metadata: checkMetadata(manifest.metadata),
    origin: checkOrigin({ firecracker, cpu, kernel }),
    machine: checkJson(manifest.machine, 'machine'),
    memoryBytes,
    drives: checkDrives(manifest.drives),
  };
}

function checkDrives(drives: unknown): Manifest['drives'] {
  if (!Array.isArray(drives) || drives.length > maxDrives) {
    throw wrongType('drives', `an array of at most ${maxDrives}`, drives);
  }
  const names = new Set<string>();
  return drives.map((drive: unknown) => {
    const { name, bytes } = isPlainObject(drive) ? drive : ({} as Record<string, unknown>);
    if (typeof name !== 'string' || !isDriveName(name) || names.has(name)) {
      throw wrongType("a drive's name", 'unique, and only letters, digits, "_", "." and "-"', name);
    }
    names.add(name);
    return { name, bytes: checkInteger(`the size of ${name}`, bytes, 0, maxFileBytes) };
  });
}
