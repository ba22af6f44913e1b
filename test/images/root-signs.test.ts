// What is taken for a root file system, and what is refused.
import { describe, expect, test } from 'vitest';
import { build, failure, needing, pathsIn, scratch } from './harness.js';
import { elfHeader, type Files, inDirectory, tarOf, writeFiles } from './samples.js';

function program(interpreter?: string, machine?: number): Buffer {
  const [header, segment] = [elfHeader(machine), Buffer.alloc(56)];
  header.writeBigUInt64LE(64n, 0x20);
  header.writeUInt16LE(1, 0x38);
  segment.writeUInt32LE(interpreter ? 3 : 1);
  segment.writeBigUInt64LE(120n, 8);
  return Buffer.concat([header, segment, Buffer.from(`${interpreter}\0`)]);
}

const packed = (files: Files) =>
  tarOf(Object.entries(files).map(([name, content]) => ({ name, content, mode: 0o755 })));
const [alone, dynamic] = [program(), program('/lib/ld.so')];
const root = { 'bin/sh': dynamic, 'lib/ld.so': '' };

const { title, skip } = await needing('plain files');
describe.skipIf(skip)(title, () => {
  test.for<[string, Files]>([
    ['a shell and its loader', root],
    ['only /usr', { 'usr/bin/sh': alone }],
    ['a static program alone', { server: alone }],
    ['a program and its loader, and no shell', { 'usr/local/bin/node': dynamic, 'lib/ld.so': '' }],
    ["a manifest.json of the program's own", { server: alone, 'manifest.json': '{"name":' }],
    ["a shell, and an image's files", { ...root, 'oci-layout': '', 'manifest.json': '[{"Config":"a"}]' }],
    ['an image.json', { 'app/server': alone, 'etc/vmfork/image.json': '{}' }],
  ])('are a root with %s', async ([, files]) => {
    const expected = Object.keys(files).filter((path) => !path.startsWith('etc/vmfork'));
    expect(await pathsIn(await build(await packed(files)))).toEqual(expect.arrayContaining(expected));
  });

  test('are a root inside wrapping directories, in a tar or not', async () => {
    const files = { '._out': '', ...inDirectory('out/rootfs', root) };
    for (const from of [await packed(files), writeFiles(scratch(), files)]) {
      expect(await pathsIn(await build(from))).toEqual(['bin', 'bin/sh', 'etc', 'lib', 'lib/ld.so']);
    }
  });

  const neither = 'neither a container image nor a root.*image.json';
  test.for<[string, Files, string]>([
    [
      'a source tree',
      inDirectory('app-1.0', { 'bin/run': '#!/bin/sh', 'etc/conf': '', 'vendor/tool': alone }),
      neither,
    ],
    ['a web application', { 'manifest.json': '{"name":"app"}', 'index.html': '' }, neither],
    ['a program in a directory', { 'app/server': alone }, neither],
    ['an archive in an archive', { 'image.tar': 'x' }, neither],
    ['a layer that adds programs', { 'etc/conf': '', 'usr/bin/sh': dynamic }, neither],
    ['a layer with whiteouts', { ...root, 'etc/.wh.old': '' }, 'one layer.*etc/.wh.old'],
    [
      'a runtime bundle',
      { 'config.json': '{}', ...inDirectory('rootfs', root) },
      'runtime bundle.*directory rootfs',
    ],
    ['a wrapped bundle', { 'b/config.json': '{}', ...inDirectory('b/rootfs', root) }, 'runtime bundle'],
    [
      'a root beside its description',
      { 'metadata.yaml': '', ...inDirectory('rootfs', root) },
      'directory rootfs',
    ],
  ])('are refused as %s', async ([, files, message]) => {
    await expect(build(await packed(files))).rejects.toMatchObject(failure('INVALID_FILE', message));
  });

  test('are refused when their shell is for another processor', async () => {
    await expect(build(await packed({ 'bin/sh': program(undefined, 183) }))).rejects.toMatchObject(
      failure('UNSUPPORTED_PLATFORM', 'another processor'),
    );
  });
});
