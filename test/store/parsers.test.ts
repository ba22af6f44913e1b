import { createHash } from 'node:crypto';
import { readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { gzipSync } from 'node:zlib';
import fc from 'fast-check';
import { pack } from 'tar-stream';
import { expect, test } from 'vitest';
import { MemoryImage } from 'vmfork/memory';
import { parseManifest } from '#lib/store/transfer/archive-manifest.js';
import { tempDir, testStore } from './setup.js';
import { bytesOf, contentOf, fill, keep, keptFiles, origin, page, seeded, sha256 } from './states.js';

const manifest = {
  vmforkArchive: 1,
  id: 'snap-1',
  name: null,
  metadata: {},
  origin,
  machine: null,
  memoryBytes: 2 * page,
  drives: [{ name: 'root', bytes: 3 }],
};
const start = (changes = {}) => [
  ['manifest.json', JSON.stringify({ ...manifest, ...changes })],
  ['vmstate', 'state'],
];
const memory = ['memory/0000000', bytesOf(2, [[1, 5]])];
const whole = [...start(), memory, ['drives/root/0000000', 'abc']];
const content = { memory: sha256(memory[1]), disks: { root: sha256('abc') } };

/** Written from docs/store-format.md. The digest is right, so that it is never what saves the reader. */
function tarOf(entries, { digest = true, after = [] } = {}) {
  const hash = createHash('sha256');
  for (const [name, bytes = ''] of entries)
    hash.update(`${name}\0${Buffer.byteLength(bytes)}\0`).update(bytes);
  const tar = pack();
  for (const [name, bytes, header] of [
    ...entries,
    ...(digest ? [['sha256', digest === true ? `${hash.digest('hex')}\n` : digest]] : []),
    ...after,
  ]) {
    tar.entry({ name, mtime: new Date(1000), ...header }, bytes);
  }
  tar.finalize();
  return buffer(tar);
}

const importBytes = (store, bytes) => store.snapshots.import({ archive: Readable.from([bytes]) });

test('hostile archives are refused, and write nothing', async () => {
  const parent = tempDir();
  const store = await testStore(join(parent, 'store'));
  const good = await tarOf(whole);
  const claimsTooMuch = await tarOf([
    ...start(),
    ['memory/0000000', 'x', { pax: { size: String(2 ** 50) } }],
  ]);
  const tars = {
    'a path that climbs': tarOf([...start(), ['../../../escaped', 'x']]),
    'an absolute path': tarOf([...start(), [join(parent, 'escaped'), 'x']]),
    'a piece that climbs': tarOf([...start(), ['drives/../../0000000', 'abc']]),
    'a drive that climbs': tarOf(start({ drives: [{ name: '../escaped', bytes: 3 }] })),
    'a drive named ..': tarOf(start({ drives: [{ name: '..', bytes: 3 }] })),
    'a drive twice': tarOf(start({ drives: [...manifest.drives, ...manifest.drives] })),
    'too many drives': tarOf(
      start({ drives: Array.from({ length: 65 }, (_, index) => ({ name: `d${index}`, bytes: 0 })) }),
    ),
    'a symbolic link': tarOf([
      ...start(),
      ['memory/0000000', undefined, { type: 'symlink', linkname: parent }],
    ]),
    'an absurd memory': tarOf(start({ memoryBytes: 2 ** 60 })),
    'more memory than a VM may have': tarOf(start({ memoryBytes: 2 ** 40 + page })),
    'an absurd drive': tarOf(start({ drives: [{ name: 'root', bytes: 1e300 }] })),
    'an absurd entry': claimsTooMuch,
    'a huge manifest': tarOf(start({ padding: 'x'.repeat(2 ** 20) })),
    'a piece past the end': tarOf([...start(), ['memory/0000001', memory[1]]]),
    'a piece twice': tarOf([...start(), memory, memory]),
    'a short piece': tarOf([...start(), ['memory/0000000', 'x']]),
    'no manifest': tarOf([memory]),
    'no vmstate': tarOf(start().slice(0, 1)),
    'no entries': tarOf([]),
    'no digest': tarOf(whole, { digest: false }),
    'a wrong digest': tarOf(whole, { digest: `${'0'.repeat(64)}\n` }),
    'an entry that the digest does not cover': tarOf(start(), { after: [memory] }),
    'endless padding': Buffer.concat([good, Buffer.alloc(20 * 2 ** 20)]),
    'a piece before the manifest that it does not declare': tarOf([['drives/other/0000000', 'x'], ...whole]),
    'a short piece before the manifest': tarOf([['memory/0000000', 'x'], ...start()]),
    'pieces of too many drives': tarOf(
      Array.from({ length: 70 }, (_, index) => [`drives/d${index}/0000000`, 'x']),
    ),
    'two folders': tarOf([...start(), [`other/${memory[0]}`, memory[1]]]),
    'a manifest twice': tarOf([...start(), ...start()]),
    'no tar': Buffer.alloc(2000, 'text'),
  };
  const archives = [
    ['nothing', Buffer.alloc(0)],
    ['a cut gzip', gzipSync(good).subarray(0, -4)],
  ];
  for (const [name, tar] of Object.entries(tars)) archives.push([name, gzipSync(await tar, { level: 1 })]);
  for (const [name, bytes] of archives) {
    await expect(importBytes(store, bytes), name).rejects.toMatchObject({ code: 'INVALID_FILE' });
  }
  const newer = gzipSync(await tarOf(start({ vmforkArchive: 2 })));
  await expect(importBytes(store, newer)).rejects.toMatchObject({ code: 'UNSUPPORTED_VERSION' });
  expect([readdirSync(parent), keptFiles(store.dir), readdirSync(store.scratchDir)]).toEqual([
    ['store'],
    [],
    [],
  ]);
  expect(await store.lineage.find()).toEqual([]);
  expect(await contentOf(store, await importBytes(store, gzipSync(good)))).toEqual(content);
});

test('a mutated archive is refused, or else gives the original bytes', async () => {
  const store = await testStore();
  const random = seeded(11);
  const good = await tarOf(whole);
  let refused = 0;
  for (let round = 0; round < 120; round++) {
    const tar = Buffer.from(round % 4 === 0 ? good.subarray(0, random(good.length)) : good);
    if (round % 4 !== 0) tar[random(round % 2 ? 2600 : tar.length)] ^= 1 + random(255);
    const outcome = await importBytes(store, gzipSync(tar)).catch((error) => error);
    if (outcome instanceof Error) {
      expect(outcome.code).toMatch(/^(INVALID_FILE|UNSUPPORTED_VERSION)$/);
      refused++;
    } else expect(await contentOf(store, outcome)).toEqual(content);
  }
  expect(refused).toBeGreaterThan(60);
});

test('any manifest is either sound or refused with a code', () => {
  const value = fc.oneof(
    fc.jsonValue(),
    fc.integer(),
    fc.array(fc.record({ name: fc.string(), bytes: fc.double() })),
  );
  const changed = fc
    .tuple(fc.constantFrom(...Object.keys(manifest)), value)
    .map(([key, field]) => ({ ...manifest, [key]: field }));
  const text = fc.oneof(
    changed.map((each) => JSON.stringify(each)),
    fc.json(),
    fc.string(),
  );
  const isSound = (bytes) => {
    try {
      const { memoryBytes, drives } = parseManifest(Buffer.from(bytes));
      return (
        memoryBytes > 0 &&
        memoryBytes % page === 0 &&
        drives.every(({ name, bytes }) => !name.includes('/') && bytes >= 0)
      );
    } catch (error) {
      return ['INVALID_FILE', 'UNSUPPORTED_VERSION'].includes(error.code);
    }
  };
  fc.assert(fc.property(text, isSound), { seed: 5, numRuns: 2000 });
});

function crc32c(bytes) {
  let crc = -1;
  for (const byte of bytes) {
    crc ^= byte;
    for (let bit = 0; bit < 8; bit++) crc = (crc >>> 1) ^ (crc & 1 ? 0x82f63b78 : 0);
  }
  return ~crc >>> 0;
}

test('a layer with a mutated index is refused, or serves only pages that it holds', async () => {
  const store = await testStore();
  const base = await keep(store, 'base', 32, fill(0, 32, 1));
  const [baseFile] = keptFiles(store.dir);
  await keep(store, 'top', base, [
    [1, 2],
    [2, 2],
    [5, 0],
    [9, 2],
    [31, 2],
  ]);
  const good = readFileSync(
    join(
      store.dir,
      keptFiles(store.dir).find((name) => name !== baseFile),
    ),
  );
  const [indexStart, checksumAt] = [4 * page, good.length - 17];
  expect(good.readUInt32LE(checksumAt)).toBe(crc32c(good.subarray(indexStart, checksumAt)));

  const dir = tempDir();
  const random = seeded(12);
  const outcomes = new Set();
  for (let round = 0; round < 400; round++) {
    const layer = Buffer.from(good);
    const at = indexStart + random(good.length - indexStart - 4);
    if (round % 3 === 0) layer.writeUInt32LE([0, 1, 32, 2 ** 31 - 1, 2 ** 31, 2 ** 32 - 1][random(6)], at);
    else layer[at] ^= 1 << random(8);
    // Most get a matching checksum, or the checks behind it would never be reached.
    if (round % 5 !== 0) layer.writeUInt32LE(crc32c(layer.subarray(indexStart, checksumAt)), checksumAt);
    writeFileSync(join(dir, `${round}`), layer);
    let image: MemoryImage | undefined;
    try {
      image = await MemoryImage.open([join(store.dir, baseFile), join(dir, `${round}`)], {
        layersOnly: true,
      });
      const bytes = await image.read(0, image.size);
      outcomes.add(bytes.length === 32 * page && bytes.every((byte) => byte <= 2) ? 'served' : 'wrong bytes');
    } catch (error) {
      outcomes.add(error.code);
    }
    await image?.close();
  }
  expect([...outcomes].sort()).toEqual(['INVALID_FILE', 'LAYER_DAMAGED', 'UNSUPPORTED_VERSION', 'served']);
});
