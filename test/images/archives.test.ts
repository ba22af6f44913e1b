// The forms in which tools export images, and the choice of one image among several.
import { describe, expect, test } from 'vitest';
import { build, failure, needing, pathsIn, readFromRoot } from './harness.js';
import {
  architecture,
  configOf,
  type Files,
  inDirectory,
  ociLayout,
  sha256,
  tarOf,
  tarOfFiles,
} from './samples.js';

const layerOf = (name: string) => tarOfFiles({ name });
/** Each sample image has its name in a file. */
const chosen = async (files: Files, tag?: string) =>
  readFromRoot(await build(await tarOfFiles(files), { tag }), 'name');
const refuses = (files: Files, code: string, message: string, tag?: string) =>
  expect(chosen(files, tag)).rejects.toMatchObject(failure(code, message));
const without = (files: Files, name: string) =>
  Object.fromEntries(Object.entries(files).filter(([each]) => each !== name));

async function dockerBundle(
  images: Record<string, { tags: string[] | null; architecture?: string }>,
): Promise<Files> {
  const [files, manifest]: [Files, object[]] = [{}, []];
  for (const [name, { tags, architecture }] of Object.entries(images)) {
    const layer = await layerOf(name);
    const config = configOf({ layers: [layer], architecture });
    Object.assign(files, { [`${name}/layer.tar`]: layer, [`${sha256(config)}.json`]: config });
    manifest.push({ Config: `${sha256(config)}.json`, RepoTags: tags, Layers: [`${name}/layer.tar`] });
  }
  return { ...files, 'manifest.json': JSON.stringify(manifest) };
}

class Layout {
  readonly files: Files = { 'oci-layout': '{"imageLayoutVersion":"1.0.0"}' };

  add(content: object, more: object = {}) {
    const bytes = Buffer.isBuffer(content) ? content : JSON.stringify(content);
    this.files[`blobs/sha256/${sha256(bytes)}`] = bytes;
    return { digest: `sha256:${sha256(bytes)}`, ...more };
  }

  async image(name: string, more: object = {}, inLayer: object = {}) {
    const layer = await layerOf(name);
    const config = this.add(JSON.parse(configOf({ layers: [layer] })));
    return this.add({ schemaVersion: 2, config, layers: [this.add(layer, inLayer)] }, more);
  }

  listing(...manifests: object[]): Files {
    return { ...this.files, 'index.json': JSON.stringify({ schemaVersion: 2, manifests }) };
  }
}

const id = (digit: number) => String(digit).repeat(64);
async function legacy(): Promise<Files> {
  return {
    [`${id(2)}/json`]: '{}',
    [`${id(2)}/layer.tar`]: await tarOfFiles({ name: 'base', gone: '' }),
    [`${id(1)}/json`]: JSON.stringify({ parent: id(2), config: { User: 'app' } }),
    [`${id(1)}/layer.tar`]: await tarOfFiles({ name: 'top', '.wh.gone': '' }),
    repositories: JSON.stringify({ app: { latest: id(1) } }),
  };
}

