// Where a sandbox's writes go, and what happens when no room is left there.
import { beforeAll, describe, expect, test } from 'vitest';
import type { Host } from 'vmfork';
import type { Sandbox } from 'vmfork/sandbox';
import { guestTimeoutMs } from './fixtures.js';
import { create, debian, image, openHost, sh } from './sandboxes.js';

let host: Host;
beforeAll(async () => {
  host = await openHost();
  return () => host.close();
});

test('by default, the root and /tmp lie on a thin disk of 32 GiB', async () => {
  const box = await create(host, await debian(host));
  const [root, tmp, mode] = (await sh(box, 'stat -fc "%T %S %a" / /tmp; stat -c %a /tmp')).split('\n');
  expect([tmp, mode]).toEqual([root, '1777']);
  const [, blockBytes, available] = root.split(' ').map(Number);
  expect(blockBytes * available).toBeGreaterThan(31 * 2 ** 30);
  const { ownBytes, sharedBytes } = await (await host.snapshots.get('debian')).info();
  expect(ownBytes + sharedBytes).toBeLessThan(2 ** 29);
});

/** Large writes, and then small ones that take the last blocks. */
const fill = `mkdir -p /full; ! cat /dev/zero >>/full/large; sync
  for dir in /tmp /run /dev; do ! cat /dev/zero >$dir/large; done
  i=0; while echo x >/full/$$.$i; do i=$((i + 1)); done; sync`;

async function expectOwnIdentity(box: Sandbox): Promise<string> {
  const script = 'cat /proc/sys/kernel/hostname /etc/hostname /etc/machine-id; tail -n 1 /etc/hosts';
  const [inKernel, inFile, machineId, hosts] = (await sh(box, script)).split('\n');
  expect([inKernel, inFile, hosts]).toEqual([box.id, box.id, `127.0.1.1 ${box.id} # vmfork`]);
  return machineId;
}

describe.for([
  ['a disk', { name: 'full-disk', diskMiB: 16 }],
  ['memory', { name: 'full-memory', diskMiB: 0 }],
] as const)('with writes in %s and no room left', ([, options]) => {
  const slow = { timeout: 5 * guestTimeoutMs };
  const long = { ...slow, tags: ['long'] };
  async function full(): Promise<Sandbox> {
    const setup = [(box: Sandbox) => box.files.write('/kept', 'precious'), ['sh', '-c', fill]];
    return create(host, await image(host, { ...options, setup }));
  }

  test('a sandbox is created, forks and rolls back, each with its own identity', long, async () => {
    const parent = await full();
    await expect(parent.files.write('/new', 'x')).rejects.toMatchObject({ code: 'DISK_FULL' });
    await using fork = await parent.fork();
    const [child] = fork.children;
    const machineId = await expectOwnIdentity(child);
    expect(await expectOwnIdentity(parent)).not.toBe(machineId);
    await child.files.remove('/full/large');
    await child.files.write('/new', 'room again');
    await child.rollback(fork.snapshot);
    expect(await expectOwnIdentity(child)).toBe(machineId);
    expect(await child.files.exists('/full/large')).toBe(true);
  });

  test('a write that fails keeps the old file, and one that fits succeeds', slow, async () => {
    const box = await full();
    for (const length of [100_000, 600_000]) {
      await expect(box.files.write('/kept', Buffer.alloc(length))).rejects.toMatchObject({
        code: 'DISK_FULL',
      });
      expect(await box.files.read('/kept')).toBe('precious');
    }
    await box.files.write('/kept', 'fits');
    await box.files.write('/proc/sys/vm/drop_caches', '1');
    expect(await box.files.read('/kept')).toBe('fits');
  });
});
