import { checkBoolean, checkChoice, checkInteger, outOfRange } from '../base/arguments.js';

export const pageBytes = 4096;
const mibBytes = 2 ** 20;
const maxBytes = 2 ** 40;
const maxPages = maxBytes / pageBytes;

/** Part of the arena, in MiB or in bytes. It starts at 0 and runs to the end unless it says otherwise. */
export interface ArenaRange {
  offsetMiB?: number;
  mib?: number;
  offset?: number;
  length?: number;
}

export interface TouchPlan extends ArenaRange {
  /** Change each page instead of reading it. */
  write?: boolean;
  order?: 'sequential' | 'random';
  /** Visit only every n-th page. */
  stride?: number;
  /** Stop after this many pages. */
  pages?: number;
  /** Chooses the random order. */
  seed?: number;
}

export interface ByteRange {
  offset: number | undefined;
  length: number | undefined;
}

export interface CheckedTouchPlan extends ByteRange {
  write: boolean;
  stride: number;
  pages: number | undefined;
  shuffleSeed: number | undefined;
}

export const rangeKeys = ['offsetMiB', 'mib', 'offset', 'length'] as const;
export const touchKeys = [...rangeKeys, 'write', 'order', 'stride', 'pages', 'seed'] as const;

export function checkBytes(name: string, value: unknown, alignment: number): number {
  const bytes = checkInteger(name, value, 0, maxBytes);
  if (bytes % alignment !== 0) throw outOfRange(name, `a multiple of ${alignment}`, value);
  return bytes;
}

export function checkSeed(seed: unknown): number {
  return checkInteger('seed', seed, 0, 2 ** 32 - 1);
}

export function checkStride(stride: unknown = 1): number {
  return checkInteger('stride', stride, 1, maxPages);
}

export function checkRange(range: ArenaRange, alignment: number): ByteRange {
  const either = (inMiB: keyof ArenaRange, inBytes: keyof ArenaRange): number | undefined => {
    if (range[inMiB] === undefined) {
      return range[inBytes] === undefined ? undefined : checkBytes(inBytes, range[inBytes], alignment);
    }
    if (range[inBytes] !== undefined) throw new TypeError(`Give ${inMiB} or ${inBytes}, not both.`);
    return checkInteger(inMiB, range[inMiB], 0, maxBytes / mibBytes) * mibBytes;
  };
  return { offset: either('offsetMiB', 'offset'), length: either('mib', 'length') };
}

export function checkTouchPlan(plan: TouchPlan): CheckedTouchPlan {
  const { write = false, order = 'sequential', stride, pages, seed = 0 } = plan;
  const isRandom = checkChoice('order', order, ['sequential', 'random']) === 'random';
  checkSeed(seed);
  return {
    ...checkRange(plan, pageBytes),
    write: checkBoolean('write', write),
    stride: checkStride(stride),
    pages: pages === undefined ? undefined : checkInteger('pages', pages, 0, maxPages),
    shuffleSeed: isRandom ? seed : undefined,
  };
}
