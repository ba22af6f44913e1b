import { checkInteger, checkOptions, checkText, wrongType } from '../../base/arguments.js';
import { attemptAll } from '../../base/diagnostics.js';
import { newId } from '../../base/ids.js';
import type { Blobs } from '../blobs/blobs.js';
import type { Catalog } from '../catalog/catalog.js';
import type { KeepRequest } from '../catalog/records.js';
import { writingIn } from '../file-system.js';
import { checkOrigin, type Origin } from '../origin.js';
import { SavedState } from '../saved-state.js';
import { type KeepOptions, toKeepRequest } from '../snapshot.js';
import { checkMetadata, type Json } from '../values.js';
import { ArchiveSource } from './archive-source.js';
import { readExportedDrives, readMemoryFiles, readVmstateFile } from './firecracker-files.js';

export interface ImportFilesOptions extends KeepOptions {
  vmstate: string;
  /** A Full memory file, or one followed by its Diffs, oldest first. */
  memory: string | readonly string[];
  /** Where the files were made, which they do not say themselves. By default, this host. */
  origin?: Partial<Origin>;
}

export interface ImportArchiveOptions extends KeepOptions {
  /** A path, or a stream of bytes. The tar may be plain or compressed. */
  archive: string | AsyncIterable<Uint8Array>;
  /** Refuses an archive whose memory and drives add up to more. The default is 1 TiB. */
  maxBytes?: number;
}

export type ImportOptions = ImportFilesOptions | ImportArchiveOptions;

/** A state that has been read, and is ready to be kept. */
export interface Imported {
  state: SavedState;
  request: KeepRequest;
  details: Json;
}

const keepKeys = ['name', 'metadata', 'replace', 'signal'] as const;

/** Copies snapshots into the scratch directory. */
export class Importer {
  readonly #catalog: Catalog;
  readonly #blobs: Blobs;
  readonly #origin: Origin | undefined;

  /** `origin` is this host, if it is known. */
  constructor(catalog: Catalog, blobs: Blobs, origin: Origin | undefined) {
    this.#catalog = catalog;
    this.#blobs = blobs;
    this.#origin = origin;
  }

  read(options: ImportOptions, signal: AbortSignal): Promise<Imported> {
    const isArchive = typeof options === 'object' && options !== null && 'archive' in options;
    const reading = isArchive ? this.#readArchive(options, signal) : this.#readFiles(options, signal);
    return reading.catch(writingIn(this.#blobs.dir));
  }

  async #readFiles(options: ImportFilesOptions, signal: AbortSignal): Promise<Imported> {
    checkOptions('options', options, ['vmstate', 'memory', 'origin', ...keepKeys]);
    const request = toKeepRequest(options);
    const vmstatePath = checkText('vmstate', options.vmstate);
    const paths = [options.memory].flat().map((path) => checkText('memory', path));
    if (paths.length === 0) throw wrongType('memory', 'at least one path', options.memory);
    const given = checkOptions('origin', options.origin ?? {}, ['firecracker', 'cpu', 'kernel']);
    const origin = checkOrigin({ ...this.#origin, ...given } as Origin);

    const id = newId('snap');
    await this.#catalog.checkNameFree(id, request, signal);
    const vmstate = await readVmstateFile(vmstatePath);
    await using memory = await readMemoryFiles(paths, this.#blobs.scratch.dir, signal);
    const files = await readExportedDrives(vmstatePath, this.#blobs.scratch.dir);
    const state = new SavedState({ id, memory, vmstate, machine: null, origin, files, linked: {} });
    await attemptAll(
      'closing a disk',
      Object.values(files).map((file) => file.close()),
    );
    return { state, request, details: { imported: 'firecracker' } };
  }

  async #readArchive(options: ImportArchiveOptions, signal: AbortSignal): Promise<Imported> {
    checkOptions('options', options, ['archive', 'maxBytes', ...keepKeys]);
    const request = toKeepRequest(options);
    const maxBytes = checkInteger('maxBytes', options.maxBytes ?? 2 ** 40, 0, Number.MAX_SAFE_INTEGER);
    const { archive } = options;
    if (typeof archive === 'string') checkText('archive', archive);
    else if (typeof archive?.[Symbol.asyncIterator] !== 'function') {
      throw wrongType('archive', 'a path or a readable stream', archive);
    }
    using source = new ArchiveSource(archive);

    // A new id, because an id must always mean the same bytes, whatever an archive claims.
    const id = newId('snap');
    const { readArchive } = await import('./read-archive.js');
    const { state, sourceId } = await readArchive(source, {
      id,
      scratch: this.#blobs.scratch,
      maxBytes,
      signal,
      onManifest: (manifest) => {
        request.name ??= manifest.name ?? undefined;
        request.metadata = checkMetadata({ ...manifest.metadata, ...request.metadata });
        return this.#catalog.checkNameFree(id, request, signal);
      },
    });
    return { state, request, details: { imported: 'archive', sourceId } };
  }
}
