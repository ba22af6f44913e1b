import { resolve } from 'node:path';
import type { Writable } from 'node:stream';
import { checkChoice, checkText, wrongType } from '../../base/arguments.js';
import type { WaitOptions } from '../../base/waiting.js';
import { writingIn } from '../file-system.js';
import { checkLinkedDrives } from '../linked-drives.js';
import type { SavedState } from '../saved-state.js';
import type { Metadata } from '../values.js';
import { type FirecrackerFiles, writeFirecrackerFiles } from './firecracker-files.js';

export interface ExportOptions extends WaitOptions {
  /** By default an archive for a stream or a path that ends in .tar.gz or .tgz, and otherwise a directory. */
  format?: 'firecracker' | 'archive';
}

export type Exported = ({ format: 'firecracker' } & FirecrackerFiles) | { format: 'archive' };

/** A destination that has been checked. */
export type Destination =
  { format: 'firecracker'; to: string } | { format: 'archive'; to: string | Writable };

export function checkDestination(destination: string | Writable, options: ExportOptions): Destination {
  const to = typeof destination === 'string' ? resolve(checkText('destination', destination)) : destination;
  const isPath = typeof to === 'string';
  if (!isPath && typeof to?.write !== 'function') throw wrongType('destination', 'a path or a Writable', to);
  const usual = isPath && !/\.(tar\.gz|tgz)$/.test(to) ? 'firecracker' : 'archive';
  const format = checkChoice('format', options.format ?? usual, ['firecracker', 'archive']);
  if (isPath) return { format, to };
  if (format === 'firecracker') throw wrongType('destination', "a path for Firecracker's files", to);
  return { format, to };
}

export async function writeExport(
  state: SavedState,
  label: { name: string | null; metadata: Metadata },
  { format, to }: Destination,
  signal: AbortSignal,
): Promise<Exported> {
  await state.fetchFiles(signal);
  await state.checkPlainDrives(signal);
  try {
    if (format === 'firecracker') return { format, ...(await writeFirecrackerFiles(state, to, signal)) };
    const { writeArchive } = await import('./write-archive.js');
    await writeArchive(state, label, to, signal);
    return { format };
  } catch (error) {
    // A drive that goes or shrinks while it is copied fails in many ways.
    await checkLinkedDrives(state.linked);
    if (typeof to === 'string') writingIn(to)(error);
    throw error;
  }
}
