// Roots of several file systems, and the store's cache of them.
import * as fs from 'node:fs';
import { join } from 'node:path';
import { gzipSync } from 'node:zlib';
import fc from 'fast-check';
import { describe, expect, onTestFinished, test } from 'vitest';
import { Host } from 'vmfork';
import { probeGuest, simulator } from 'vmfork/testing';
import { affordableKinds, type LayeredFiles, prepareLayeredFiles } from '#lib/images/index.js';
import type { LayeredOptions } from '#lib/images/layered-files.js';
import { StoreBuildCache } from '#lib/sandbox/build-cache.js';
import { prepareRoot } from '#lib/sandbox/root-drives.js';
import { build, debugfs, failure, needing, saved, scratch } from './harness.js';
import { listOverlay } from './overlay.js';
import { serveRegistry } from './registry.js';
import {
  builtIn,
  dockerSave,
  ociLayout,
  sha256,
  type TarEntry,
  tarOf,
  vmlinux,
  writeFiles,
} from './samples.js';

/** Enough for a layer to get a device. */
const ballast = (name: string, kib = 256): TarEntry => ({ name, content: Buffer.alloc(kib * 1024, name) });
const layerOf = (name: string, kib?: number) => tarOf([ballast(name, kib)]);
const imageOf = (...layers: Buffer[]) => writeFiles(scratch(), ociLayout({ layers }));
const kernel = () => saved(vmlinux([...builtIn.boot, ...builtIn.dax]));
const pathsOf = ({ root }: LayeredFiles) => root.map(({ path }) => path);
const inodesOf = (files: LayeredFiles) => pathsOf(files).map((path) => fs.statSync(path).ino);
const cached = (store: string) => fs.readdirSync(join(store, 'image-layers')).sort();

function prepare(store: string, from: string, options: Partial<LayeredOptions> = {}): Promise<LayeredFiles> {
  const dir = scratch();
  return prepareLayeredFiles({
    ...{ from, dir: join(dir, 'image'), cache: new StoreBuildCache(store, dir) },
    ...{ kernel: kernel(), agent: saved('the agent'), memoryMiB: 512, maxDevices: 6, ...options },
  });
}

async function expectSameAsOneFile(files: LayeredFiles, from: string): Promise<void> {
  expect(await listOverlay(pathsOf(files))).toEqual(await listOverlay([(await build(from)).root]));
}

const [base, one, two] = await Promise.all([layerOf('base', 2048), layerOf('one'), layerOf('two')]);

