// Boots built images under plain QEMU. `npm run test:linux` runs this, with or without Firecracker.
import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { hasCode } from '#lib/base/errors.js';
import { findTool, runTool } from '#lib/base/run-tool.js';
import { type BootFiles, makeOverlayDisk, prepareBootFiles } from '#lib/images/index.js';
import { guestKernelPackage } from '../../scripts/linux-suite/debian.mjs';
import { qemuTool } from '../../scripts/linux-suite/qemu.mjs';
import { debugfs, needing, saved, scratch } from './harness.js';
import { dockerSave, tarOf } from './samples.js';

let { title, skip } = await needing('plain QEMU', qemuTool.program, 'busybox', 'dpkg-deb');
const kernelPackage = skip
  ? ''
  : await guestKernelPackage().catch((error) => {
      if (!hasCode(error, 'NOT_FOUND', 'TOOL_MISSING')) throw error;
      [title, skip] = [`${title} (skipped: ${error.message})`, true];
      return '';
    });

/** Its shell works only if the second layer's link, and the first one's mode, came through. */
async function busyboxImage(): Promise<string> {
  const content = readFileSync(await findTool({ program: 'busybox', debianPackage: 'busybox-static' }));
  const layers = [
    await tarOf([{ name: 'bin/busybox', content, mode: 0o755 }, { name: 'bin/sh' }]),
    await tarOf([{ name: 'bin/sh', type: 'symlink', linkname: 'busybox' }]),
  ];
  return saved(await dockerSave({ layers }));
}

function drive(id: string, path: string, readOnly: boolean): string[] {
  const file = path.replaceAll(',', ',,');
  const backing = `if=none,id=${id},file.driver=file,file.filename=${file},format=raw,readonly=${readOnly ? 'on' : 'off'}`;
  return ['-drive', backing, '-device', `virtio-blk-pci,drive=${id}`];
}

function selfTest(files: BootFiles, signal: AbortSignal, overlay?: string): Promise<string> {
  const bootArgs = `${files.bootArgs} vmfork.selftest${overlay ? ' vmfork.overlay=/dev/vdb' : ''}`;
  const args = [
    ['-machine', 'q35,sata=off,smbus=off', '-accel', 'tcg', '-cpu', 'max', '-m', '256'],
    ['-nodefaults', '-nic', 'none', '-display', 'none', '-no-reboot', '-serial', 'stdio'],
    ['-kernel', files.kernel, '-initrd', files.initrd, '-append', bootArgs],
    drive('root', files.root, true),
    overlay ? drive('overlay', overlay, false) : [],
  ];
  return runTool(qemuTool, args.flat(), { signal });
}

function expectSuccess(output: string): void {
  expect(output).toMatch(/vmfork-agent ready.*selftest shell: ok.*selftest passed/s);
  expect(output).not.toContain('finit_module');
}

describe.skipIf(skip)(title, () => {
  test('boots a container image with the kernel of a Debian package', async ({ signal }) => {
    const options = { from: await busyboxImage(), kernel: kernelPackage, dir: scratch(), signal };
    expectSuccess(await selfTest(await prepareBootFiles({ ...options, root: 'block' }), signal));
  });

  test('boots a vmlinuz with its modules, and sends writes to a disk', async ({ signal }) => {
    const dir = scratch();
    await runTool({ program: 'dpkg-deb', debianPackage: 'dpkg' }, ['--extract', kernelPackage, dir]);
    const vmlinuz = readdirSync(join(dir, 'boot')).find((name) => name.startsWith('vmlinuz')) as string;
    const options = { from: await busyboxImage(), kernel: join(dir, 'boot', vmlinuz), dir, signal };
    const disk = join(dir, 'disk');
    await makeOverlayDisk(disk, 64);
    expectSuccess(await selfTest(await prepareBootFiles({ ...options, root: 'block' }), signal, disk));
    // The image has no /proc, so the agent had to make it.
    expect(await debugfs(disk, 'ls -p /upper')).toContain('/proc/');
  });
});
