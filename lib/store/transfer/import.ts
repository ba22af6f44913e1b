import { checkInteger, checkOptions, checkText, wrongType } from '../../base/arguments.js';
import { newId } from '../../base/ids.js';
import type { KeepRequest } from '../database/names.js';
import { checkOrigin, type Origin } from '../origin.js';
import type { StoreParts } from '../parts.js';
import { SavedState } from '../saved-state.js';
import { type KeepOptions, toKeepRequest } from '../snapshot.js';
import { checkMetadata, type Json } from '../values.js';
import { readExportedDrives, readMemoryFiles, readVmstateFile } from './firecracker-files.js';
import type { Manifest } from './manifest.js';
import { readArchive } from './read-archive.js';

export interface ImportFilesOptions extends KeepOptions {
  vmstate: string;
  /** A Full memory file, or one followed by its Diffs, oldest first. */
  memory: string | readonly string[];
  /** Where the files were made, which they do not say themselves. By default, this host. */
  origin?: Partial<Origin>;
}

export interface ImportArchiveOptions extends KeepOptions {
  /** A path, or a stream of bytes. */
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

export function readImport(
  parts: StoreParts,
  options: ImportOptions,
  signal: AbortSignal,
): Promise<Imported> {
  const isArchive = typeof options === 'object' && options !== null && 'archive' in options;
  return isArchive ? fromArchive(parts, options, signal) : fromFiles(parts, options, signal);
}

async function fromFiles(
  parts: StoreParts,
  options: ImportFilesOptions,
  signal: AbortSignal,
): Promise<Imported> {
  checkOptions('options', options, ['vmstate', 'memory', 'origin', ...keepKeys]);
  const request = toKeepRequest(options);
  const vmstatePath = checkText('vmstate', options.vmstate);
  const paths = [options.memory].flat().map((path) => checkText('memory', path));
  if (paths.length === 0) throw wrongType('memory', 'at least one path', options.memory);
  const given = checkOptions('origin', options.origin ?? {}, ['firecracker', 'cpu', 'kernel']);
  const origin = checkOrigin({ ...parts.origin, ...given } as Origin);

  const id = newId('snap');
  await checkNameFree(parts, request, id);
  const vmstate = await readVmstateFile(vmstatePath);
  const memory = await readMemoryFiles(paths, parts.scratchDir, signal);
  const files = await readExportedDrives(vmstatePath, parts.scratchDir).catch(async (error) => {
    await memory.close();
    throw error;
  });
  const state = new SavedState({ id, memory, vmstate, machine: null, origin, files, linked: {} });
  await Promise.all([memory, ...Object.values(files)].map((each) => each.close()));
  return { state, request, details: { imported: 'firecracker' } };
}

async function fromArchive(
  parts: StoreParts,
  options: ImportArchiveOptions,
  signal: AbortSignal,
): Promise<Imported> {
  checkOptions('options', options, ['archive', 'maxBytes', ...keepKeys]);
  const request = toKeepRequest(options);
  const maxBytes = checkInteger('maxBytes', options.maxBytes ?? 2 ** 40, 0, Number.MAX_SAFE_INTEGER);
  const { archive } = options;
  if (typeof archive === 'string') checkText('archive', archive);
  else if (typeof archive?.[Symbol.asyncIterator] !== 'function') {
    throw wrongType('archive', 'a path or a readable stream', archive);
  }

  // A new id, because an id must always mean the same bytes, whatever an archive claims.
  const id = newId('snap');
  const onManifest = (manifest: Manifest): Promise<void> => {
    request.name ??= manifest.name ?? undefined;
    request.metadata = checkMetadata({ ...manifest.metadata, ...request.metadata });
    return checkNameFree(parts, request, id);
  };
  const { manifest, ...content } = await readArchive(archive, {
    scratchDir: parts.scratchDir,
    maxBytes,
    onManifest,
    signal,
  });
  const state = new SavedState({
    id,
    ...content,
    machine: manifest.machine,
    origin: manifest.origin,
    linked: {},
  });
  await Promise.all([content.memory, ...Object.values(content.files)].map((each) => each.close()));
  return { state, request, details: { imported: 'archive', sourceId: manifest.id } };
}

async function checkNameFree(
  { database }: StoreParts,
  { name, replace }: KeepRequest,
  id: string,
): Promise<void> {
  if (name !== undefined) await database.callNow('checkNameFree', name, id, replace);
}
