import { stat } from 'node:fs/promises';
import { join } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import { hasCode } from '../base/errors.js';
import { abortable } from '../base/waiting.js';
import type { ByteRange } from '../memory/index.js';
import type { StoredState } from './database/states.js';
import { unlessMissing } from './file-system.js';
import { diskFile, layerFile } from './layout.js';
import { checkLinkedDrive } from './linked-drives.js';
import { noSuchSnapshot } from './open-states.js';
import type { StoreParts } from './parts.js';
import { openStack, withImage, withLayers } from './stacks.js';

export interface Damage {
  part: 'layer' | 'vmstate' | 'disk' | 'drive';
  path: string;
  message: string;
  /** The guest memory that a layer's bad pages belong to. Empty if the whole file is affected. */
  ranges: ByteRange[];
}

export interface Verification {
  ok: boolean;
  damage: Damage[];
}

/** Reads a kept snapshot's files afresh, whatever this process has open. */
export async function verifySnapshot(
  parts: StoreParts,
  reference: string,
  signal: AbortSignal,
): Promise<Verification> {
  const read = async (): Promise<StoredState> => {
    const found = await parts.database.call('findSnapshot', reference);
    const record = found && (await parts.database.call('readState', found.id));
    if (!record) throw noSuchSnapshot(reference);
    return record;
  };
  for (let record = await read(); ; ) {
    // It has no checksums, and can be made again from what has.
    await parts.flatFiles.forget([record.id]);
    const damage = await findDamage(parts.dir, record, signal);
    if (damage.length === 0) return { ok: true, damage };
    // A file that is missing may only have been compacted or replaced meanwhile.
    const latest = await read();
    if (latest.id === record.id && isDeepStrictEqual(latest.layers, record.layers))
      return { ok: false, damage };
    record = latest;
  }
}

async function findDamage(dir: string, record: StoredState, signal: AbortSignal): Promise<Damage[]> {
  const damage: Damage[] = [];
  const add = (part: Damage['part'], path: string, message: string, ranges: ByteRange[] = []): void =>
    void damage.push({ part, path, message, ranges });
  const report =
    (part: Damage['part'], path: string) =>
    (error: unknown): void => {
      const isDamage = hasCode(
        error,
        'LAYER_DAMAGED',
        'INVALID_FILE',
        'FILE_NOT_FOUND',
        'UNSUPPORTED_VERSION',
        'DRIVE_CHANGED',
      );
      if (!isDamage) throw error;
      add(part, path, (error as Error).message);
    };

  if (!record.isVmstateIntact)
    add('vmstate', join(dir, 'records', 'store.db'), 'The vmstate fails its checksum.');
  for (const { id } of record.layers) {
    const path = join(dir, layerFile(id));
    const checking = withImage(openStack(dir, [id], record.memoryBytes), (image) =>
      withLayers(image, async ([layer]) => (layer?.id === id ? layer.findDamage() : undefined)),
    );
    await abortable(checking, signal).then(
      (ranges) => {
        if (!ranges) add('layer', path, `${path} was replaced by another layer.`);
        else if (ranges.length > 0)
          add('layer', path, `${path} has pages that fail their checksums.`, ranges);
      },
      report('layer', path),
    );
  }
  for (const { id, name } of record.disks) {
    const path = join(dir, diskFile(id));
    const size = (await stat(path).catch(unlessMissing))?.size;
    const expected = record.lengths.get(diskFile(id));
    if (size === undefined) add('disk', path, `The disk ${name} is missing.`);
    else if (size !== expected)
      add('disk', path, `The disk ${name} has ${size} bytes instead of ${expected}.`);
  }
  for (const drive of record.linked) await checkLinkedDrive(drive).catch(report('drive', drive.path));
  return damage;
}
