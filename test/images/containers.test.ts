import { execFileSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import type { BootFiles } from '#lib/images/index.js';
import { build, failure, listRoot, needing, pathsIn, readFromRoot, scratch } from './harness.js';
import { serveRegistry } from './registry.js';
import {
  compress,
  dockerSave,
  type Files,
  inDirectory,
  ociLayout,
  sha256,
  tarOf,
  tarOfFiles,
  writeFiles,
} from './samples.js';

const empty = await tarOf([]);
const image = {
  config: { Env: ['PATH=/opt/bin', 'ODD=a "b"\n$c'], WorkingDir: '/work dir', User: '1000:1000' },
  layers: [
    await tarOf([
      ...['gone', 'tree/deep/file', 'opaque/old', 'changed'].map((name) => ({ name, content: 'old' })),
      { name: 'usr/lib', type: 'directory' },
      { name: 'lib', type: 'symlink', linkname: 'usr/lib' },
      { name: 'twin', type: 'link', linkname: 'changed' },
    ]),
    empty,
    await tarOf([
      ...['.wh.gone', '.wh.tree', 'opaque/new', 'opaque/.wh..wh..opq', 'lib/added'].map((name) => ({ name })),
      { name: 'changed', content: 'new', mode: 0o2750, uid: 1000, gid: 1001 },
    ]),
    empty,
  ],
};
const foreign = { layers: [await tarOfFiles({ foreign: '' })], architecture: 's390x' };

async function expectTheImage(files: BootFiles) {
  const root = await listRoot(files);
  const paths = ['changed', 'etc', 'lib', 'opaque', 'opaque/new', 'twin', 'usr', 'usr/lib', 'usr/lib/added'];
  expect(Object.keys(root).sort()).toEqual(paths);
  expect(root.changed).toMatchObject({ mode: '102750', uid: 1000, gid: 1001 });
  expect([await readFromRoot(files, 'changed'), await readFromRoot(files, 'twin')]).toEqual(['new', 'old']);
  expect(files.config).toEqual({ env: image.config.Env, workdir: '/work dir', user: '1000:1000' });
  expect(JSON.parse(await readFromRoot(files, 'etc/vmfork/image.json'))).toEqual(files.config);
}

function dockerFiles(layer: Buffer): Files {
  return {
    'layer.tar': layer,
    'config.json': JSON.stringify({ rootfs: { diff_ids: [`sha256:${sha256(layer)}`] } }),
    'manifest.json': JSON.stringify([{ Config: 'config.json', Layers: ['layer.tar'] }]),
  };
}

const archives = await needing('a root from a container image');
describe.skipIf(archives.skip)(archives.title, () => {
  test.for<[string, () => Promise<string | Buffer>]>([
    ['docker save', () => dockerSave(image)],
    ['docker save | gzip', async () => compress('gzip', await dockerSave(image))],
    ['an OCI layout', async () => writeFiles(scratch(), ociLayout(image))],
    ['an OCI archive', () => tarOfFiles(ociLayout(image))],
    ["a tar of an OCI layout's directory", () => tarOfFiles(inDirectory('image', ociLayout(image)))],
    ['an OCI archive for several platforms', () => tarOfFiles(ociLayout(foreign, image))],
  ])('applies the layers and settings of %s', async ([, source]) => {
    await expectTheImage(await build(await source()));
  });

  test('lets a whiteout remove only what lower layers made', async () => {
    const layers = [
      await tarOfFiles({ 'a/old': '' }),
      await tarOfFiles({ 'a/new': '', '.wh.a': '', '.wh.none': '' }),
    ];
    expect(await pathsIn(await build(await dockerSave({ layers })))).toEqual(['a', 'a/new', 'etc']);
  });

  test('follows no link to the host, for a whiteout or for a layer', async () => {
    const outside = writeFiles(scratch(), { victim: await tarOfFiles({ private: '' }) });
    const link = await tarOf([{ name: 'out', type: 'symlink', linkname: outside }]);
    await build(await dockerSave({ layers: [link, await tarOfFiles({ 'out/.wh.victim': '' })] }));
    expect(readFileSync(join(outside, 'victim')).length).toBeGreaterThan(0);

    const manifest = [{ Config: 'config.json', Layers: [join(outside, 'victim')] }];
    const dir = writeFiles(scratch(), { 'manifest.json': JSON.stringify(manifest), 'config.json': '{}' });
    await expect(build(dir)).rejects.toMatchObject(failure('INVALID_FILE', 'it lacks'));
  });

  test('is refused for another processor', async () => {
    for (const source of [await dockerSave(foreign), await tarOfFiles(ociLayout(foreign))]) {
      await expect(build(source)).rejects.toMatchObject(failure('UNSUPPORTED_PLATFORM', 'linux/s390x'));
    }
  });

  test('is refused when a layer does not match its digest', async () => {
    const files = ociLayout(image);
    const layer = Object.keys(files).find((name) => Buffer.isBuffer(files[name])) as string;
    const archive = await tarOfFiles({ ...files, [layer]: empty });
    await expect(build(archive)).rejects.toMatchObject(failure('INVALID_FILE', 'does not match its digest'));
  });

  test('is refused when a layer is cut between two entries', async () => {
    const layer = await tarOfFiles({ a: '', b: '' });
    const files = { ...dockerFiles(layer), 'layer.tar': layer.subarray(0, 512) };
    await expect(build(await tarOfFiles(files))).rejects.toMatchObject(failure('INVALID_FILE', 'diff_ids'));
  });

  test('reads a layer that ends with its last byte of data', async () => {
    const layer = (await tarOfFiles({ a: 'data' })).subarray(0, 512 + 4);
    expect(await readFromRoot(await build(await tarOfFiles(dockerFiles(layer))), 'a')).toBe('data');
  });

  test('counts the directories that deep names imply', async () => {
    const layers = [await tarOfFiles({ [`${'d/'.repeat(1000)}file`]: '' })];
    await expect(build(await dockerSave({ layers }), { maxRootMiB: 1 })).rejects.toMatchObject(
      failure('RESOURCE_LIMIT', '1 MiB'),
    );
  });

  test('counts all its layers against maxRootMiB', async () => {
    const layer = await tarOfFiles({ zeros: Buffer.alloc(700_000) });
    const archive = await tarOfFiles(ociLayout({ layers: [layer, layer] }));
    await expect(build(archive, { maxRootMiB: 1 })).rejects.toMatchObject(failure('RESOURCE_LIMIT', '1 MiB'));
  });
});

const registries = await needing('a root through skopeo', 'skopeo');
describe.skipIf(registries.skip)(registries.title, () => {
  test.for(['', 'docker://'])('is pulled from a registry (scheme %j)', async (scheme) => {
    const steps: string[] = [];
    const from = `${scheme}${(await serveRegistry({ v1: ociLayout(image) })).address}/team/app:v1`;
    await expectTheImage(await build(from, { onProgress: ({ step }) => steps.push(step) }));
    expect(steps).toEqual(['kernel', 'pull', 'unpack', 'filesystem']);
  });

  test("fails with the registry's complaint when the tag is unknown", async () => {
    const from = `${(await serveRegistry({ v1: ociLayout(image) })).address}/team/app:v2`;
    await expect(build(from)).rejects.toMatchObject(failure('TOOL_FAILED', 'manifest unknown'));
  });

  test('is pulled by a tag together with a digest', async () => {
    const layout = ociLayout(image);
    const [{ digest }] = JSON.parse(layout['index.json'] as string).manifests;
    await expectTheImage(
      await build(`${(await serveRegistry({ v1: layout })).address}/team/app:old@${digest}`),
    );
  });

  const skopeo = (flags: string[], destination: string): string => {
    const cwd = writeFiles(scratch(), ociLayout(image));
    execFileSync('skopeo', ['copy', '--quiet', ...flags, 'oci:.', destination], { cwd });
    return join(cwd, 'saved');
  };

  test.for([
    'docker-archive:saved',
    'oci-archive:saved',
    'dir:saved',
    '--format v2s1 dir:saved',
    '--format v2s2 dir:saved',
    '--dest-compress --dest-compress-format zstd dir:saved',
  ])('comes from skopeo copy %s', async (command) => {
    const words = command.split(' ');
    await expectTheImage(await build(skopeo(words.slice(0, -1), words.at(-1) as string)));
  });

  test('comes from the legacy files in what skopeo writes', async () => {
    const dir = scratch();
    execFileSync('tar', [
      '-xf',
      skopeo([], 'docker-archive:saved:app:1'),
      '--exclude=manifest.json',
      '-C',
      dir,
    ]);
    await expectTheImage(await build(dir, { tag: 'app:1' }));
  });
});
