import { spawnSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { fileURLToPath } from 'node:url';
import { expect, test } from 'vitest';
import { canMount, tempDir, unless, works } from './setup.js';

const hasImagesOf = (kind) =>
  works(`mkfs.${kind}`, '-V') &&
  readFileSync('/proc/filesystems', 'utf8').includes(kind) &&
  works('losetup', '--find');
const image = (kind, size, options = '') =>
  `truncate -s ${size} "$3/image" && mkfs.${kind} -q ${options} "$3/image" && mount -o loop "$3/image" "$2"`;

/** The mount is in a namespace of its own, so it ends with the scenario whatever happens. */
function play(scenario, mount, ...args) {
  const script = fileURLToPath(new URL(scenario, import.meta.url));
  const command = ['sh', '-c', `${mount} && exec "$0" "$@"`, process.execPath, script];
  const { status, signal, stdout, stderr } = spawnSync(
    'unshare',
    ['--mount', ...command, tempDir(), tempDir(), ...args],
    { encoding: 'utf8' },
  );
  expect({ status, signal }, stderr).toEqual({ status: 0, signal: null });
  return stdout;
}

for (const [what, shortage, mount, isThere] of [
  ['tmpfs', 'blocks', 'mount -t tmpfs -o size=16m,nr_inodes=500 none "$2"', true],
  ['tmpfs', 'inodes', 'mount -t tmpfs -o nr_inodes=200 none "$2"', true],
  ['ext4', 'blocks', image('ext4', '32M', '-b 1024'), hasImagesOf('ext4')],
  // The smallest that mkfs.xfs makes.
  ['XFS', 'blocks', image('xfs', '300M'), hasImagesOf('xfs')],
]) {
  const canRun = canMount && isThere;
  const title = `a store on ${what} without free ${shortage} says so, opens, and can be freed`;
  test.runIf(canRun)(`${title}${unless(canRun, `it needs root, and a way to mount ${what}`)}`, () => {
    expect(play('./full-disk.js', mount, shortage)).toBe('done\n');
  });
}

// With room for one block of each page and no more, SQLite's mapped index can give SIGBUS.
const hasExt4 = canMount && hasImagesOf('ext4');
test.runIf(hasExt4)(
  `a new store on blocks of 1 KiB opens or finds the disk full, whatever room is left${unless(hasExt4, 'it needs root, and a way to mount ext4')}`,
  () => {
    expect(play('./nearly-full-disk.js', image('ext4', '8M', '-b 1024 -m 0'))).toBe('opened,DISK_FULL\n');
  },
);
