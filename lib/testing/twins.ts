// The probe's arithmetic (native/testing/probe/pattern.cpp), for models that keep a guest's arena in a plain array.
// In each function, `bytes` stands for the part of the arena that starts at `arenaOffset`.
import { checkOptions, wrongType } from '../base/arguments.js';
import {
  checkBytes,
  checkSeed,
  checkStride,
  checkTouchPlan,
  pageBytes,
  type TouchPlan,
  touchKeys,
} from './ranges.js';

const golden = 0x9e3779b1 | 0;

/** Does to `bytes` what `Probe.fill` does to the same range. */
export function fillPattern(bytes: Uint8Array, arenaOffset: number, seed: number, stride = 1): void {
  const view = viewOf(bytes, arenaOffset);
  checkSeed(seed);
  const skipped = (checkStride(stride) - 1) * pageBytes;
  for (let start = 0; start < bytes.length; ) {
    const end = endOfPage(bytes, arenaOffset, start);
    if (seed === 0) bytes.fill(0, start, end);
    else fillSpan(view, start, end, positionOf(arenaOffset + start), keyOf(arenaOffset + start, seed));
    start = end + skipped;
  }
}

/** Does to `bytes` what `Probe.touch` does with the same plan. The range defaults to all of `bytes`. */
export function touchPattern(bytes: Uint8Array, arenaOffset: number, plan: TouchPlan): void {
  const view = viewOf(bytes, arenaOffset);
  checkBytes('arenaOffset', arenaOffset, pageBytes);
  const checked = checkTouchPlan(checkOptions('plan', plan, touchKeys));
  const { offset = arenaOffset, stride, shuffleSeed, pages = Infinity } = checked;
  const { length = arenaOffset + bytes.length - offset } = checked;
  if (!checked.write) return;
  const count = Math.ceil(length / pageBytes / stride);
  for (let visit = 0; visit < Math.min(count, pages); visit++) {
    const index = shuffleSeed === undefined ? visit : shuffled(visit, count, shuffleSeed);
    const at = offset + index * stride * pageBytes - arenaOffset;
    if (at >= 0 && at < bytes.length) view.setInt32(at, view.getInt32(at, true) + golden, true);
  }
}

/** What `Probe.checksum` gives for a range that holds `bytes`. */
export function checksumOf(bytes: Uint8Array, arenaOffset: number): string {
  const view = viewOf(bytes, arenaOffset);
  const totals = { sum: 0, parity: 0 };
  for (let start = 0; start < bytes.length; ) {
    const end = endOfPage(bytes, arenaOffset, start);
    checksumSpan(
      view,
      start,
      end,
      (positionOf(arenaOffset + start) + keyOf(arenaOffset + start, 1)) | 0,
      totals,
    );
    start = end;
  }
  return formatChecksum([totals.sum, totals.parity]);
}

export function formatChecksum(words: readonly number[]): string {
  return words.map((word) => (word >>> 0).toString(16).padStart(8, '0')).join('');
}

function fillSpan(view: DataView, start: number, end: number, position: number, key: number): void {
  for (let at = start; at < end; at += 4, position = (position + golden) | 0) {
    view.setInt32(at, mix(position ^ key), true);
  }
}

function checksumSpan(
  view: DataView,
  start: number,
  end: number,
  position: number,
  totals: { sum: number; parity: number },
): void {
  let sum = totals.sum | 0;
  let parity = totals.parity | 0;
  for (let at = start; at < end; at += 4, position = (position + golden) | 0) {
    const mixed = mix((view.getInt32(at, true) + position) | 0);
    sum = (sum + mixed) | 0;
    parity ^= mixed;
  }
  totals.sum = sum;
  totals.parity = parity;
}

function viewOf(bytes: Uint8Array, arenaOffset: number): DataView {
  if (!(bytes instanceof Uint8Array)) throw wrongType('bytes', 'a Uint8Array', bytes);
  checkBytes('bytes.length', bytes.length, 8);
  checkBytes('arenaOffset', arenaOffset, 8);
  return new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
}

function endOfPage(bytes: Uint8Array, arenaOffset: number, start: number): number {
  return Math.min(bytes.length, start + pageBytes - ((arenaOffset + start) % pageBytes));
}

function mix(value: number): number {
  const first = Math.imul(value ^ (value >>> 16), 0x85ebca6b);
  const second = Math.imul(first ^ (first >>> 13), 0xc2b2ae35);
  return second ^ (second >>> 16);
}

function positionOf(offset: number): number {
  return Math.imul(offset / 4, golden);
}

function keyOf(offset: number, seed: number): number {
  return mix((seed + Math.imul(Math.floor(offset / 2 ** 34), golden)) | 0);
}

function shuffled(visit: number, count: number, seed: number): number {
  const bits = 32 - Math.clz32(count);
  let index = visit;
  do {
    for (let round = 1; round <= 3; round++) {
      index = (Math.imul(index, golden) + mix((seed + Math.imul(round, golden)) | 0)) & (2 ** bits - 1);
      index ^= index >>> ((bits + 1) >> 1);
    }
  } while (index >= count);
  return index;
}
