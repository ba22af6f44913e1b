// That the twins equal the guest is in test/contract/probe.test.ts.
import { deflateSync } from 'node:zlib';
import fc from 'fast-check';
import { expect, test } from 'vitest';
import { checksumOf, fillPattern, touchPattern } from 'vmfork/testing';

const page = 4096;

function filled(length, offset, seed) {
  const bytes = Buffer.alloc(length);
  fillPattern(bytes, offset, seed);
  return bytes;
}

test('a fill does not compress, and depends on the seed and on the whole offset', () => {
  const bytes = filled(16 * page, 0, 1);
  expect(deflateSync(bytes).length).toBeGreaterThan(bytes.length);
  expect(filled(page, page, 1)).toEqual(bytes.subarray(page, 2 * page));
  const others = [filled(8, 0, 1), filled(8, 0, 2), filled(8, page, 1), filled(8, 2 ** 34, 1)];
  expect(new Set(others.map((other) => other.toString('hex'))).size).toBe(4);
});

test('a checksum changes with any one bit, and when two pages swap', () => {
  const bytes = filled(2 * page, 0, 1);
  const original = checksumOf(bytes, 0);
  const flipChanges = (bit) => {
    const changed = Buffer.from(bytes);
    changed[bit >> 3] ^= 1 << (bit & 7);
    return checksumOf(changed, 0) !== original;
  };
  fc.assert(fc.property(fc.nat(bytes.length * 8 - 1), flipChanges), { seed: 1 });
  expect(checksumOf(Buffer.concat([bytes.subarray(page), bytes.subarray(0, page)]), 0)).not.toBe(original);
});

test('a random order visits each page once', () => {
  const visitsAll = (pages, seed) => {
    const [inOrder, shuffled] = [Buffer.alloc(pages * page), Buffer.alloc(pages * page)];
    touchPattern(inOrder, 0, { write: true });
    touchPattern(shuffled, 0, { write: true, order: 'random', seed });
    return inOrder.readUInt32LE(0) !== 0 && shuffled.equals(inOrder);
  };
  fc.assert(fc.property(fc.integer({ min: 1, max: 70 }), fc.nat(), visitsAll), { seed: 1 });
});

test('wrong arguments are refused', () => {
  expect(() => checksumOf([0], 0)).toThrow(TypeError);
  expect(() => checksumOf(Buffer.alloc(7), 0)).toThrow(/bytes.length must be a multiple of 8/);
  expect(() => fillPattern(Buffer.alloc(8), 0, -1)).toThrow(RangeError);
  expect(() => touchPattern(Buffer.alloc(page), 8, {})).toThrow(/multiple of 4096/);
});
