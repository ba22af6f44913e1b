// The rules that the database itself enforces, on a real PostgreSQL.
import { beforeEach, describe, expect, test } from 'vitest';
import { newId } from '#lib/base/ids.js';
import { startPostgres, whyNoPostgres } from '#lib/bench/fleet/postgres.js';
import { forgetOld } from '#lib/fleet/jobs.js';
import { Database } from '#lib/fleet/tables/database.js';
import * as hosts from '#lib/fleet/tables/hosts.js';
import * as lineage from '#lib/fleet/tables/lineage.js';
import * as rows from '#lib/fleet/tables/sandboxes.js';
import * as snapshots from '#lib/fleet/tables/snapshots.js';
import { atEnd, shared } from '../lifetime.js';

describe.skipIf(whyNoPostgres)(`the tables${whyNoPostgres ? ` (skipped: ${whyNoPostgres})` : ''}`, () => {
  const opened = shared(async () => {
    const server = await startPostgres();
    const db = new Database(server.url, { timeoutMs: 100_000 });
    atEnd(() => db.close().finally(() => server[Symbol.asyncDispose]()));
    await Promise.all([db.migrate(), db.migrate(), db.migrate()]);
    return db;
  });
  let db: Database;
  beforeEach(async () => {
    db = opened();
    const tables = ['sandboxes', 'cached', 'checkpoints', 'names', 'objects', 'records', 'hosts'];
    for (const table of tables) await db.query(`DELETE FROM vmfork.${table}`);
  });

  const common = { memoryMiB: 10, origin: 'x', source: 'snap-0', needs: ['snap-0'], facts: {} };
  const addHost = (id, more = {}, leaseMs = 600_000) => {
    const member = { id, name: id, address: '', port: 1, version: '', origin: 'x' };
    return hosts.join(db, { ...member, capacityMiB: 1000, availableMiB: 1000, ...more }, leaseMs);
  };
  const claim = async (host, more = {}) =>
    (await rows.claimNew(db, host, [{ id: newId('vm'), ...more }], common))[0];
  const reserved = async () => (await hosts.listHosts(db, true)).map(({ reservedMiB }) => reservedMiB);

  test('claims that race never exceed a capacity, and one start is all or none', async () => {
    await addHost('a', { capacityMiB: 205 });
    const results = await Promise.allSettled(Array.from({ length: 30 }, () => claim('a')));
    expect(results.flatMap(({ reason }) => reason?.code ?? [])).toEqual(Array(10).fill('RESOURCE_LIMIT'));
    await rows.end(db, results.find(({ value }) => value).value, 'killed');
    const two = rows.claimNew(db, 'a', [{ id: 'one' }, { id: 'two' }], common);
    await expect(two).rejects.toMatchObject({ code: 'RESOURCE_LIMIT' });
    expect([await reserved(), await rows.getSandbox(db, 'one')]).toEqual([[190], undefined]);
  });

  test('a paused sandbox gets one owner, and its former one can change nothing', async () => {
    const names = ['a', 'b', 'c', 'd'];
    for (const name of names) await addHost(name);
    const first = await claim('a');
    expect(await rows.claimPaused(db, 'b', first.id)).toBeUndefined();
    expect(await rows.release(db, { ...first, host: 'b' }, 'snap-1', {})).toBe(false);
    expect(await rows.release(db, first, 'snap-1', {})).toBe(true);
    const winners = (await Promise.all(names.map((name) => rows.claimPaused(db, name, first.id)))).filter(
      Boolean,
    );
    expect(winners).toMatchObject([{ epoch: 2, saved: 'snap-1' }]);

    const stale = { ...winners[0], epoch: 1 };
    expect([await rows.release(db, stale, 'snap-2', {}), await rows.end(db, stale, 'killed')]).toEqual([
      false,
      false,
    ]);
    await rows.unclaim(db, winners[0]);
    expect(await rows.getSandbox(db, first.id)).toMatchObject({ state: 'paused', saved: 'snap-1' });
    expect(await reserved()).toEqual([0, 0, 0, 0]);
  });

  test('a dead host loses what it ran, even claims that raced its death, and can write no more', async () => {
    await addHost('a', {}, -1);
    await addHost('b');
    const [paused, running] = [await claim('a'), await claim('a')];
    await rows.release(db, paused, 'snap-1', {});
    const racing = Promise.allSettled(Array.from({ length: 20 }, () => claim('a')));
    await expect.poll(() => hosts.declareExpiredDead(db), { timeout: 100_000, interval: 1 }).toEqual(['a']);
    await racing;
    expect(await rows.ownedBy(db, 'a')).toEqual([]);
    expect(await hosts.renew(db, 'a', 1, 1000)).toBe(false);
    expect(await rows.release(db, running, 'snap-2', {})).toBe(false);
    await expect(rows.claimPaused(db, 'a', paused.id)).rejects.toThrow('lost its lease');
    expect(rows.toEntry(await rows.getSandbox(db, running.id)).state).toBe('lost');
    expect(await rows.claimPaused(db, 'b', running.id)).toBeUndefined();
    expect(await rows.claimPaused(db, 'b', paused.id)).toMatchObject({ host: 'b' });
  });

  test('placement wants a matching host with room, and the most memory, with a bonus for the snapshot', async () => {
    await addHost('other', { origin: 'y', availableMiB: 9000 });
    await addHost('silent', { availableMiB: 9000 }, -1);
    await addHost('draining', { availableMiB: 9000 });
    await hosts.setState(db, 'draining', 'draining');
    await addHost('small', { capacityMiB: 9, availableMiB: 9000 });
    for (const [name, availableMiB] of Object.entries({ cached: 900, full: 5, large: 2000, middle: 1000 }))
      await addHost(name, { availableMiB });
    for (const name of ['cached', 'full']) await snapshots.addObject(db, name, { id: 'snap-0' });
    const order = [];
    const next = () => hosts.choose(db, { origin: 'x', memoryMiB: 10, snapshot: 'snap-0' }, order);
    for (let best = await next(); best; best = await next()) order.push(best.id);
    expect(order).toEqual(['large', 'cached', 'middle', 'full']);
    const beside = await hosts.choose(db, { origin: 'x', memoryMiB: 10, snapshot: '', beside: 'middle' }, []);
    expect(beside).toEqual({ id: 'middle', room: 100 });
  });

  test('an image that can boot again goes last to a host that has yet to do so', async () => {
    await addHost('matching', { availableMiB: 100 });
    await addHost('fresh', { origin: 'y', availableMiB: 9000 });
    await addHost('booted', { origin: 'y' });
    await snapshots.addObject(db, 'booted', { id: 'snap-0' }, true);
    const order = [];
    const next = () => hosts.choose(db, { origin: 'x', memoryMiB: 10, snapshot: 'snap-0' }, order);
    for (let best = await next(); best; best = await next()) order.push(best.id);
    expect(order).toEqual(['booted', 'matching', 'fresh']);
  });

  test('the deadline of a paused sandbox ends it, or only ends its waking', async () => {
    await addHost('a');
    const due = { expiresAt: new Date(1000).toISOString(), interrupted: true };
    const ids = [];
    for (const facts of [due, { ...due, onExpiry: 'suspend' }, { expiresAt: new Date(3000).toISOString() }]) {
      const row = await claim('a');
      await rows.release(db, row, 'snap-1', facts);
      ids.push(row.id);
    }
    await rows.expirePaused(db, new Date(2000));
    const after = await Promise.all(ids.map((id) => rows.getSandbox(db, id)));
    expect(after.map(({ state }) => state)).toEqual(['ended', 'paused', 'paused']);
    expect(after[1].facts).toEqual({ onExpiry: 'suspend' });
  });

  test('an object is unused only once no name, sandbox or checkpoint needs it', async () => {
    await addHost('a');
    for (const id of ['snap-0', 'snap-1', 'snap-2', 'snap-3', 'snap-4'])
      await snapshots.addObject(db, 'a', { id });
    await claim('a');
    await rows.release(db, await claim('a'), 'snap-1', {});
    await snapshots.addName(db, 'snap-2', 'kept');
    await snapshots.addCheckpoint(db, { id: 'snap-9', host: 'a', needs: ['snap-3'] }, '2999-01-01');
    expect(await snapshots.findUnused(db, 600_000)).toEqual([]);
    expect(await snapshots.findUnused(db, 0)).toEqual(['snap-4']);
    await snapshots.addObject(db, 'a', { id: 'snap-4' });
    expect(await snapshots.removeObject(db, 'snap-4')).toBe(false);
  });

  test("the lineage's filters and order are a store's, and users' text stays text", async () => {
    const key = "x'); DROP TABLE vmfork.records; --";
    const values = { a: 2, b: 10, c: 'B', d: 'a', e: [1], f: undefined };
    for (const [id, value] of Object.entries(values))
      await lineage.recordSnapshot(db, {
        id,
        parent: id === 'a' ? null : id === 'b' ? 'a' : 'b',
        metadata: { [key]: value },
      });
    const ids = async (records) => (await records).map(({ id }) => id).join('');
    const where = (test) => ids(lineage.findRecords(db, { metadata: { [key]: test } }));
    const tests = [{ gt: 2 }, { lte: 'B' }, [1], { ne: 2 }, { in: [10, 'a'] }, { exists: false }];
    expect(await Promise.all(tests.map(where))).toEqual(['b', 'c', 'e', 'bcdef', 'bd', 'f']);
    expect(await ids(lineage.findRecords(db, { orderBy: key, descending: true }))).toBe('badcef');
    expect(await ids(lineage.findRecords(db, { under: 'a', kept: false, limit: 2 }))).toBe('bc');
    expect([await ids(lineage.ancestors(db, 'e')), await ids(lineage.descendants(db, 'a', 1))]).toEqual([
      'ba',
      'b',
    ]);
    await expect(lineage.updateRecord(db, 'a', { text: '\0' })).rejects.toThrow(TypeError);
  });

  test('a sweep forgets sandboxes that ended a week ago, and keeps their lineage', async () => {
    await addHost('a');
    const [old, recent, running] = [await claim('a'), await claim('a'), await claim('a')];
    for (const row of [old, recent]) await rows.end(db, row, 'killed');
    await db.query(`UPDATE vmfork.sandboxes SET ended_at = now() - interval '8 days' WHERE id = $1`, old.id);
    await forgetOld(db);
    const left = await Promise.all([old, recent, running].map(({ id }) => rows.getSandbox(db, id)));
    expect(left.map(Boolean)).toEqual([false, true, true]);
    expect(await lineage.getRecord(db, old.id)).toMatchObject({ ended: { reason: 'killed' } });
  });

  test('a schema from a later release is refused', async () => {
    await db.query('INSERT INTO vmfork.migrations VALUES (1000)');
    await expect(db.migrate()).rejects.toMatchObject({ code: 'UNSUPPORTED_VERSION' });
  });
});
