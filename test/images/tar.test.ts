// The tar reader and the ext4 writer on hostile input.
import { execFileSync } from 'node:child_process';
import { appendFileSync, rmSync, truncateSync } from 'node:fs';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import fc from 'fast-check';
import { describe, expect, test } from 'vitest';
import { Layers } from '#lib/images/layers.js';
import { tarEntries } from '#lib/images/tar.js';
import { Budget, Workspace } from '#lib/images/workspace.js';
import { checkFileSystem, needing, saved, scratch } from './harness.js';
import { tarOf, writeFiles } from './samples.js';

const numRuns = Number(process.env.VMFORK_TEST_FUZZ_RUNS ?? 600);

async function entriesOf(archive: Buffer, chunkBytes = archive.length) {
  const chunks = Array.from({ length: Math.ceil(archive.length / chunkBytes) }, (_, index) =>
    archive.subarray(index * chunkBytes, (index + 1) * chunkBytes),
  );
  const entries = [];
  for await (const entry of tarEntries(Readable.from(chunks), { needsEndMarker: true })) {
    entries.push({ ...entry, content: await buffer(entry.body) });
  }
  return entries;
}

/** Otherwise nearly every change would be caught by a checksum, and reach nothing behind it. */
function withChecksums(archive: Buffer): Buffer {
  for (let at = 0; at + 512 <= archive.length; at += 512) {
    const block = archive.subarray(at, at + 512);
    if (block.toString('latin1', 257, 262) !== 'ustar') continue;
    const sum = block.fill(' ', 148, 156).reduce((total, byte) => total + byte);
    block.write(`${sum.toString(8).padStart(6, '0')}\0`, 148);
  }
  return archive;
}

async function extendedHeader(text: string): Promise<Buffer> {
  const header = (await tarOf([{ name: 'header', content: text }])).subarray(0, -1024);
  return withChecksums(header.fill('x', 156, 157));
}

test('reads what another writer wrote, however the bytes arrive', async () => {
  const name = fc.string({ unit: 'grapheme', minLength: 1, maxLength: 90 }).map((text) => `${text}x`);
  const content = fc.uint8Array({ maxLength: 1500, size: 'max' }).map((bytes) => Buffer.from(bytes));
  const entries = fc.array(fc.record({ name, content, uid: fc.nat(2 ** 18 - 1) }), { maxLength: 4 });
  const property = fc.asyncProperty(entries, fc.integer({ min: 7, max: 2000 }), async (list, chunkBytes) => {
    const read = await entriesOf(await tarOf(list.map((entry) => ({ ...entry }))), chunkBytes);
    const decode = (path: string) => Buffer.from(path, 'latin1').toString();
    expect(read.map(({ path, content, uid }) => ({ name: decode(path), content, uid }))).toEqual(list);
  });
  await fc.assert(property, { seed: 1, numRuns: 200 });
});

test('bounds what it reads between two entries', async () => {
  const end = await tarOf([{ name: 'a' }]);
  const [small, large] = [await extendedHeader('6 a=b\n'), await extendedHeader('x'.repeat(2 ** 20 + 1))];
  await expect(entriesOf(Buffer.concat([...Array(9).fill(small), end]))).rejects.toThrow('too large');
  await expect(entriesOf(Buffer.concat([large, end]))).rejects.toThrow('too large');
  await expect(entriesOf(Buffer.alloc(2 ** 26 + 512))).rejects.toThrow('too many empty blocks');
  const pax = { 'GNU.sparse.major': '1', 'GNU.sparse.realsize': '0' };
  const padded = await tarOf([{ name: 'a', pax, content: '0\n'.padEnd(2 ** 20, '\0') }]);
  await expect(entriesOf(padded)).rejects.toThrow('map is damaged');
});

const fuzzing = await needing('a layer with random damage', 'tar');
describe.skipIf(fuzzing.skip)(fuzzing.title, () => {
  async function samples(): Promise<Buffer[]> {
    const cwd = writeFiles(scratch(), { holes: 'start', [`dir/${'n'.repeat(150)}`]: 'long' });
    truncateSync(join(cwd, 'holes'), 100_000);
    appendFileSync(join(cwd, 'holes'), 'end');
    const acl = '\x02\0\0\0\x01\0\x06\0\0\0\0\0\x04\0\x04\0\0\0\0\0\x20\0\x04\0\0\0\0\0';
    const pax = {
      'SCHILY.xattr.user.a': 'b',
      'SCHILY.xattr.system.posix_acl_access': acl,
      uid: '7',
      size: '4',
    };
    return [
      execFileSync('tar', ['-cSb1', '--format=pax', 'holes'], { cwd }),
      execFileSync('tar', ['-cb1', '--format=gnu', 'dir'], { cwd }),
      await tarOf([
        { name: 'a/file', content: 'data', pax },
        { name: 'a/link', type: 'link', linkname: 'a/file' },
        { name: 'b', type: 'symlink', linkname: 'a' },
        { name: 'b/null', type: 'character-device', devmajor: 1, devminor: 3 },
        { name: 'a/.wh.gone' },
      ]),
    ];
  }

  test('is refused with a typed error, or becomes a sound file system', async () => {
    const archives = await samples();
    const byte = fc.oneof(fc.nat(255), fc.constantFrom(...Buffer.from('\0\n /.-=0123579xgLKS')));
    const edits = fc.array(fc.record({ place: fc.nat(), byte }), { minLength: 1, maxLength: 4 });
    const cut = fc.option(fc.nat(4000), { freq: 2 });
    const outcomes = { converted: 0, refused: 0 };
    const [source, parent] = [saved(''), scratch()];
    const property = fc.asyncProperty(
      fc.nat(archives.length - 1),
      edits,
      cut,
      async (index, changes, end) => {
        const archive = Buffer.from(archives[index]);
        const places = [...archive.keys()].filter((at) => archive[at] || archive[at - 1]);
        for (const { place, byte } of changes) archive[places[place % places.length]] = byte;
        const bytes = withChecksums(archive).subarray(0, end !== null && end % 4 === 0 ? end + 1 : undefined);
        truncateSync(source);
        appendFileSync(source, bytes);
        const workspace = new Workspace(writeFiles(join(parent, 'work'), { marker: '' }), undefined);
        const tar = { source, offset: 0, size: bytes.length, label: 'The layer' };
        const layer = await new Layers(workspace, undefined)
          .convert(tar, undefined, new Budget(4))
          .catch((error) => {
            expect(['INVALID_FILE', 'RESOURCE_LIMIT'], error.stack).toContain(error.code);
          });
        outcomes[layer ? 'converted' : 'refused']++;
        if (layer) await checkFileSystem(layer.path);
        rmSync(workspace.dir, { recursive: true });
      },
    );
    await fc.assert(property, { seed: 2, numRuns });
    expect(Math.min(outcomes.converted, outcomes.refused)).toBeGreaterThan(numRuns / 10);
  });
});
