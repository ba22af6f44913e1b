import { execFileSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { fileURLToPath } from 'node:url';
import { expect, test } from 'vitest';
import { canMount, tempDir, unless, works } from './setup.js';

const scenario = fileURLToPath(new URL('./full-disk.js', import.meta.url));

const hasImagesOf = (kind) =>
  works(`mkfs.${kind}`, '-V') &&
  readFileSync('/proc/filesystems', 'utf8').includes(kind) &&
  works('losetup', '--find');
const image = (kind, size) =>
  `truncate -s ${size} "$3/image" && mkfs.${kind} -q "$3/image" && mount -o loop "$3/image" "$2"`;

for (const [what, shortage, mount, isThere] of [
  ['tmpfs', 'blocks', 'mount -t tmpfs -o size=16m,nr_inodes=500 none "$2"', true],
  ['tmpfs', 'inodes', 'mount -t tmpfs -o nr_inodes=200 none "$2"', true],
  ['ext4', 'blocks', image('ext4', '32M'), hasImagesOf('ext4')],
  // The smallest that mkfs.xfs makes.
  ['XFS', 'blocks', image('xfs', '300M'), hasImagesOf('xfs')],
]) {
  const canRun = canMount && isThere;
  const title = `a store on ${what} without free ${shortage} says so, opens, and can be freed`;
  test.runIf(canRun)(`${title}${unless(canRun, `it needs root, and a way to mount ${what}`)}`, () => {
    // The mount is in a namespace of its own, so it ends with the scenario whatever happens.
    const command = ['sh', '-c', `${mount} && exec "$0" "$@"`, process.execPath, scenario];
    const args = ['--mount', ...command, tempDir(), tempDir(), shortage];
    expect(execFileSync('unshare', args, { encoding: 'utf8' })).toBe('done\n');
  });
}
