import { stat } from 'node:fs/promises';
import { join } from 'node:path';
import { unless } from '../../base/errors.js';
import { MemoryImage } from '../../memory/index.js';
import { diskFile, layerFile } from '../layout.js';
import type { StoredFile } from '../manifest.js';
import { usingReserve } from './reserve.js';
import type { Scratch } from './scratch.js';
import { SharedFile } from './shared-file.js';
import { linkOrClone, Staging } from './staging.js';

/** The immutable layers and disks that manifests name. What it opens stays usable after a blob is removed. */
export class Blobs {
  readonly dir: string;
  readonly scratch: Scratch;

  constructor(dir: string, scratch: Scratch) {
    this.dir = dir;
    this.scratch = scratch;
  }

  pathOf(name: string): string {
    return join(this.dir, name);
  }

  /** Nothing if it is missing. */
  async lengthOf(name: string): Promise<number | undefined> {
    return (await stat(this.pathOf(name)).catch(unless('ENOENT')))?.size;
  }

  /** Stacks layers, oldest first, of which some may be only staged. An image that is all zeros has none. */
  async openLayers(ids: readonly string[], imageBytes: number, staging?: Staging): Promise<MemoryImage> {
    if (ids.length === 0) return MemoryImage.zeros(imageBytes);
    const paths = ids.map(layerFile).map((name) => staging?.pathOf(name) ?? this.pathOf(name));
    return MemoryImage.open(paths, { layersOnly: true });
  }

  async openDisk({ id, checksum }: StoredFile): Promise<SharedFile> {
    await using file = new SharedFile(this.scratch.newPath('disk'), id, checksum);
    await usingReserve(this.dir, () => linkOrClone(this.pathOf(diskFile(id)), file.path));
    return file.clone();
  }

  newStaging(): Promise<Staging> {
    return Staging.create(this.scratch.dir);
  }
}
