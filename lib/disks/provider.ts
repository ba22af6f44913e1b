import { stat } from 'node:fs/promises';
import { checkChoice } from '../base/arguments.js';
import { cloneFile } from '../base/clone-file.js';
import { hasCode, rethrow } from '../base/errors.js';
import { abortable, ended, optional } from '../base/waiting.js';
import { MemoryImage } from '../memory/index.js';
import {
  checkDiskSize,
  copyPathToLayers,
  DiskImage,
  imageBytesFor,
  LayeredSource,
  SharedFile,
} from '../store/index.js';
import { ClonedDrive } from './cloned.js';
import { type Disk, diskInPlace, newDiskPath, sharedDisk, type Writable } from './disk.js';
import type { DriveSpec } from './drive.js';
import type { DiskServer, ServerSettings } from './server.js';

/** A `served` drive is captured in constant time. A `cloned` one is reflinked or copied inside the pause. */
export type DiskMode = 'served' | 'cloned';

let loading: Promise<typeof import('./serving.js')> | undefined;

export function checkDiskMode(mode: unknown): DiskMode | 'auto' {
  return checkChoice('disks', mode, ['auto', 'served', 'cloned']);
}

/** A program whose VMs have no served drive does not load their code. */
function serving(): Promise<typeof import('./serving.js')> {
  loading ??= import('./serving.js');
  return loading;
}

/** Makes the writable drives of one host's VMs, and owns its disk server. */
export class DiskProvider {
  readonly scratchDir: string;
  readonly #mode: DiskMode | 'auto';
  readonly #settings: ServerSettings;
  /** Gives nothing where FUSE is not to be had. */
  #starting: Promise<DiskServer | undefined> | undefined;

  constructor(mode: DiskMode | 'auto', settings: ServerSettings) {
    this.scratchDir = settings.scratchDir;
    this.#mode = mode;
    this.#settings = settings;
  }

  /** A private disk that starts with the image's bytes. */
  async fromImage(drive: DriveSpec, image: DiskImage, signal: AbortSignal): Promise<Disk> {
    const server = await this.#serverFor(drive, signal);
    if (server) return diskOf(drive, await (await serving()).ServedDrive.open(server, image, signal));
    const { path } = await image.file(this.scratchDir, signal);
    return this.#clonedFrom(drive, path, signal, image.nearestLayers);
  }

  /** A file of the store's. One that is still in the bucket is served, so that its VM need not wait for all of it. */
  async readOnly(drive: DriveSpec, file: SharedFile, signal: AbortSignal): Promise<Disk> {
    await using image = LayeredSource.imageOf(file)?.clone();
    const server = image && (await this.#server(signal));
    if (!image || !server) {
      await file.fetch(signal);
      return sharedDisk(drive, file);
    }
    const { MappedImage, ServedDrive } = await serving();
    const standIn =
      drive.kind === 'pmem'
        ? (await MappedImage.of(image, server, signal)).use()
        : await ServedDrive.open(server, image, signal);
    const { shared, free } = sharedDisk(drive, file);
    return { drive, path: standIn.path, shared, standIn, free: () => standIn.close().finally(free) };
  }

  /** A private disk that starts with the file's bytes. */
  async fromFile(drive: DriveSpec, path: string, signal: AbortSignal): Promise<Disk> {
    const size = await sizeOf(path);
    if (!(await this.#serverFor(drive, signal))) return this.#clonedFrom(drive, path, signal);
    await using zeros = MemoryImage.zeros(imageBytesFor(size));
    await using layers = await copyPathToLayers(path, zeros, this.scratchDir, signal);
    await using image = DiskImage.ofLayers(size, layers);
    return await this.fromImage(drive, image, signal);
  }

  /** The user's own file, which the guest writes. */
  async inPlace(drive: DriveSpec, path: string, signal: AbortSignal): Promise<Disk> {
    const size = await sizeOf(path);
    const server = await this.#serverFor(drive, signal);
    const own = await diskInPlace(drive, path);
    try {
      const writable = server
        ? await (await serving()).ServedDrive.mirror(server, path, size, signal)
        : new ClonedDrive(path, this.scratchDir);
      return { ...own, writable, free: () => writable.close().finally(own.free) };
    } catch (error) {
      await own.free?.();
      throw error;
    }
  }

  async close(): Promise<void> {
    await ended(Promise.resolve(this.#starting).then((server) => server?.close()));
  }

  /** A pmem drive is mapped into the guest, whose writes to it no server would see. */
  async #serverFor(drive: DriveSpec, signal: AbortSignal): Promise<DiskServer | undefined> {
    return drive.kind === 'pmem' ? undefined : this.#server(signal);
  }

  async #server(signal: AbortSignal): Promise<DiskServer | undefined> {
    if (this.#mode === 'cloned') return undefined;
    this.#starting ??= optional(this.#start());
    const starting = this.#starting;
    const server = await abortable(starting, signal);
    if (!server?.end) return server;
    if (this.#starting === starting) this.#starting = undefined;
    return this.#server(signal);
  }

  async #start(): Promise<DiskServer | undefined> {
    try {
      return await (await serving()).DiskServer.start(this.#settings);
    } catch (error) {
      if (this.#mode === 'auto' && hasCode(error, 'FUSE_UNAVAILABLE')) return undefined;
      this.#starting = undefined;
      return rethrow(error);
    }
  }

  async #clonedFrom(drive: DriveSpec, from: string, signal: AbortSignal, base?: MemoryImage): Promise<Disk> {
    const file = new SharedFile(newDiskPath(this.scratchDir));
    const writable = new ClonedDrive(file.path, this.scratchDir, base);
    const free = (): Promise<void> => writable.close().finally(() => file.close());
    await cloneFile(from, file.path, signal).catch(async (error) => {
      await free();
      throw error;
    });
    return { ...diskOf(drive, writable), free };
  }
}

function diskOf(drive: DriveSpec, writable: Writable): Disk {
  return { drive, path: writable.path, writable, free: () => writable.close() };
}

async function sizeOf(path: string): Promise<number> {
  return checkDiskSize(path, (await stat(path).catch(rethrow)).size);
}
