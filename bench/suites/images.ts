import { lstat, readdir, readFile, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import type { DriveOptions, Host } from 'vmfork';
import { unless } from '#lib/base/errors.js';
import { findOnPath } from '#lib/base/run-tool.js';
import { isAtLeast } from '#lib/firecracker/binary.js';
import { makeOverlayDisk } from '#lib/images/index.js';
import { defaultDiskMiB } from '#lib/sandbox/build-options.js';
import { prepareRoot } from '#lib/sandbox/root-drives.js';
import { bareProbe, bootVm, mib, probeOf } from '../guest.js';
import { madeUpLayer } from '../images/layers.js';
import { type PushedLayer, Registry } from '../images/registry.js';
import { effort, type Lab, openHost, type Suite, scratch } from '../lab.js';
import { atLeast, atMost, type Row } from '../results.js';
import { type Figures, sample, single, summarise, times } from '../sampling.js';

interface Setting {
  lab: Lab;
  registry: Registry;
  kernel: string;
}

/** Passes for a kernel with every driver built in. The figures are about roots, and the probe guest boots on them. */
const standInKernel = [
  `\x7fELF\x02\x01\x01${'\0'.repeat(11)}\x3e${'\0'.repeat(45)}Linux version 6.12.0 (bench)`,
  ...[
    'virtio-mmio',
    'virtio_blk',
    'vmw_vsock_virtio_transport',
    'EXT4-fs',
    'overlayfs: ',
    'nd_pmem',
    'virtio_pmem',
    '',
  ],
].join('\0');

/** What images on one base cost to prepare and to store, and what their devices cost a start. */
export const imagesSuite: Suite = async (lab) => {
  await using dir = await scratch(lab.diskDir);
  await using opened = await openHost(lab);
  if (!(await findOnPath('skopeo')) || !isAtLeast(opened.host.firecracker.version, '1.16.0')) {
    lab.progress('skipped, since it needs skopeo and Firecracker 1.16');
    return { tables: [], targets: [] };
  }
  using registry = await Registry.open(dir.path);
  const setting = { lab, registry, kernel: join(dir.path, 'kernel') };
  await writeFile(setting.kernel, standInKernel, 'latin1');

  lab.progress('making the images');
  const base = await registry.pushLayer(
    await (lab.base ? readFile(lab.base) : madeUpLayer('usr', lab.quick ? 200 : 6000)),
  );
  const own: PushedLayer[] = [];
  for (let index = 0; index < (lab.quick ? 2 : 20); index++) {
    own.push(await registry.pushLayer(await madeUpLayer(`opt/app${index}`, lab.quick ? 20 : 100)));
  }
  const references = own.map((layer, index) => registry.pushImage(`app${index}`, [base, layer]));
  const labels = { base: lab.base ? 'given by --base' : 'made up', images: references.length };

  const preparing = await firstAndSecond(setting, references);
  const storedMiB = await storageFor(setting, references);
  const [baseMiB, ownMiB] = [base.tarBytes / mib, own.reduce((sum, { tarBytes }) => sum + tarBytes, 0) / mib];
  const sizes = { baseMiB: single(baseMiB), ownMiB: single(ownMiB), storedMiB: single(storedMiB) };
  return {
    tables: [
      { title: 'Preparing a root from a registry', rows: [{ labels, figures: preparing }] },
      { title: 'Storage for images on one base', rows: [{ labels, figures: sizes }] },
      { title: 'A start by the number of layers', rows: await startsByLayers(setting, opened.host) },
    ],
    targets: [
      atMost(
        1.15,
        `Storage for ${own.length} images, over the base and their own files`,
        storedMiB / (baseMiB + ownMiB),
      ),
      atLeast(
        10,
        'Preparing the first image, over the second',
        preparing.firstMs.p50 / preparing.secondMs.p50,
      ),
    ],
  };
};

/** Runs `use` on what `buildImage` would boot from. */
async function withRoot<Result>(
  { kernel }: Setting,
  host: Host,
  from: string,
  use: (drives: DriveOptions[], dir: string) => Promise<Result>,
): Promise<Result> {
  await using dir = await scratch(join(host.dir, '..'));
  return await use((await prepareRoot(host.dir, dir.path, { from, kernel, name: 'image' })).drives, dir.path);
}

function firstAndSecond(
  setting: Setting,
  [first = '', second = '']: readonly string[],
): Promise<Figures<`${'first' | 'second'}${'Ms' | 'PulledMiB'}`>> {
  const { lab, registry } = setting;
  lab.progress('the first image and the second');
  return sample(effort(lab, 5), async () => {
    await using opened = await openHost(lab, { dir: lab.diskDir });
    const measure = (from: string): Promise<[number, number]> => {
      const [start, sent] = [performance.now(), registry.sentBytes];
      return withRoot(setting, opened.host, from, async () => [
        performance.now() - start,
        (registry.sentBytes - sent) / mib,
      ]);
    };
    const [[firstMs, firstPulledMiB], [secondMs, secondPulledMiB]] = [
      await measure(first),
      await measure(second),
    ];
    return { firstMs, secondMs, firstPulledMiB, secondPulledMiB };
  });
}

/** How much a store grows when each image is kept as a snapshot, with its root and an empty default disk. */
async function storageFor(setting: Setting, references: readonly string[]): Promise<number> {
  const { lab } = setting;
  lab.progress(`keeping ${references.length} images`);
  await using opened = await openHost(lab, { dir: lab.diskDir });
  const { host } = opened;
  const before = await allocatedBytes(host.dir);
  for (const [index, from] of references.entries()) {
    await withRoot(setting, host, from, async (drives, dir) => {
      const disk = { id: 'disk', path: join(dir, 'disk'), copy: true };
      await makeOverlayDisk(disk.path, defaultDiskMiB);
      await using vm = await bootVm(host, bareProbe, 32, [...drives, disk]);
      await (await vm.snapshot({ name: `image${index}` })).close();
    });
  }
  return ((await allocatedBytes(host.dir)) - before) / mib;
}

async function startsByLayers(setting: Setting, host: Host): Promise<Row[]> {
  const { lab, registry } = setting;
  lab.progress('starts by the number of layers');
  const counts = lab.quick ? [0, 3] : [0, 1, 3, 120];
  const layers = await Promise.all(
    times(Math.max(...counts), async (index) => registry.pushLayer(await madeUpLayer(`${index}`, 20))),
  );
  const empty = await registry.pushLayer(await madeUpLayer('empty', 1));
  const cases = [];
  for (const count of counts) {
    const name = `layers${count}`;
    const from = registry.pushImage(name, [empty, ...layers.slice(0, count)]);
    const devices = await withRoot(setting, host, from, async (drives) => {
      await using vm = await bootVm(host, bareProbe, 32, drives);
      await (await vm.snapshot({ name })).close();
      return drives.length;
    });
    cases.push({ name, labels: { layers: count, devices }, samples: [] as number[] });
  }
  for (let turn = 0; turn < (lab.quick ? 1 : 30); turn++) {
    for (const { name, samples } of cases) {
      await host.warm({ count: 1 });
      const start = performance.now();
      await using fork = await host.restore(name);
      await Promise.all(fork.children.map((child) => probeOf(child).ping()));
      samples.push(performance.now() - start);
    }
  }
  return cases.map(({ labels, samples }) => ({ labels, figures: { restoreToReplyMs: summarise(samples) } }));
}

/** As du: a file with several names counts once. */
async function allocatedBytes(dir: string): Promise<number> {
  const sizes = new Map<number, number>();
  for (const name of await readdir(dir, { recursive: true })) {
    const status = await lstat(join(dir, name)).catch(unless('ENOENT'));
    if (status) sizes.set(status.ino, 512 * status.blocks);
  }
  return [...sizes.values()].reduce((sum, bytes) => sum + bytes, 0);
}
