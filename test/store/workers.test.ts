// No restore waits for a query or a lock, every wait obeys its signal, and a dead worker is replaced.
import { setMaxListeners } from 'node:events';
import { tmpdir } from 'node:os';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Worker } from 'node:worker_threads';
import { expect, onTestFinished, test, vi } from 'vitest';
import { indexCanLackRoom } from '#lib/store/catalog/sqlite/wal-index.js';
import { reopen, reportedErrors, runSql, testStore, unless } from './setup.js';
import { bytesOf, capture, fill, keep, keptFiles, memoryOf, sha256 } from './states.js';

const content = sha256(bytesOf(8, fill(0, 8, 1)));
const soon = () => ({ signal: AbortSignal.timeout(100) });

async function withSnapshotAndSleeper() {
  const store = await testStore();
  await keep(store, 'a', 8, fill(0, 8, 1));
  await store.suspend('vm', (await capture(store, 8, fill(0, 8, 2))).state, null);
  return reopen(store);
}

test('a restore, a wake and a keep overtake queries of 200,000 records, which can be aborted', async () => {
  const store = await withSnapshotAndSleeper();
  await runSql(
    store.dir,
    `WITH RECURSIVE counted (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM counted WHERE n < 200000)
     INSERT INTO nodes (id, kind, created_at, metadata) SELECT 'n' || n, 'run', n, json_object('n', n) FROM counted`,
  );
  const filter = { orderBy: 'n', descending: true, limit: 1 };
  const controller = new AbortController();
  setMaxListeners(0, controller.signal);
  const queries = Array.from({ length: 50 }, () =>
    store.lineage.find(filter, { signal: controller.signal }).catch((error) => error.code),
  );
  expect(await Promise.race(queries)).toMatchObject([{ id: 'n200000' }]);

  expect(await memoryOf(store, 'a')).toBe(content);
  await using claim = await store.claimSuspended('vm');
  await claim.commit();
  await keep(store, 'b', 8, fill(0, 8, 3));
  controller.abort();
  // With one queue, all of them would have been answered first.
  expect(await Promise.all(queries)).toContain('ABORTED');
});

test("under another process's write lock a restore works, and every write obeys its signal", async () => {
  const store = await withSnapshotAndSleeper();
  const unkept = await capture(store, 8, fill(0, 8, 3));
  const files = keptFiles(store.dir);
  const holder = await runSql(store.dir, 'BEGIN IMMEDIATE');

  const writes = [
    () => unkept.keep({ name: 'b', ...soon() }),
    () => store.suspend('other', unkept.state, null, soon()),
    () => store.claimSuspended('vm', soon()),
    () => store.discardSuspended('vm', soon()),
    () => store.snapshots.delete('a', soon()),
    () => store.lineage.update('a', { reward: 1 }, soon()),
    () => store.gc(soon()),
  ];
  for (const write of writes) await expect(write(), String(write)).rejects.toMatchObject({ code: 'ABORTED' });
  store.record({ id: 'late', kind: 'snapshot', parent: null });
  const patient = unkept.keep({ name: 'patient' });
  for (const call of [...writes, () => store.lineage.find({}, soon()), () => store.lineage.prune({}, soon())])
    await expect(call(), String(call)).rejects.toMatchObject({ code: 'ABORTED' });

  const second = await testStore(store.dir);
  for (const each of [store, second]) {
    expect(await memoryOf(each, 'a')).toBe(content);
    await each.flatFile((await each.snapshots.get('a')).state);
    expect(await each.snapshots.list()).toMatchObject([{ name: 'a' }]);
    expect(await each.listSuspended()).toMatchObject([{ vm: 'vm' }]);
  }
  await second.close();
  expect(keptFiles(store.dir)).toEqual(files);

  await holder.kill();
  await patient;
  expect(await store.snapshots.list()).toMatchObject([{ name: 'a', metadata: {} }, { name: 'patient' }]);
  expect(await store.listSuspended()).toMatchObject([{ vm: 'vm' }]);
  expect((await store.lineage.get('late')).id).toBe('late');
});

test('a wake that is aborted under the lock ends, and can be tried again', async () => {
  const store = await withSnapshotAndSleeper();
  const aborted = await store.claimSuspended('vm');
  const holder = await runSql(store.dir, 'BEGIN IMMEDIATE');
  await expect(aborted.commit(soon())).rejects.toMatchObject({ code: 'ABORTED' });
  await aborted.close();
  const claiming = store.claimSuspended('vm');
  await sleep(100);
  await holder.kill();
  const claim = await claiming;
  await claim.commit();

  // Nor does the end of the woken VM wait for the lock.
  const next = await runSql(store.dir, 'BEGIN IMMEDIATE');
  await claim.close();
  expect(keptFiles(store.dir)).toHaveLength(2);
  await next.kill();
  await vi.waitFor(() => expect(keptFiles(store.dir)).toHaveLength(1), { timeout: 60_000 });
});

const hasThreads = !indexCanLackRoom(tmpdir());
const needsThreads = unless(hasThreads, 'on this file system the workers are processes');
test.runIf(hasThreads)(
  `workers that die are reported and replaced, and no record is lost${needsThreads}`,
  async () => {
    const workers: Worker[] = [];
    const collect = (worker: Worker) => void workers.push(worker);
    process.on('worker', collect);
    onTestFinished(() => void process.off('worker', collect));
    const [store, reported] = [await testStore(), reportedErrors()];

    for (const name of ['a', 'b']) {
      await keep(store, name, 8, fill(0, 8, 1));
      await store.lineage.roots();
      expect(workers).toHaveLength(3);
      await Promise.all(workers.splice(0).map((worker) => worker.terminate()));
      store.record({ id: `after ${name}`, kind: 'snapshot', parent: null });
      expect(await memoryOf(store, name)).toBe(content);
    }
    expect(reported.map(({ error }) => error.code)).toEqual(Array(6).fill('SYSTEM_ERROR'));
    expect(await (await reopen(store)).lineage.roots()).toHaveLength(4);
  },
);
