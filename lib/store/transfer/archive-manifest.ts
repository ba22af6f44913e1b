// docs/store-format.md describes an archive's entries.
import type { Hash } from 'node:crypto';
// This entry point loads in a quarter of the time of zod's main one.
import { z } from 'zod/v3';
import { VmforkError } from '../../base/errors.js';
import { checkJson, checkMetadata, checkName, isDriveName, isPlainObject } from '../values.js';

export interface Entry {
  name: string;
  bytes: Buffer;
}

export const archiveFormat = 1;
export const manifestEntry = 'manifest.json';
export const vmstateEntry = 'vmstate';
export const digestEntry = 'sha256';
export const maxManifestBytes = 256 * 1024;
/** Memory and drives travel in pieces of this size, and those that are all zeros are left out. */
export const pieceBytes = 2 ** 20;

export const maxFileBytes = 2 ** 42;
const maxMemoryBytes = 2 ** 40;
export const maxDrives = 64;

export const memoryFolder = 'memory';
export const driveFolder = (name: string): string => `drives/${name}`;
export const pieceEntry = (folder: string, offset: number): string =>
  `${folder}/${String(offset / pieceBytes).padStart(7, '0')}`;

/** Applies one of the checks that the public API makes, so that an archive is held to the same limits. */
function checkedBy<Value>(check: (value: unknown) => Value): z.ZodType<Value, z.ZodTypeDef, unknown> {
  return z.unknown().transform((value, context) => {
    try {
      return check(value);
    } catch (error) {
      context.addIssue({ code: 'custom', message: (error as Error).message, fatal: true });
      return z.NEVER;
    }
  });
}

const text = checkedBy((value) => checkName(value, 'It'));
const size = z.number().int().min(0).max(maxFileBytes);
export const driveName = z.string().refine(isDriveName, 'Expected only letters, digits, "_", "." and "-"');
const drive = z.object({
  name: driveName,
  bytes: size,
  /** Has an import keep it in layers. */
  writable: z.boolean().optional(),
});

/** What an archive and a bucket both say of a snapshot. */
export const describedState = z.object({
  id: text,
  name: text.nullable(),
  metadata: checkedBy((value) => checkMetadata(value, 'It')),
  origin: z.object({ firecracker: text, cpu: text, kernel: text }),
  machine: checkedBy((value) => checkJson(value, 'It')),
  memoryBytes: size.positive().max(maxMemoryBytes).multipleOf(4096),
});

const archiveManifest = describedState.extend({
  vmforkArchive: z.literal(archiveFormat),
  drives: z
    .array(drive)
    .max(maxDrives)
    .refine(
      (drives) => new Set(drives.map(({ name }) => name)).size === drives.length,
      'Expected unique names',
    ),
});

export type ArchiveManifest = z.output<typeof archiveManifest>;
export type ArchiveLabel = Pick<ArchiveManifest, 'name' | 'metadata'>;

export function addToDigest(digest: Hash, { name, bytes }: Entry): void {
  digest.update(`${name}\0${bytes.length}\0`).update(bytes);
}

export function invalidArchive(why: string, cause?: unknown): VmforkError {
  const message = `This is not a whole vmfork archive: ${why.replace(/\.$/, '')}. Export the snapshot again.`;
  return new VmforkError('INVALID_FILE', message, { cause });
}

/** Fields that a later release adds are ignored. */
export function parseManifest(bytes: Buffer): ArchiveManifest {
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

export function checkManifest(manifest: unknown): ArchiveManifest {
  const { data, error } = archiveManifest.safeParse(manifest);
  if (data) return data;
  const issues = error.issues.slice(0, 3).map(({ path, message }) => `${path.join('.')}: ${message}`);
  throw new RangeError(issues.join('; '));
}