const layered = await needing('a root in layers');
describe.skipIf(layered.skip)(layered.title, () => {
  test('shows under an overlay what a container engine would, whatever the layers do', async () => {
    const path = fc
      .array(fc.constantFrom('a', 'b', 'c'), { minLength: 1, maxLength: 3 })
      .map((n) => n.join('/'));
    const directory = fc.constantFrom('', 'a/', 'b/', 'a/b/', 'l/');
    const file = fc.tuple(directory, fc.constantFrom('f', 'g')).map((parts) => parts.join(''));
    const owned = { uid: fc.nat(3), mode: fc.constantFrom(0o700, 0o755) };
    const entry = fc.oneof<fc.Arbitrary<TarEntry>[]>(
      fc.record({ name: file, content: fc.nat(99).map((size) => 'x'.repeat(size)), ...owned }),
      fc.record({ name: path, type: fc.constant('directory'), ...owned }),
      fc.record({ name: fc.constantFrom('a/c', 'c'), ...owned }),
      fc.record({ name: fc.constant('l'), type: fc.constant('symlink'), linkname: path }),
      fc.record({ name: file, type: fc.constant('link'), linkname: fc.constantFrom('a/seed', 'seed') }),
      fc
        .tuple(directory, fc.constantFrom('a', 'b', 'f', 'l', '.wh..opq'))
        .map(([parent, name]) => ({ name: `${parent}.wh.${name}` })),
    );
    const stacks = fc.array(fc.array(entry, { minLength: 2, maxLength: 6 }), { minLength: 2, maxLength: 5 });
    const store = scratch();
    let built = 0;
    const property = fc.asyncProperty(stacks, fc.constantFrom(3, 6), async (stack, maxDevices) => {
      const seeds = [{ name: 'seed' }, { name: 'a/seed', content: 'x' }];
      const layers = stack.map((list, i) => tarOf([...(i ? [] : seeds), ...list, ballast(`ballast${i}`)]));
      const from = imageOf(...(await Promise.all(layers)));
      const files = await prepare(store, from, { maxDevices }).catch(async ({ code, message }) => {
        expect(code).toBe('INVALID_FILE');
        await expect(build(from)).rejects.toMatchObject({ message });
      });
      if (!files) return;
      built++;
      await expectSameAsOneFile(files, from);
    });
    await fc.assert(property, { seed: 12, numRuns: 80 });
    expect(built).toBeGreaterThan(30);
  });

  test('has one file for a layer, in every image and whatever its compression', async () => {
    const store = scratch();
    const first = await prepare(store, imageOf(base, one));
    const second = await prepare(store, saved(await dockerSave({ layers: [two, base] })));
    expect(inodesOf(first)[2]).toBe(inodesOf(second)[1]);
    expect(first.root[2].id).toBe(second.root[1].id);
    expect(cached(store).filter((key) => key.startsWith('layer'))).toHaveLength(3);
    expect(await debugfs(second.root[1].path, 'ls')).toContain('base');
  });

  test('is shared by builds that run at once', async () => {
    const store = scratch();
    const builds = await Promise.all([one, two, one].map((own) => prepare(store, imageOf(base, own))));
    expect(new Set(builds.map((files) => inodesOf(files)[2])).size).toBe(1);
    expect(inodesOf(builds[0])).toEqual(inodesOf(builds[2]));
  });

  test('does not read a layer that it knows', async () => {
    const store = scratch();
    await prepare(store, imageOf(base, one));
    const from = imageOf(base, two);
    fs.rmSync(join(from, 'blobs/sha256', sha256(gzipSync(base))));
    await expectSameAsOneFile(await prepare(store, from), imageOf(base, two));
    await expect(prepare(store, from, { maxRootMiB: 2 })).rejects.toMatchObject({ code: 'RESOURCE_LIMIT' });
  });

  test("keeps no layer under another's digest", async () => {
    const store = scratch();
    const forged = writeFiles(scratch(), {
      'layer.tar': one,
      'config.json': JSON.stringify({ rootfs: { diff_ids: [`sha256:${sha256(base)}`] } }),
      'manifest.json': JSON.stringify([{ Config: 'config.json', Layers: ['layer.tar'] }]),
    });
    await expect(prepare(store, forged)).rejects.toMatchObject(failure('INVALID_FILE', 'diff_ids'));
    expect(fs.readdirSync(store)).toEqual([]);
  });

  test.for<[string, (entry: string) => void]>([
    ['index is cut short', (entry) => fs.truncateSync(join(entry, 'changes.gz'), 40)],
    ['file system is cut short', (entry) => fs.truncateSync(join(entry, 'fs.ext4'), 4096)],
    ['file system is missing', (entry) => fs.rmSync(join(entry, 'fs.ext4'))],
  ])('converts a layer again whose %s', async ([, damage]) => {
    const [store, from] = [scratch(), imageOf(base)];
    await prepare(store, from);
    damage(join(store, 'image-layers', `layer1-${sha256(base)}`));
    await expectSameAsOneFile(await prepare(store, from), from);
  });

  test('fits 120 layers on few devices, which images on that base share', async () => {
    const store = scratch();
    const many = await Promise.all(
      Array.from({ length: 120 }, (_, i) => layerOf(`${i}`, i === 7 ? 32_768 : 256)),
    );
    const from = imageOf(...many, one);
    const [first, second] = [await prepare(store, from), await prepare(store, imageOf(...many, two))];
    expect(first.root).toHaveLength(6);
    expect(inodesOf(first).slice(2)).toEqual(inodesOf(second).slice(2));
    expect(first.root.slice(2).map(({ id }) => id)).toEqual(second.root.slice(2).map(({ id }) => id));
    const largest = fs.statSync(join(store, 'image-layers', `layer1-${sha256(many[7])}`, 'fs.ext4'));
    expect(inodesOf(first)).toContain(largest.ino);
    expect(fs.statSync(second.root[0].path).blocks * 512).toBeLessThan(128 * 1024);
    await expectSameAsOneFile(first, from);
  });

  test('goes on pmem as far as the guest can afford, from the base up', async () => {
    const gib = 2 ** 30;
    expect(affordableKinds([gib / 512, 3 * gib, 2 * gib], 512)).toEqual(['pmem', 'block', 'pmem']);
    expect(affordableKinds([30 * gib], 512)).toEqual(['block']);
    const from = imageOf(base, one);
    expect((await prepare(scratch(), from)).bootArgs).toContain('layers=/dev/pmem1:dax,/dev/pmem2:dax');
    expect((await prepare(scratch(), from, { root: 'block' })).bootArgs).toContain(
      'layers=/dev/vdb,/dev/vdc',
    );
  });

  test('is collected once no snapshot uses it', async () => {
    const host = await Host.open({ dir: join(scratch(), 'store'), firecracker: simulator, pool: 0 });
    onTestFinished(() => host.close());
    const tiny = await layerOf('tiny', 1);
    for (const [name, own] of Object.entries({ one, two })) {
      const dir = scratch();
      const { drives } = await prepareRoot(host.dir, dir, {
        from: imageOf(base, tiny, own),
        name,
        kernel: kernel(),
      });
      await using vm = await host.boot({ ...probeGuest, memoryMiB: 32, drives });
      await (await vm.snapshot({ name })).close();
      fs.rmSync(dir, { recursive: true });
    }
    const layersAfterGc = async () => {
      await host.gc();
      return cached(host.dir).filter((key) => key.startsWith('layer'));
    };
    const keys = (...layers: Buffer[]) => layers.map((layer) => `layer1-${sha256(layer)}`).sort();
    expect(await layersAfterGc()).toEqual(keys(base, tiny, one, two));
    await host.snapshots.delete('one');
    expect(await layersAfterGc()).toEqual(keys(base, tiny, two));
    await (await host.restore('two')).close();
    await host.snapshots.delete('two');
    await host.gc();
    expect(cached(host.dir)).toEqual([]);
  });
});

const pulled = await needing('a second image from a registry', 'skopeo');
test.skipIf(pulled.skip)(`${pulled.title} downloads only its own layers, and damaged ones`, async () => {
  const tags = { one: ociLayout({ layers: [base, one] }), two: ociLayout({ layers: [base, two] }) };
  const [store, { address, fetched }] = [scratch(), await serveRegistry(tags)];
  const downloads = (layer: Buffer) =>
    fetched.filter((each) => each === `sha256:${sha256(gzipSync(layer))}`).length;
  await prepare(store, `${address}/team/app:one`);
  const second = await prepare(store, `${address}/team/app:two`);
  expect([base, one, two].map(downloads)).toEqual([1, 1, 1]);
  await expectSameAsOneFile(second, imageOf(base, two));

  fs.truncateSync(join(store, 'image-layers', `layer1-${sha256(base)}`, 'changes.gz'), 40);
  await expectSameAsOneFile(await prepare(store, `${address}/team/app:two`), imageOf(base, two));
  expect([base, one, two].map(downloads)).toEqual([2, 1, 1]);
});
