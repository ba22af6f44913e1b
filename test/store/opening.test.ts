import { execFileSync, spawnSync } from 'node:child_process';
import {
  chmodSync,
  mkdirSync,
  readdirSync,
  readlinkSync,
  rmSync,
  statSync,
  truncateSync,
  writeFileSync,
} from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { afterEach, expect, test, vi } from 'vitest';
import { defaultStoreDir } from '#lib/store/index.js';
import { fingerprint, helpersUrl, scriptArguments, tempDir, testStore } from './setup.js';
import { bytesOf, fill, keep, keptFiles, memoryOf, newDisk, openStore, sha256 } from './states.js';

afterEach(() => vi.unstubAllEnvs());

const modeOf = (...path) => statSync(join(...path)).mode & 0o777;

test('the default directory follows VMFORK_DIR, then XDG', () => {
  vi.stubEnv('HOME', '/home/someone');
  vi.stubEnv('XDG_DATA_HOME', 'relative');
  vi.stubEnv('VMFORK_DIR', '');
  expect(defaultStoreDir()).toBe('/home/someone/.local/share/vmfork');
  vi.stubEnv('XDG_DATA_HOME', '/data');
  expect(defaultStoreDir()).toBe('/data/vmfork');
  vi.stubEnv('VMFORK_DIR', '/store');
  expect(defaultStoreDir()).toBe('/store');
});

test('a store is private, but a directory that holds other things keeps its mode', async () => {
  const parent = tempDir();
  const deep = await testStore(join(parent, 'a?b#c', 'x'.repeat(200)));
  await keep(deep, 'a', 1, fill(0, 1, 1));
  expect(modeOf(deep.dir)).toBe(0o700);

  mkdirSync(join(parent, 'empty'), { mode: 0o755 });
  expect(modeOf((await testStore(join(parent, 'empty'))).dir)).toBe(0o700);

  chmodSync(parent, 0o755);
  await testStore(parent);
  expect(modeOf(parent)).toBe(0o755);
  for (const name of ['records', 'layers', 'disks', 'flat', 'scratch'])
    expect(modeOf(parent, name)).toBe(0o700);
});

test('several openers can create one store at once', async () => {
  const dir = join(tempDir(), 'store');
  const stores = await Promise.all([1, 2, 3, 4].map(() => testStore(dir)));
  await Promise.all(stores.map((store, index) => keep(store, `s${index}`, 1, fill(0, 1, 1))));
  expect(await stores[0].snapshots.list()).toHaveLength(4);
});

test.each([
  ['a newer format', 'UNSUPPORTED_VERSION', (dir) => writeFileSync(join(dir, 'format'), 'vmfork store 3\n')],
  ['a foreign format file', 'INVALID_FILE', (dir) => writeFileSync(join(dir, 'format'), 'ext4')],
  ['layers without a format file', 'INVALID_FILE', (dir) => rmSync(join(dir, 'format'))],
])('%s is refused untouched', async (_, code, change) => {
  const store = await testStore();
  await keep(store, 'a', 1, fill(0, 1, 1));
  await store.close();
  change(store.dir);
  chmodSync(store.dir, 0o755);
  const before = fingerprint(store.dir);
  await expect(openStore(store.dir)).rejects.toMatchObject({ code });
  expect(fingerprint(store.dir)).toEqual(before);
});

test.each([
  ['foreign', (path) => writeFileSync(path, 'not a database'.repeat(500))],
  ['truncated', (path) => truncateSync(path, 3 * 4096)],
  ['emptied', (path) => truncateSync(path, 0)],
  ['missing', (path) => rmSync(path)],
])('a database that is %s is refused, and no layer is lost', async (_, harm) => {
  const store = await testStore();
  await keep(store, 'a', 1, fill(0, 1, 1));
  await store.close();
  harm(join(store.dir, 'records', 'store.db'));
  await expect(openStore(store.dir)).rejects.toMatchObject({ code: 'STORE_DAMAGED' });
  expect(keptFiles(store.dir)).toHaveLength(1);
});

test('a file is no store', async () => {
  const path = join(tempDir(), 'file');
  writeFileSync(path, '');
  await expect(openStore(path)).rejects.toMatchObject({ code: 'INVALID_FILE' });
  await expect(openStore(tempDir(), { cacheBytes: -1 })).rejects.toThrow(RangeError);
});

