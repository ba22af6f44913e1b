// What a Linux guest frees goes back to the host, with default settings.
import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import { expect, onTestFinished, test, vi } from 'vitest';
import { guestTimeoutMs } from './fixtures.js';
import { create, debian, openHost, privateMiB, sh } from './sandboxes.js';

test('100 MiB that are written and freed go back and stay out of snapshots, and forks stay live', async ({
  annotate,
}) => {
  await using host = await openHost();
  const swallowed = [];
  const note = (message) => swallowed.push(message);
  subscribe('vmfork:error', note);
  onTestFinished(() => void unsubscribe('vmfork:error', note));
  const box = await create(host, await debian(host));
  await box.files.write('/dev/shm/kept', 'kept');
  const before = await privateMiB(box);
  await sh(box, 'yes | head -c 100M >/dev/shm/ballast');
  const full = await privateMiB(box);
  expect(full - before).toBeGreaterThan(90);
  await box.files.remove('/dev/shm/ballast');

  // At once, before the guest can have reported much.
  await using snapshot = await box.snapshot();
  const { ownBytes } = await snapshot.info();
  expect(ownBytes / 2 ** 20).toBeLessThan(25);
  // A listing that ran on through the addresses of the root's pmem would have timed out.
  expect(swallowed).toEqual([]);
  await using fork = await box.fork();
  expect(fork).toMatchObject({ strategy: 'live', memory: 'shared', fallback: undefined });
  const after = await vi.waitFor(
    async () => {
      const mib = await privateMiB(box);
      expect(mib).toBeLessThan(before + 15);
      return mib;
    },
    { timeout: guestTimeoutMs, interval: 500 },
  );
  // The child takes the same pages into use again.
  const reuse = 'yes | head -c 20M >/dev/shm/again; uniq /dev/shm/again; cat /dev/shm/kept';
  expect(await sh(fork.children[0], reuse)).toBe('y\nkept');
  const sizes = [before, full, after, ownBytes / 2 ** 20].map((mib) => mib.toFixed(1));
  await annotate(`Private MiB before, full and after, and the snapshot's: ${sizes.join(', ')}`);
  await host.snapshots.delete(snapshot.id);
});
