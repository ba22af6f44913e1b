// The examples that start from files or a socket that the reader has.
import { execFileSync } from 'node:child_process';
import { chmodSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { needing, readFromRoot } from '../images/harness.js';
import {
  builtIn,
  bzImage,
  kernelModule,
  release,
  rootTarOfFiles,
  vmlinux,
  writeFiles,
} from '../images/samples.js';
import { prepared } from './prepared.js';
import { runExample } from './run.js';
import { serveHub } from './services.js';
import { makeStage } from './stage.js';

test(`${prepared.attach.place} forks a VM that another program started, and leaves it running`, async () => {
  const { reports } = await runExample(await makeStage(), prepared.attach, {
    before: `import { Probe } from 'vmfork/testing';
      const owned = await prelude.bootByHand('firecracker');
      const guest = new Probe(owned);
      await guest.fill({ mib: 1, seed: 7 });`,
    after: `for (const each of [guest, ...fork.children.map((child) => new Probe(child))])
        await prelude.report(await each.checksum({ mib: 1 }));
      await owned.kill();`,
  });
  expect(reports).toEqual(Array(5).fill(reports[0]));
});

const { title, skip } = await needing('with a registry and a kernel package', 'skopeo', 'dpkg-deb');

describe.skipIf(skip)(title, () => {
  const kernel = vmlinux([...builtIn.boot, ...builtIn.dax]);
  const extra = ['fuse', 'tun', 'nf_tables'];
  const modulesIn = (initrd: string) => readFileSync(initrd, 'latin1').match(/(?<=modules\/\d+-)\w+/g) ?? [];

  async function stageWithSources() {
    const stage = await makeStage();
    const image = { layers: [await rootTarOfFiles({ version: '3.12' })], config: { WorkingDir: '/srv' } };
    writeFiles(stage.home, await serveHub({ 'python:3.12-slim': image }));
    const modules = `lib/modules/${release}`;
    const drivers = ['virtio_mmio', 'virtio_blk', 'vmw_vsock_virtio_transport', 'ext4', 'overlay'];
    const tree = writeFiles(join(stage.home, 'package'), {
      'DEBIAN/control':
        'Package: sample\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: none\n',
      'boot/vmlinuz': bzImage(kernel, 'gzip'),
      [`${modules}/modules.builtin`]: [...drivers, ...builtIn.dax].map((name) => `${name}.ko\n`).join(''),
      ...Object.fromEntries(extra.map((name) => [`${modules}/${name}.ko`, kernelModule()])),
    });
    chmodSync(join(tree, 'DEBIAN'), 0o755);
    execFileSync('dpkg-deb', ['-Zgzip', '--build', tree, join(stage.home, 'linux-image.deb')]);
    return stage;
  }

  test(`${prepared.bootFiles.place} makes the boot files`, async () => {
    const stage = await stageWithSources();
    const { reports } = await runExample(stage, prepared.bootFiles, {
      after: 'await prelude.report(files);',
    });
    const [files] = reports;
    const root = join(stage.home, 'python/root.ext4');
    expect(files).toMatchObject({ root, rootKind: 'pmem', config: { workdir: '/srv' } });
    expect(await readFromRoot(files, '/version')).toBe('3.12');
    expect(readFileSync(files.kernel)).toEqual(kernel);
    expect(modulesIn(files.initrd)).toEqual([]);
  });

  test(`${prepared.extraModules.place} puts the modules into the initrd`, async () => {
    const stage = await stageWithSources();
    await runExample(stage, prepared.extraModules);
    expect(modulesIn(join(stage.home, 'initrd.cpio'))).toEqual(extra);
  });
});
