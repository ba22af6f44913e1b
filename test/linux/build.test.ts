// From a directory that holds one program to running sandboxes.
import { execFileSync } from 'node:child_process';
import * as fs from 'node:fs';
import { join } from 'node:path';
import { beforeAll, expect, onTestFinished, test } from 'vitest';
import type { Host } from 'vmfork';
import { buildImage } from 'vmfork/sandbox';
import { findTool } from '#lib/base/run-tool.js';
import { scratch } from '../images/harness.js';
import { fixtures, isEmulated, runDir } from './fixtures.js';
import { create, openHost, patient, patientBuild } from './sandboxes.js';

const built = { steps: [] as string[], output: '' };
let host: Host;
beforeAll(async () => {
  host = await openHost();
  const from = join(runDir(), 'busybox');
  for (const dir of ['bin', 'etc/vmfork']) fs.mkdirSync(join(from, dir), { recursive: true });
  fs.copyFileSync(
    await findTool({ program: 'busybox', debianPackage: 'busybox-static' }),
    join(from, 'bin/sh'),
  );
  const config = { env: ['GREETING=hello'], workdir: '/srv', user: '1234:1234' };
  fs.writeFileSync(join(from, 'etc/vmfork/image.json'), JSON.stringify(config));
  await buildImage(host, {
    ...{ from, name: 'busybox', kernel: fixtures().vmlinux, ...patientBuild },
    ...{ memoryMiB: 192, diskMiB: 16 },
    setup: ['echo $GREETING', (box) => box.files.write('prepared', 'by a function')],
    onProgress: ({ step }) => built.steps.push(step),
    onOutput: (text) => (built.output += text),
  });
  fs.rmSync(from, { recursive: true });
  return () => host.close();
});

test("a sandbox of a built image has the image's ENV, WORKDIR, USER and set-up", async () => {
  const steps = ['kernel', 'unpack', 'filesystem', 'boot', 'setup', 'setup', 'snapshot'];
  expect(built).toEqual({ steps, output: 'hello\n' });
  const box = await create(host, 'busybox');
  const { stdout } = await box.commands.run('echo $GREETING $PWD $(id -u) $(cat prepared)', patient);
  expect(stdout).toBe('hello /srv 1234 by a function\n');
});

const reason = isEmulated
  ? ''
  : ' (skipped: it mounts a file system, which it does only in the emulated host)';
test.skipIf(!isEmulated)(
  `an exported image runs in a store on XFS, where cloned disks are reflinked${reason}`,
  { tags: ['long'] },
  async () => {
    const dir = scratch();
    const [archive, device, mounted] = ['image.tgz', 'xfs', 'mounted'].map((name) => join(dir, name));
    await host.snapshots.export('busybox', archive);
    const script = 'truncate -s 1G "$1"; /sbin/mkfs.xfs -q "$1"; mkdir "$2"; mount -o loop "$1" "$2"';
    execFileSync('sh', ['-ec', script, 'sh', device, mounted]);
    onTestFinished(() => void execFileSync('umount', ['--lazy', mounted]));

    await using other = await openHost({ dir: join(mounted, 'store'), disks: 'cloned' });
    await (await other.snapshots.import({ archive, name: 'imported' })).close();
    await other.gc();
    await using fork = await (await create(other, 'imported')).fork();
    expect(fork.disks).toMatchObject([{ id: 'disk', reflinked: true, copiedBytes: 0 }]);
    const [child] = fork.children;
    await child.commands.run('echo 1 >/proc/sys/vm/drop_caches', { user: '0', ...patient });
    expect(await child.files.read('prepared')).toBe('by a function');
  },
);
