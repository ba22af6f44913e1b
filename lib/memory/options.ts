import { tmpdir } from 'node:os';
import { resolve } from 'node:path';
import { checkBoolean, checkInteger, checkText, outOfRange } from '../base/arguments.js';
import type { Handle, NativeGuestOptions, NativeTarget } from '../base/native-types.js';

export const pageBytes = 4096;
const maxFillBytes = 2 ** 21;

export interface ByteRange {
  offset: number;
  length: number;
}

export interface FillOptions {
  /** How much to fill on each fault: a power of two from 4 KiB to 2 MiB. By default it adapts. */
  fillBytes?: number;
  /** Fill ahead what the image's first user went on to need. Default: true. */
  replay?: boolean;
}

/** Where a new layer goes. With neither option it is an unnamed file in the temporary directory. */
export interface LayerTarget {
  /** A new file, which `MemoryImage.open` accepts after the files below it. It is removed if the drain fails. */
  path?: string;
  /** A directory for an unnamed file, which is freed with its last user, also after a crash. */
  dir?: string;
}

export function checkPath(name: string, value: unknown): string {
  return resolve(checkText(name, value));
}

export function checkTarget({ path, dir }: LayerTarget): NativeTarget {
  if (path === undefined) return { dir: checkPath('dir', dir ?? tmpdir()) };
  if (dir !== undefined) throw new TypeError('Give either path or dir, not both.');
  return { path: checkPath('path', path) };
}

export function checkFillOptions({ fillBytes = pageBytes, replay = true }: FillOptions): void {
  checkInteger('fillBytes', fillBytes, pageBytes, maxFillBytes);
  if (!Number.isInteger(Math.log2(fillBytes))) throw outOfRange('fillBytes', 'a power of two', fillBytes);
  checkBoolean('replay', replay);
}

export function checkFill(
  options: FillOptions,
  trail: () => Handle<'trail'>,
): Pick<NativeGuestOptions, 'fillPages' | 'trail'> {
  checkFillOptions(options);
  const { fillBytes = 0, replay = true } = options;
  return { fillPages: fillBytes / pageBytes, trail: replay ? trail() : undefined };
}

export function toRanges(pairs: Float64Array): ByteRange[] {
  return Array.from({ length: pairs.length / 2 }, (_, i) => ({
    offset: pairs[2 * i] as number,
    length: pairs[2 * i + 1] as number,
  }));
}
