import { hasCode } from '../base/errors.js';
import type { ByteRange } from '../memory/index.js';
import type { Blobs } from './blobs/blobs.js';
import { readChecksum } from './blobs/file-checksums.js';
import type { FlatFiles } from './blobs/flat-files.js';
import { idsOf, layersOf } from './blobs/layers.js';
import type { Catalog } from './catalog/catalog.js';
import type { StateEntry } from './catalog/records.js';
import { imageBytesFor } from './geometry.js';
import { databaseFile, diskFile, layerFile } from './layout.js';
import { checkLinkedDrive } from './linked-drives.js';
import { hasSameLayers, type StoredManifest } from './manifest.js';
import { noSuchSnapshot } from './open-states.js';

export interface Damage {
  part: 'layer' | 'vmstate' | 'disk' | 'drive' | 'flat';
  path: string;
  message: string;
  /** The guest memory, or the part of a disk, that the bad pages belong to. Empty if the whole file is affected. */
  ranges: ByteRange[];
}

export interface Verification {
  ok: boolean;
  damage: Damage[];
}

type Finding = (Pick<Damage, 'message'> & Partial<Damage>) | undefined;

const damageCodes = [
  'LAYER_DAMAGED',
  'INVALID_FILE',
  'FILE_NOT_FOUND',
  'UNSUPPORTED_VERSION',
  'DRIVE_CHANGED',
];

/** Reads a kept snapshot's files afresh, whatever this process has open. */
export class Verifier {
  readonly #catalog: Catalog;
  readonly #blobs: Blobs;
  readonly #flatFiles: FlatFiles;

  constructor(catalog: Catalog, blobs: Blobs, flatFiles: FlatFiles) {
    this.#catalog = catalog;
    this.#blobs = blobs;
    this.#flatFiles = flatFiles;
  }

  async verify(reference: string, signal: AbortSignal): Promise<Verification> {
    for (let entry = await this.#read(reference, signal); ; ) {
      const { manifest } = entry;
      const damage = await this.#findDamage(entry, signal);
      if (damage.length === 0) return { ok: true, damage };
      // A file that is missing may only have been compacted or replaced meanwhile.
      entry = await this.#read(reference, signal);
      if (entry.manifest.id === manifest.id && hasSameLayers(entry.manifest, manifest))
        return { ok: false, damage };
    }
  }

  async #read(reference: string, signal: AbortSignal): Promise<StateEntry> {
    const found = await this.#catalog.findSnapshot(reference, signal);
    const entry = found && (await this.#catalog.readState(found.id, signal));
    if (!entry) throw noSuchSnapshot(reference);
    return entry;
  }

  async #findDamage(
    { manifest, isVmstateIntact, lengths }: StateEntry,
    signal: AbortSignal,
  ): Promise<Damage[]> {
    const damage: Damage[] = [];
    const inspect = async (
      part: Damage['part'],
      path: string,
      find: () => Promise<Finding>,
    ): Promise<void> => {
      const finding = await find().catch((error: unknown): Finding => {
        if (!hasCode(error, ...damageCodes)) throw error;
        return { message: (error as Error).message };
      });
      if (finding) damage.push({ part, path, ranges: [], ...finding });
    };

    for (const { id } of manifest.layers) {
      const path = this.#blobs.pathOf(layerFile(id));
      await inspect('layer', path, () => this.#inspectLayer(id, path, manifest.memoryBytes, signal));
    }
    // Without sound layers there is nothing to compare a flat file with.
    if (damage.length > 0) await this.#flatFiles.forget([manifest.id]);
    else await inspect('flat', this.#blobs.pathOf('flat'), () => this.#inspectFlatFile(manifest, signal));
    if (!isVmstateIntact) {
      const path = this.#blobs.pathOf(databaseFile);
      damage.push({ part: 'vmstate', path, message: 'The vmstate fails its checksum.', ranges: [] });
    }
    for (const { name, bytes, layers } of manifest.stacks) {
      for (const { id } of layers) {
        const path = this.#blobs.pathOf(layerFile(id));
        await inspect('disk', path, async () => {
          const finding = await this.#inspectLayer(id, path, imageBytesFor(bytes), signal);
          return finding && { ...finding, message: `The disk ${name} is damaged. ${finding.message}` };
        });
      }
    }
    for (const { id, name, checksum } of manifest.disks) {
      const blob = diskFile(id);
      await inspect('disk', this.#blobs.pathOf(blob), async () => {
        const [length, expected] = [await this.#blobs.lengthOf(blob), lengths.get(blob)];
        if (length === expected) {
          const isSound =
            checksum === undefined || checksum === (await readChecksum(this.#blobs.pathOf(blob), signal));
          return isSound ? undefined : { message: `The disk ${name} fails its checksum.` };
        }
        const fault = length === undefined ? 'is missing' : `has ${length} bytes instead of ${expected}`;
        return { message: `The disk ${name} ${fault}.` };
      });
    }
    for (const drive of Object.values(manifest.linked))
      await inspect('drive', drive.path, () => checkLinkedDrive(drive).then(() => undefined));
    return damage;
  }

  async #inspectLayer(id: string, path: string, imageBytes: number, signal: AbortSignal): Promise<Finding> {
    await using image = await this.#blobs.openLayers([id], imageBytes);
    await using layers = await layersOf(image, signal);
    const [layer] = layers;
    if (layer?.id !== id) return { message: `${path} was replaced by another layer.` };
    const ranges = await layer.findDamage({ signal });
    return ranges.length > 0
      ? { message: `${path} has pages that fail their checksums.`, ranges }
      : undefined;
  }

  async #inspectFlatFile({ id, layers, memoryBytes }: StoredManifest, signal: AbortSignal): Promise<Finding> {
    await using memory = await this.#blobs.openLayers(idsOf(layers), memoryBytes);
    return await this.#flatFiles.verify(id, memory, signal);
  }
}
