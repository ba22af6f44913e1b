import { statSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { reopen, scriptArguments, startNode, testStore } from './setup.js';
import { bytesOf, capture, fill, keptFiles, page, sha256 } from './states.js';

async function withSleeper() {
  const store = await testStore();
  store.record({ id: 'run-1', kind: 'run', parent: null, vm: 'vm-1', name: 'sleeper' });
  await store.suspend('vm-1', (await capture(store, 8, fill(0, 8, 1))).state, { note: 1 });
  return reopen(store);
}

test('a suspended VM survives gc, and wakes once', async () => {
  const store = await withSleeper();
  await store.gc();
  expect(await store.snapshots.list()).toEqual([]);
  expect(await store.listSuspended()).toMatchObject([
    { vm: 'vm-1', name: 'sleeper', info: { note: 1 }, memoryBytes: 8 * page },
  ]);

  const results = await Promise.allSettled([store.claimSuspended('sleeper'), store.claimSuspended('vm-1')]);
  expect(results.map((each) => each.reason?.code).sort()).toEqual(['INVALID_STATE', undefined]);
  const first = results.find((each) => each.value).value;
  await expect(store.discardSuspended('vm-1')).rejects.toMatchObject({ code: 'INVALID_STATE' });
  await first.close();

  const claim = await store.claimSuspended('vm-1');
  await expect(first.commit()).rejects.toMatchObject({ code: 'CLOSED' });
  expect(await store.listSuspended()).toHaveLength(1);
  await claim.commit();
  await expect(store.claimSuspended('vm-1')).rejects.toMatchObject({ code: 'NOT_FOUND' });
  expect(sha256(await claim.state.memory.read(0, 8 * page))).toBe(sha256(bytesOf(8, fill(0, 8, 1))));
  await claim.close();
  expect(keptFiles(store.dir)).toEqual([]);
});

test('suspending again writes only what has changed', async () => {
  const store = await withSleeper();
  const [base] = keptFiles(store.dir);
  const { ino } = statSync(join(store.dir, base));
  const claim = await store.claimSuspended('vm-1');
  await claim.commit();
  const next = await capture(store, claim, [[0, 2]]);
  await store.suspend('vm-1', next.state, null);
  await claim.close();
  expect(statSync(join(store.dir, base)).ino).toBe(ino);
  await expect(store.suspend('vm-1', next.state, null)).rejects.toMatchObject({ code: 'ALREADY_EXISTS' });
  await store.discardSuspended('sleeper');
  expect([await store.listSuspended(), keptFiles(store.dir)]).toEqual([[], []]);
});

test('a name that two suspended VMs share is refused', async () => {
  const store = await withSleeper();
  store.record({ id: 'run-2', kind: 'run', parent: null, vm: 'vm-2', name: 'sleeper' });
  await store.suspend('vm-2', (await capture(store, 1, [])).state, null);
  await expect(store.claimSuspended('sleeper')).rejects.toMatchObject({
    code: 'INVALID_STATE',
    vms: ['vm-1', 'vm-2'],
  });
});

test('the claim of a process that died lapses, unless it had finished', async () => {
  const store = await withSleeper();
  const claimant = (then) =>
    startNode(
      scriptArguments(
        `const claim = await (await t.openStore(args[0])).claimSuspended('vm-1');
      ${then}; console.log(claim.vm); process.stdin.resume();`,
        store.dir,
      ),
    );
  const first = claimant('');
  expect(await first.line()).toBe('vm-1');
  await expect(store.claimSuspended('vm-1')).rejects.toThrow(/another process/);
  await first.kill();

  const second = claimant('await claim.commit()');
  expect(await second.line()).toBe('vm-1');
  await second.kill();
  await expect(store.claimSuspended('vm-1')).rejects.toMatchObject({ code: 'NOT_FOUND' });
  expect((await store.gc()).freedBytes).toBeGreaterThan(8 * page);
  expect(keptFiles(store.dir)).toEqual([]);
});
