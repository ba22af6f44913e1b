import { statSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { reopen, scriptArguments, startNode, testStore } from './setup.js';
import { capture, seeded } from './states.js';

const ids = (records) => records.map(({ id }) => id);
const ended = { ended: { reason: 'killed' } };

/** root ─ s1 ─ a, b, c;  a ─ s2 ─ d;  and `other` on its own. */
async function family() {
  const store = await testStore();
  const run = (id, parent, metadata) => store.record({ id, kind: 'run', parent, vm: `vm-${id}`, metadata });
  run('root', null);
  store.record({ id: 's1', kind: 'snapshot', parent: 'vm-root', timings: { pauseMs: 1.23456 } });
  run('a', 's1', { reward: 0.9, task: 'x', tags: ['t'] });
  run('b', 's1', { reward: 0.1, task: 'x' });
  run('c', 's1', { reward: 'none', task: 'y' });
  store.record({ id: 's2', kind: 'snapshot', parent: 'a' });
  run('d', 's2', { reward: 0.5 });
  run('other', null);
  return store;
}

test('walks see what was recorded a moment ago', async () => {
  const { lineage } = await family();
  expect(ids(await lineage.ancestors('vm-d'))).toEqual(['s2', 'a', 's1', 'root']);
  expect(ids(await lineage.descendants('s1'))).toEqual(['a', 'b', 'c', 's2', 'd']);
  expect(ids(await lineage.descendants({ id: 'root' }, { maxDepth: 1 }))).toEqual(['s1']);
  expect(ids(await lineage.roots())).toEqual(['root', 'other']);
  expect((await lineage.commonAncestor('d', 'b')).id).toBe('s1');
  expect((await lineage.commonAncestor('d', 'a')).id).toBe('a');
  expect(await lineage.commonAncestor('d', 'other')).toBeNull();
  const shape = ({ id, children }) => (children.length > 0 ? { [id]: children.map(shape) } : id);
  expect(shape(await lineage.tree('s1'))).toEqual({ s1: [{ a: [{ s2: ['d'] }] }, 'b', 'c'] });
  await expect(lineage.get('nobody')).rejects.toMatchObject({ code: 'NOT_FOUND' });
});

test('a record holds its times and its ending, and a VM stands for its latest run', async () => {
  let store = await family();
  const start = Date.now();
  store.amend('s1', { timings: { drainMs: 7 }, details: { strategy: 'live' } });
  store.amend('vm-b', { ended: { reason: 'exited', code: 3 } });
  store.record({ id: 'b2', kind: 'run', parent: 's1', vm: 'vm-b', name: 'second try' });
  store = await reopen(store);

  expect(await store.lineage.get('s1')).toEqual({
    id: 's1',
    kind: 'snapshot',
    parent: 'root',
    vm: null,
    name: null,
    createdAt: expect.any(String),
    ended: null,
    kept: false,
    metadata: {},
    timings: { pauseMs: 1.235, drainMs: 7 },
    details: { strategy: 'live' },
  });
  const { ended } = await store.lineage.get('b');
  expect(ended).toMatchObject({ reason: 'exited', code: 3 });
  expect(Date.parse(ended.at)).toBeGreaterThanOrEqual(start);
  expect(Date.parse(ended.at)).toBeLessThanOrEqual(Date.now());
  expect(await store.lineage.get('vm-b')).toMatchObject({ id: 'b2', name: 'second try' });
});

test('find filters, orders and limits', async () => {
  const store = await family();
  store.amend('b', ended);
  const find = async (filter) => ids(await store.lineage.find(filter));
  expect(await find({ kind: 'snapshot' })).toEqual(['s1', 's2']);
  expect(await find({ metadata: { reward: { gte: 0.5 } } })).toEqual(['a', 'd']);
  expect(await find({ metadata: { reward: { gt: 0.1, lt: 0.9 } } })).toEqual(['d']);
  expect(await find({ metadata: { task: 'x', reward: { lte: 0.1 } } })).toEqual(['b']);
  expect(await find({ metadata: { task: { in: ['y', 'z'] } } })).toEqual(['c']);
  expect(await find({ metadata: { tags: ['t'] } })).toEqual(['a']);
  expect(
    await find({ metadata: { task: { exists: true, ne: 'x' }, constructor: { exists: false } } }),
  ).toEqual(['c']);
  expect(await find({ under: 's1', orderBy: 'reward', descending: true })).toEqual([
    'a',
    'd',
    'b',
    'c',
    's2',
  ]);
  expect(await find({ parent: 's1', orderBy: 'reward', limit: 1 })).toEqual(['b']);
  expect(await find({ descending: true, limit: 2 })).toEqual(['other', 'd']);
  expect(await find({ kind: 'run', running: false })).toEqual(['b']);
  expect(await find({ reason: 'killed', vm: 'vm-b' })).toEqual(['b']);
  expect(await find({ before: '2000-01-01' })).toEqual([]);
  expect(await find({ since: new Date(0), kept: false })).toHaveLength(8);
  for (const filter of [
    { knid: 'run' },
    { before: 'soon' },
    { metadata: { a: { above: 1 } } },
    { metadata: { a: { gt: [] } } },
    null,
  ]) {
    await expect(store.lineage.find(filter)).rejects.toThrow(TypeError);
  }
});

test('update merges or replaces, within the limit', async () => {
  const { lineage } = await family();
  expect((await lineage.update('vm-b', { reward: 1 })).metadata).toEqual({ reward: 1, task: 'x' });
  expect(
    (await lineage.update('b', { one: 'x'.repeat(40_000) }, { replace: true })).metadata,
  ).not.toHaveProperty('task');
  await expect(lineage.update('b', { two: 'x'.repeat(40_000) })).rejects.toThrow(RangeError);
  expect(Object.keys((await lineage.get('b')).metadata)).toEqual(['one']);
});

test("a VM's metadata follows it into each new run, in any process", async () => {
  let store = await family();
  const nextRun = (id, metadata) => store.record({ id, kind: 'run', parent: 's1', vm: 'vm-b', metadata });
  await store.lineage.update('vm-b', { reward: 1, note: null });
  nextRun('b2');
  expect(await store.lineage.get('vm-b')).toMatchObject({ id: 'b2', metadata: { reward: 1, task: 'x' } });
  await store.lineage.update('vm-b', { reward: 2 });
  store = await reopen(store);
  nextRun('b3', { task: 'z' });
  nextRun('b4');
  store.record({ id: 'child', kind: 'run', parent: 'b4', vm: 'vm-child' });
  const metadataOf = async (id) => (await store.lineage.get(id)).metadata;
  expect(await metadataOf('vm-b')).toEqual({ reward: 2, task: 'z', note: null });
  expect([(await metadataOf('b')).reward, await metadataOf('vm-child')]).toEqual([1, {}]);
});

test('prune spares what is in use, and keeps the rest connected', async () => {
  const store = await family();
  for (const id of ['a', 'b', 'c', 'other']) store.amend(id, ended);
  const [kept, open, asleep] = await Promise.all([1, 2, 3].map(() => capture(store, 1, [])));
  for (const { id } of [kept, open]) store.record({ id, kind: 'snapshot', parent: 'b' });
  await kept.keep({ name: 'kept' });
  await kept.close();
  await store.suspend('vm-c', asleep.state, null);

  expect(await store.lineage.prune({}, { dryRun: true })).toEqual({ removed: 5 });
  expect(await store.lineage.prune({ metadata: { reward: { lt: 0.2 } } })).toEqual({ removed: 1 });
  expect(ids(await store.lineage.ancestors('kept'))).toEqual(['s1', 'root']);
  expect(await store.lineage.prune({ before: Date.now() + 1000 })).toEqual({ removed: 4 });
  expect(ids(await store.lineage.descendants('root')).sort()).toEqual(['c', 'd', kept.id, open.id].sort());
  await expect(store.lineage.prune()).rejects.toThrow(TypeError);
});

test('the runs of a process that died read as lost', async () => {
  const store = await testStore();
  const other = startNode(
    scriptArguments(
      `const store = await t.openStore(args[0]);
    store.record({ id: 'theirs', kind: 'run', parent: null });
    console.log((await store.lineage.roots()).length); process.stdin.resume();`,
      store.dir,
    ),
  );
  await other.line();
  store.record({ id: 'ours', kind: 'run', parent: null });
  expect(ids(await store.lineage.find({ running: true }))).toEqual(['theirs', 'ours']);
  await other.kill();
  expect(ids(await store.lineage.find({ running: true }))).toEqual(['ours']);
  expect((await store.lineage.get('theirs')).ended).toMatchObject({ reason: 'lost' });
});

test('bad records never throw, and a cycle never hangs a walk', async () => {
  const store = await testStore();
  store.record({ id: 'a', kind: 'run', parent: 'b', metadata: { big: 1n }, timings: { t: Number.NaN } });
  store.record({ id: 'b', kind: 'snapshot', parent: 'a', name: true });
  store.amend('nobody', ended);
  expect(ids(await store.lineage.ancestors('a'))).toEqual(['b']);
  expect(ids(await store.lineage.descendants('a'))).toEqual(['b']);
  store.amend('a', ended);
  expect(await store.lineage.prune({})).toEqual({ removed: 2 });
});

test('walks and pruning agree with a model of a random forest', async () => {
  const store = await testStore();
  const random = seeded(4);
  const parents = new Map();
  for (let index = 0; index < 300; index++) {
    const parent = index % 100 === 0 ? null : `n${index - 1 - random(Math.min(index, 6))}`;
    parents.set(`n${index}`, parent);
    store.record({ id: `n${index}`, kind: 'snapshot', parent, metadata: { group: index % 3 } });
  }
  const above = (id) => (parents.get(id) ? [parents.get(id), ...above(parents.get(id))] : []);
  await store.lineage.prune({ metadata: { group: { ne: 1 } } });
  const stays = (id) => Number(id.slice(1)) % 3 === 1;
  const all = [...parents.keys()].filter(stays);
  for (let round = 0; round < 30; round++) {
    const [a, b] = [all[random(all.length)], all[random(all.length)]];
    expect(ids(await store.lineage.ancestors(a))).toEqual(above(a).filter(stays));
    expect(ids(await store.lineage.descendants(a)).sort()).toEqual(
      all.filter((id) => above(id).includes(a)).sort(),
    );
    const common = [a, ...above(a)].find((id) => stays(id) && [b, ...above(b)].includes(id));
    expect((await store.lineage.commonAncestor(a, b))?.id).toBe(common);
  }
});

test('2,000 rounds of 9 records stay small, walk at any depth, and shrink when pruned', async () => {
  let store = await testStore();
  const id = (kind, round, index = 0) => `${kind}-${String(round * 8 + index).padStart(16, '0')}`;
  for (let round = 0; round < 2000; round++) {
    store.record({ id: id('snap', round), kind: 'snapshot', parent: round ? id('run', round - 1) : null });
    for (let index = 0; index < 8; index++) {
      const run = id('run', round, index);
      store.record({
        id: run,
        kind: 'run',
        parent: id('snap', round),
        vm: id('vm', round, index),
        timings: { startMs: 1 / 3 },
      });
      store.amend(run, ended);
    }
  }
  expect(await store.lineage.ancestors(id('vm', 1999))).toHaveLength(3999);
  let depth = 0;
  for (let node = await store.lineage.tree(id('snap', 0)); node; node = node.children[0]) depth++;
  expect(depth).toBe(4000);

  const databaseBytes = async () => {
    store = await reopen(store);
    return statSync(join(store.dir, 'records', 'store.db')).size;
  };
  expect(await databaseBytes()).toBeLessThan(18_000 * 350);
  expect(await store.lineage.prune({})).toEqual({ removed: 18_000 });
  expect(await databaseBytes()).toBeLessThan(128 * 1024);
});