const { title, skip } = await needing('an exported image');
describe.skipIf(skip)(title, async () => {
  const bundle = await dockerBundle({
    python: { tags: ['docker.io/library/python:3.12', 'python:latest'] },
    arm: { tags: ['docker.io/library/python:3.12', 'arm:1'], architecture: 's390x' },
    podman: { tags: ['localhost/app:1'] },
    private: { tags: ['registry.example:5000/python:3.12'] },
    untagged: { tags: null },
  });

  test.for([
    ['python:3.12', 'python'],
    ['library/python', 'python'],
    ['index.docker.io/library/python:latest', 'python'],
    ['app:1', 'podman'],
    ['registry.example:5000/python:3.12', 'private'],
  ])('is chosen from docker save by the tag %s', async ([tag, name]) => {
    expect(await chosen(bundle, tag)).toBe(name);
  });

  test('is not guessed: the error lists the tags, and an id for an image without one', async () => {
    const listed =
      'one of docker.io/library/python:3.12, python:latest, localhost/app:1, registry.*, sha256:';
    await refuses(bundle, 'INVALID_FILE', `holds 4 images.*${listed}`);
    await refuses(bundle, 'NOT_FOUND', `no image python:3.1. .*${listed}`, 'python:3.1');
    await refuses(bundle, 'UNSUPPORTED_PLATFORM', 'linux/s390x', 'arm:1');
    const { tags } = await chosen(bundle).catch((error) => error);
    expect(await chosen(bundle, tags.at(-1))).toBe('untagged');
    await refuses(await dockerBundle({ one: { tags: ['one:1'] } }), 'NOT_FOUND', 'one of one:1', 'two:1');
    await refuses({ 'bin/sh': '' }, 'NOT_FOUND', 'has no tags', 'one:1');
  });

  test("is chosen from an OCI layout by either annotation, whatever has become of the others' blobs", async () => {
    const layout = new Layout();
    const named = (ref: string, name?: string) => ({
      annotations: { 'org.opencontainers.image.ref.name': ref, 'io.containerd.image.name': name },
    });
    const images = [
      await layout.image('python', named('3', 'docker.io/library/python:3')),
      await layout.image('node', named('3', 'docker.io/library/node:3')),
      await layout.image('bare', named('v1')),
    ];
    const files = layout.listing(...images, { digest: `sha256:${id(0)}`, ...named('lost') });
    expect([await chosen(files, 'node:3'), await chosen(files, 'v1')]).toEqual(['node', 'bare']);
    await refuses(files, 'INVALID_FILE', 'holds 2 images as 3.*one of \\S+python:3, \\S+node:3\\.', '3');
    await refuses(layout.listing(...images), 'NOT_FOUND', 'no image other:v1', 'other:v1');
  });

  test('is found in nested indexes, among variants, absent platforms, attestations and artifacts', async () => {
    const layout = new Layout();
    const on = (os: string, cpu: string, variant?: string) => ({
      platform: { os, architecture: cpu, variant },
    });
    const absent = { digest: `sha256:${id(0)}` };
    const platforms = [
      await layout.image('v3', on('linux', architecture, 'v3')),
      { ...absent, ...on('linux', 's390x') },
      { ...absent, ...on('unknown', 'unknown') },
      await layout.image('baseline', on('linux', architecture)),
    ];
    const nested = layout.add({ manifests: [layout.add({ manifests: platforms })] });
    const sbom = await layout.image('sbom', {}, { mediaType: 'application/spdx+json' });
    const unknown = { ...absent, mediaType: 'application/xml' };
    expect(await chosen(layout.listing(sbom, unknown, nested, nested))).toBe('baseline');
    await refuses(layout.listing(sbom), 'INVALID_FILE', 'lists no container image');
  });

  test('is refused for a layer that is encrypted, or foreign and absent', async () => {
    const layout = new Layout();
    const foreign = layout.listing(await layout.image('foreign', {}, { urls: ['http://127.0.0.1:1/layer'] }));
    expect(await chosen(foreign)).toBe('foreign');
    await refuses(
      without(foreign, `blobs/sha256/${sha256(await layerOf('foreign'))}`),
      'UNSUPPORTED',
      'foreign layer',
    );
    const mediaType = 'application/vnd.oci.image.layer.v1.tar+encrypted';
    await refuses(
      layout.listing(await layout.image('secret', {}, { mediaType })),
      'UNSUPPORTED',
      'is encrypted',
    );
  });

  test('is refused for a manifest that is altered, has no layers or has no index', async () => {
    const layout = new Layout();
    const image = await layout.image('image');
    const files = layout.listing(image);
    const path = `blobs/${image.digest.replace(':', '/')}`;
    await refuses({ ...files, [path]: `${files[path]} ` }, 'INVALID_FILE', 'does not match its digest');
    await refuses(
      layout.listing(layout.add({ config: image })),
      'INVALID_FILE',
      'neither a manifest nor an index',
    );
    await refuses(without(files, 'index.json'), 'INVALID_FILE', 'lacks index.json');
  });

  test("is read from Docker's legacy format, with or without its repositories", async () => {
    const files = await legacy();
    const built = await build(await tarOfFiles(files), { tag: 'app' });
    expect([await pathsIn(built), built.config.user]).toEqual([['etc', 'name'], 'app']);
    expect(await chosen(without(files, 'repositories'))).toBe('top');
    const two = { ...files, repositories: JSON.stringify({ app: { latest: id(1), base: id(2) } }) };
    expect(await chosen(two, 'app:base')).toBe('base');
    await refuses(two, 'INVALID_FILE', 'one of app:latest, app:base');
  });

  test('is refused in the legacy format when a layer is cut, lost or its own ancestor', async () => {
    const files = await legacy();
    const base = `${id(2)}/layer.tar`;
    await refuses(
      { ...files, [base]: (files[base] as Buffer).subarray(0, 1024) },
      'INVALID_FILE',
      'is cut short',
    );
    await refuses(without(files, base), 'INVALID_FILE', `lacks ${base}`);
    await refuses(
      { ...files, [`${id(2)}/json`]: JSON.stringify({ parent: id(1) }) },
      'INVALID_FILE',
      'own ancestor',
    );
  });

  test("leaves out AUFS's own directories, and keeps what links into them", async () => {
    const layer = await tarOf([
      { name: '.wh..wh.plnk/12.34', content: 'data' },
      { name: 'name', type: 'link', linkname: '.wh..wh.plnk/12.34' },
    ]);
    expect(await pathsIn(await build(await tarOfFiles(ociLayout({ layers: [layer] }))))).toEqual([
      'etc',
      'name',
    ]);
  });

  const single = await dockerBundle({ top: { tags: null } });
  const manifest = single['manifest.json'] as string;

  test.for<[string, string | Buffer, string]>([
    ['is cut short', manifest.slice(0, -5), 'is not JSON'],
    ['is in UTF-16', Buffer.from(`\ufeff${manifest}`, 'utf16le'), 'is not JSON in UTF-8'],
    ['is too large', manifest.padEnd(5 * 2 ** 20), 'is larger than 4 MiB'],
    ['is an empty list', '[]', 'lists no image'],
    ['lacks its layers', manifest.replace('Layers', 'Other'), 'lacks Config or Layers'],
  ])('is refused when manifest.json %s', async ([, text, message]) => {
    await refuses(
      { ...single, 'manifest.json': text },
      'INVALID_FILE',
      `damaged container image: manifest.json ${message}`,
    );
  });

  test('is read when manifest.json has a byte order mark', async () => {
    expect(await chosen({ ...single, 'manifest.json': `\ufeff${manifest}` })).toBe('top');
  });

  test('is not taken from the legacy files beside a damaged manifest.json', async () => {
    await refuses(
      { ...(await legacy()), 'manifest.json': '[{' },
      'INVALID_FILE',
      'manifest.json is not JSON',
    );
  });

  test('is found inside wrapping directories, in each format', async () => {
    for (const files of [single, await legacy(), ociLayout({ layers: [await layerOf('top')] })]) {
      expect(await chosen({ '.DS_Store': '', ...inDirectory('tmp/export', files) })).toBe('top');
    }
  });
});