test('closing leaves no descriptor in the store', async () => {
  const store = await testStore();
  const snapshot = await keep(store, 'a', 4, fill(0, 4, 1), { files: { root: newDisk(store, 1, []) } });
  await (await store.flatFile(snapshot.state)).close();
  await store.close();
  const targets = readdirSync('/proc/self/fd').flatMap((name) => {
    try {
      return [readlinkSync(`/proc/self/fd/${name}`)];
    } catch {
      return [];
    }
  });
  expect(targets.filter((target) => target.startsWith(store.dir))).toEqual([]);
});

const useStore = `const store = await t.openStore(dir); await t.keep(store, 'a', 4, t.fill(0, 4, 1));
  store.record({ id: 'last', kind: 'snapshot', parent: null });`;
const inWorker = JSON.stringify(`import('${helpersUrl}').then(async (t) => {
  const dir = require('node:worker_threads').workerData; ${useStore} })`);

test.each([
  ['a module', (dir) => scriptArguments(`const [dir] = args; ${useStore}`, dir)],
  [
    'a worker thread',
    (dir) => [
      '-e',
      `new worker_threads.Worker(${inWorker}, { eval: true, workerData: process.argv[1] })`,
      dir,
    ],
  ],
  [
    'CommonJS',
    (dir) => [
      '--experimental-require-module',
      '--no-warnings',
      '-e',
      `const t = require(process.argv[2]), dir = process.argv[1]; (async () => { ${useStore} })()`,
      dir,
      fileURLToPath(helpersUrl),
    ],
  ],
])('a program in %s ends without close(), and loses nothing', async (_, argumentsFor) => {
  const dir = tempDir();
  expect(execFileSync(process.execPath, argumentsFor(dir), { encoding: 'utf8', timeout: 60_000 })).toBe('');
  const store = await testStore(dir);
  expect(await memoryOf(store, 'a')).toBe(sha256(bytesOf(4, fill(0, 4, 1))));
  expect(await store.lineage.get('last')).toMatchObject({ kind: 'snapshot' });
});

const keepDatabaseBusy = `const store = await t.openStore(dir);
  for (let index = 0; index < 3000; index++) store.record({ id: 'n' + index, kind: 'snapshot', parent: null });
  await store.lineage.get('n0');
  for (let index = 0; index < 10; index++) store.lineage.find();
  store.record({ id: 'last', kind: 'snapshot', parent: null });`;

function runToEnd(script, dir) {
  const { status, signal, stderr } = spawnSync(process.execPath, scriptArguments(script, dir), {
    encoding: 'utf8',
  });
  return { status, signal, stderr };
}

test('process.exit() in the middle of a query is clean, and saves the lineage', async () => {
  const dir = tempDir();
  expect(runToEnd(`const [dir] = args; ${keepDatabaseBusy} process.exit(7);`, dir)).toEqual({
    status: 7,
    signal: null,
    stderr: '',
  });
  expect((await (await testStore(dir)).lineage.get('last')).id).toBe('last');
});

test('a worker can close a store, or be terminated in the middle of a query', () => {
  const body = JSON.stringify(`import('${helpersUrl}').then(async (t) => {
    const { workerData: dir, parentPort } = require('node:worker_threads');
    await (await t.openStore(dir)).close();
    ${keepDatabaseBusy} parentPort.postMessage('busy'); })`);
  const script = `import { Worker } from 'node:worker_threads';
    const worker = new Worker(${body}, { eval: true, execArgv: [], workerData: args[0] });
    worker.on('message', () => worker.terminate().then(() => { process.exitCode = 7; }));`;
  expect(runToEnd(script, tempDir())).toEqual({ status: 7, signal: null, stderr: '' });
});

test('importing vmfork loads no database, schema or tar library', () => {
  const hooks = `export function resolve(specifier, context, next) {
    if (/^(zod|libsql|tar-stream)/.test(specifier)) throw new Error(specifier + ' is imported by ' + context.parentURL);
    return next(specifier, context);
  }`;
  const script = `import { register } from 'node:module';
    register(args[0]);
    await import('vmfork');
    await import('zod').catch(() => console.log('the hook works'));`;
  const source = `const args = process.argv.slice(1); ${script}`;
  const args = ['--input-type=module', '-e', source, `data:text/javascript,${encodeURIComponent(hooks)}`];
  expect(execFileSync(process.execPath, args, { encoding: 'utf8' })).toBe('the hook works\n');
});
