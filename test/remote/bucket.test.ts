import { execFile } from 'node:child_process';
import { createHash } from 'node:crypto';
import { readdirSync, readFileSync, rmSync, statSync, writeFileSync } from 'node:fs';
import { readFile, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';
import { expect, onTestFinished, test, vi } from 'vitest';
import { deferred } from '#lib/base/waiting.js';
import { Store } from '#lib/index.js';
import {
  boot,
  childOf,
  expectFailure,
  expectSeeds,
  mib,
  newDisk,
  openHost,
  patternOf,
  probe,
  reopen,
  scratchDir,
  sumOf,
  testUnless,
  whyNoFuse,
  write,
} from '../vm/setup.js';
import { bench, cachedBytes, isPiece, never, onDemand, withBucket } from './setup.js';

const eventually = (read) => expect.poll(read, { timeout: 60_000 });
const ownVm = async (host, from, options = {}) => (await host.restore(from, options)).children[0];
const diskSum = (vm, offsetMiB = 0, disk = 0) => probe(vm).checksumDisk({ offsetMiB, mib: 1, disk });

/** A VM whose arena has the seed in its first 12 MiB, kept as `name`. */
async function keep(host, name = 'base', seed = 1, options = {}) {
  const vm = await boot(host, { memoryMiB: 32, ...options });
  await probe(vm).fill({ mib: 12, seed });
  await (await vm.snapshot({ name, metadata: { seed }, replace: true })).close();
  return vm;
}

async function pushed(folder, pushOptions = {}) {
  const origin = await folder.host();
  const vm = await keep(origin);
  const { id } = await origin.snapshots.push('base', pushOptions);
  folder.traffic();
  return { origin, vm, id };
}

const all = (seed: number) => Array(12).fill(seed);

withBucket((open) => {
  test('another host starts a snapshot by name or id, fetches what is touched, and forks it live', async () => {
    const folder = await open();
    const { id } = await pushed(folder);
    const other = await folder.host(onDemand);
    const vm = await ownVm(other, 'base');
    await expectSeeds(vm, 1);
    expect(folder.traffic().received).toBeLessThan(3 * mib);

    await write(vm, 2, 1);
    await using fork = await vm.fork({ count: 3 });
    expect(fork.strategy).toBe('live');
    await fork.snapshot.drained;
    expect(folder.traffic().received).toBeLessThan(3 * mib);
    await Promise.all(fork.children.map((child) => expectSeeds(child, 1, 2, ...all(1).slice(2))));
    await expectSeeds(await ownVm(other, id, { memory: 'mapped' }), ...all(1));
    expect(await other.lineage.get(id)).toMatchObject({ metadata: { seed: 1 }, kept: false });
    expect(await other.remote.list()).toMatchObject([{ id, name: 'base', metadata: { seed: 1 } }]);
    await expectFailure(other.restore('missing'), 'NOT_FOUND', /here or in s3:/);
    await expectFailure(other.snapshots.get('base', { local: true }), 'NOT_FOUND');
  });

  testUnless(
    whyNoFuse,
    'drives of each kind load as they are read, or beforehand where they are not served',
    async () => {
      const folder = await open();
      const origin = await folder.host();
      const readOnly = join(scratchDir(), 'read-only');
      writeFileSync(readOnly, Buffer.concat([Buffer.alloc(mib), patternOf(7, 1, 9)]));
      const [pmem, empty] = [join(scratchDir(), 'pmem'), newDisk()];
      writeFileSync(pmem, patternOf(8, 0, 10));
      const drives = [
        { path: newDisk(16 * mib) },
        { path: readOnly, readOnly: true },
        { path: empty, readOnly: true },
        { id: 'image', path: pmem, kind: 'pmem', readOnly: true, copy: true },
      ];
      const vm = await boot(origin, { drives });
      await probe(vm).writeDisk({ mib: 12, seed: 3 });
      // Slots that a drive frees stay in its layer, unused.
      await probe(vm).writeDisk({ offsetMiB: 5, mib: 1, seed: 0 });
      await origin.snapshots.push(await vm.checkpoint(), { name: 'disks' });
      expect((await origin.snapshots.push(await vm.checkpoint())).uploadedBytes).toBeLessThan(mib);
      await origin.close();
      rmSync(readOnly);

      for (const disks of ['served', 'cloned']) {
        const other = await folder.host(onDemand, { disks });
        folder.traffic();
        const copy = await ownVm(other, 'disks');
        await probe(copy).writeDisk({ offsetMiB: 1, mib: 1, seed: 4 });
        const child = await childOf(copy);
        const sums = [
          await diskSum(child),
          await diskSum(child, 1),
          await diskSum(child, 5),
          await diskSum(child, 9, 1),
          await diskSum(child, 0, 2),
        ];
        expect(sums).toEqual([sumOf(3), sumOf(4, 1), sumOf(0, 5), sumOf(7, 9), sumOf(0)]);
        await using changed = await child.checkpoint();
        expect((await other.snapshots.push(changed)).uploadedBytes).toBeLessThan(2 * mib);
        expect(folder.traffic().received > 6 * mib).toBe(disks === 'cloned');

        const [mapped, same] = [copy, child].map(
          ({ drives }) => drives.find(({ id }) => id === 'image').path,
        );
        expect(same).toBe(mapped);
        expect((await readFile(mapped)).equals(patternOf(8, 0, 10))).toBe(true);
        if (disks === 'served') await expect(writeFile(mapped, '', { flag: 'r+' })).rejects.toThrow('EROFS');
        await changed.keep({ name: 'kept' });
        const alone = await reopen(other, { remote: false });
        expect(await alone.snapshots.verify('kept')).toMatchObject({ ok: true });
        expect(await diskSum(await ownVm(alone, 'kept'), 4, 1)).toBe(sumOf(7, 4));
      }
    },
  );

  test('a child uploads only what it changed, from any host, and what is kept needs no bucket', async () => {
    const folder = await open();
    await pushed(folder);
    const other = await folder.host(onDemand);
    const vm = await ownVm(other, 'base');
    await write(vm, 2);
    await using child = await vm.checkpoint();
    const progress = [];
    folder.traffic();
    const { uploadedBytes } = await other.snapshots.push(child, {
      name: 'child',
      onProgress: (now) => progress.push(now),
    });
    const { sent, received } = folder.traffic();
    expect([uploadedBytes > mib, sent < 1.3 * mib, received < mib]).toEqual([true, true, true]);
    expect(progress.at(-1).uploadedBytes).toBe(progress.at(-1).totalBytes);
    await expectSeeds(await ownVm(await folder.host(), 'child'), 2, ...all(1).slice(1));

    await child.keep({ name: 'mine' });
    const alone = await reopen(other, { remote: false });
    rmSync(join(alone.dir, 'remote-cache'), { recursive: true });
    expect(await alone.snapshots.verify('mine')).toMatchObject({ ok: true });
    await expectSeeds(await ownVm(alone, 'mine'), 2, ...all(1).slice(1));
  });

  test('the pages of a rehearsal come together, and a second process fetches none of them again', async () => {
    const folder = await open();
    const origin = await folder.host();
    await keep(origin);
    const scattered = { mib: 12, stride: 16, order: 'random' };
    const rehearse = async (copy) => {
      await using fork = await origin.restore(copy);
      await probe(fork.children[0]).touch(scattered);
    };
    await origin.snapshots.push('base', { rehearse });
    let other = await folder.host(onDemand);
    folder.traffic();
    await probe(await ownVm(other, 'base')).touch(scattered);
    const cold = folder.traffic();
    expect(cold.received).toBeLessThan(2 * 192 * 4096);
    expect(cold.exchanges.length).toBeLessThan(10);

    other = await folder.host({}, { dir: other.dir });
    await probe(await ownVm(other, 'base')).touch(scattered);
    await eventually(() => cachedBytes(other)).toBeGreaterThan(12 * mib);
    await other.close();
    other = await folder.host({}, { dir: other.dir });
    folder.traffic();
    await expectSeeds(await ownVm(other, 'base'), ...all(1));
    expect(folder.traffic().exchanges).toMatchObject([{ path: expect.stringContaining('/names/') }]);
  });

  test('the cache evicts the oldest, and never what a VM uses', async () => {
    const folder = await open();
    const origin = await folder.host();
    for (const seed of [1, 2, 3]) {
      await (await keep(origin, `s${seed}`, seed)).close();
      await origin.snapshots.push(`s${seed}`, { rehearse: false });
    }
    const budget = { cacheBytes: 30 * mib };
    const holder = await folder.host(budget);
    const first = await ownVm(holder, 's1');
    await expectSeeds(first, ...all(1));
    for (const seed of [2, 3]) {
      const passing = await folder.host(budget, { dir: holder.dir });
      await expectSeeds(await ownVm(passing, `s${seed}`), ...all(seed));
      await passing.close();
    }
    expect(cachedBytes(holder)).toBeLessThan(30 * mib);
    const last = await folder.host(budget, { dir: holder.dir });
    for (const [seed, wasEvicted] of [
      [1, false],
      [3, false],
      [2, true],
    ]) {
      folder.traffic();
      await expectSeeds(await ownVm(last, `s${seed}`), ...all(seed));
      expect(folder.traffic().received > 10 * mib, `s${seed}`).toBe(wasEvicted);
    }
  });

  test("the store's size counts the cache, and gc frees what no VM uses, also without a bucket", async () => {
    const folder = await open();
    const origin = await folder.host();
    for (const seed of [1, 2]) {
      await (await keep(origin, `s${seed}`, seed)).close();
      await origin.snapshots.push(`s${seed}`, { rehearse: false });
    }
    const holder = await folder.host();
    const [running, passing] = [await ownVm(holder, 's1'), await folder.host({}, { dir: holder.dir })];
    await expectSeeds(running, ...all(1));
    await expectSeeds(await ownVm(passing, 's2'), ...all(2));
    await passing.close();

    await using store = await Store.open({ dir: holder.dir, remote: false });
    expect((await store.size()).cacheBytes).toBeGreaterThan(20 * mib);
    expect((await store.gc({ dryRun: true })).freedBytes).toBeGreaterThan(10 * mib);
    expect(cachedBytes(holder)).toBeGreaterThan(20 * mib);
    expect((await store.gc()).freedBytes).toBeGreaterThan(10 * mib);
    expect(cachedBytes(holder) / mib).toSatisfy((left) => left > 10 && left < 20);
    await expectSeeds(running, ...all(1));
    await holder.close();
    await store.gc();
    expect((await store.size()).cacheBytes).toBe(0);
  });

  test('errors, cuts, stalls and changed bytes on the way never reach a guest', async () => {
    const folder = await open();
    let count = 0;
    const changed = new Set();
    folder.proxy.intercept = async (exchange, pass) => {
      const fault = ++count % 7;
      if (fault === 1 && count > 1) return { status: 503, body: Buffer.from('<Code>SlowDown</Code>') };
      const answer = await pass();
      if (fault === 3) throw new Error('The reply is lost.');
      if (fault === 4 && exchange.method === 'GET' && count < 40) await deferred().promise;
      if (fault === 6 && isPiece(exchange)) {
        answer.body[answer.body.length >> 1] ^= 1;
        changed.add(count);
      }
      return answer;
    };
    await pushed(folder, { rehearse: false });
    await expectSeeds(await ownVm(await folder.host(onDemand), 'base'), ...all(1));
    expect(changed.size).toBeGreaterThan(3);
  });

  testUnless(
    whyNoFuse,
    'only the VM that waits for the bucket stalls, and past the deadline it ends',
    async () => {
      const folder = await open();
      const origin = await folder.host();
      const vm = await keep(origin, 'empty', 1, { drives: [{ path: newDisk(4 * mib) }] });
      await probe(vm).writeDisk({ mib: 4, seed: 3 });
      await origin.snapshots.push(await vm.checkpoint(), { name: 'base' });
      const other = await folder.host({ ...onDemand, timeoutMs: 3000 });
      const { children } = await other.restore('base', { count: 3 });
      const [faulting, reading, lucky] = children;
      for (const child of children)
        expect([await expectSeeds(child, 1), await diskSum(child)][1]).toBe(sumOf(3));

      folder.proxy.intercept = (exchange, pass) => (isPiece(exchange) ? deferred().promise : pass());
      const stuck = Promise.allSettled([
        probe(faulting).checksum({ offsetMiB: 8, mib: 1 }),
        diskSum(reading, 3),
      ]);
      await eventually(
        () => folder.proxy.exchanges.filter(({ endedAt }) => endedAt > 1e15).length,
      ).toBeGreaterThan(1);
      expect(await diskSum(await childOf(lucky))).toBe(sumOf(3));
      expect((await stuck).map(({ status }) => status)).toEqual(['rejected', 'rejected']);
      for (const child of [faulting, reading]) {
        expect(await child.exited).toMatchObject({
          reason: 'failed',
          error: { code: 'REMOTE_FAILED', message: expect.stringContaining('s3://') },
        });
      }
      folder.proxy.intercept = (_exchange, pass) => pass();
      await expectSeeds(lucky, ...all(1));
    },
  );

  test('a piece that is damaged in the bucket ends the VM, and is not cached', async () => {
    const folder = await open();
    await pushed(folder, { rehearse: false });
    const [{ key, bytes }] = (await folder.direct.list('layers', never)).sort((a, b) => b.bytes - a.bytes);
    const good = await folder.direct.get(key, bytes, never);
    await folder.direct.put(key, Buffer.from(good).fill(0xaa, 6 * mib, 6 * mib + 1), never);
    const other = await folder.host(onDemand);
    const vm = await ownVm(other, 'base');
    await expect(expectSeeds(vm, ...all(1))).rejects.toThrow();
    expect((await vm.exited).error).toMatchObject({
      code: 'REMOTE_FAILED',
      message: expect.stringContaining('checksum'),
    });
    await folder.direct.put(key, good, never);
    await expectSeeds(await ownVm(other, 'base'), ...all(1));
  });

  test('a push that is cut at any write leaves no broken snapshot, and the next one goes on from there', async () => {
    const folder = await open();
    const origin = await folder.host();
    await keep(origin);
    const other = await folder.host(onDemand);
    let cuts = 0;
    for (let isDone = false; !isDone; cuts++) {
      const stop = new AbortController();
      let writes = 0;
      folder.proxy.intercept = async ({ method, path }, pass) => {
        if (method !== 'PUT' || path.includes('/holds/')) return pass();
        if (++writes <= 1 + (cuts >> 2)) return pass();
        await sleep(100);
        stop.abort();
        throw new Error('The pusher has died.');
      };
      isDone = await origin.snapshots.push('base', { rehearse: false, signal: stop.signal }).then(
        () => true,
        () => false,
      );
      if (!isDone) await expectFailure(other.restore('base'), 'NOT_FOUND');
    }
    expect(cuts).toBeGreaterThan(2);
    expect(folder.traffic().exchanges.findLast(({ sentBytes }) => sentBytes > 0).path).toContain('/names/');
    await expectSeeds(await ownVm(other, 'base'), ...all(1));
  });

  test('a name is taken only with replace, and every host then sees the new snapshot', async () => {
    const folder = await open();
    const { origin } = await pushed(folder);
    const other = await folder.host();
    await expectSeeds(await ownVm(other, 'base'), 1);
    expect((await origin.snapshots.push('base')).uploadedBytes).toBeLessThan(64 * 1024);
    await keep(origin, 'base', 2);
    await expectFailure(origin.snapshots.push('base'), 'ALREADY_EXISTS', /replace/);
    await origin.snapshots.push('base', { replace: true });
    await expectSeeds(await ownVm(other, 'base'), 2);
  });

  test('gc frees what nothing names, but not what a running VM or somebody else needs', async () => {
    const folder = await open();
    const { origin } = await pushed(folder);
    await folder.direct.put('layers/not-ours', Buffer.from('x'), never);
    expect(await origin.remote.gc()).toEqual({ removed: [], freedBytes: 0 });
    const other = await folder.host(onDemand);
    const vm = await ownVm(other, 'base');
    await eventually(async () => (await folder.keys('holds')).length).toBe(1);
    await origin.remote.delete('base');
    await expectFailure(origin.remote.delete('base'), 'NOT_FOUND');
    await origin.remote.gc();
    await expectSeeds(vm, ...all(1));
    await other.close();

    await folder.direct.put('holds/1-00000000-0000-0000-0000-000000000000', Buffer.from('damaged'), never);
    await sleep(2100);
    const { freedBytes } = await origin.remote.gc({ dryRun: true });
    expect(freedBytes).toBeGreaterThan(12 * mib);
    expect((await origin.remote.gc()).freedBytes).toBe(freedBytes);
    const left = await Promise.all(['layers', 'snapshots', 'names', 'holds', 'sweeps'].map(folder.keys));
    expect(left.flat()).toEqual(['layers/not-ours']);
  });

  test.each([
    ['gc is about to delete', 'gc', ({ method }) => method === 'DELETE'],
    ['gc has not read the holds', 'gc', ({ path }) => path.endsWith('holds%2F')],
    [
      'the push is about to write its manifest',
      'push',
      ({ method, path }) => method === 'PUT' && path.includes('/snapshots/snap-'),
    ],
  ])(
    'a push of layers that nothing names is whole if they meet while %s',
    async (_title, first, isMoment) => {
      const folder = await open();
      const { origin } = await pushed(folder, { rehearse: false });
      await origin.remote.delete('base');
      const [reached, release] = [deferred(), deferred()];
      let isHeld = false;
      folder.proxy.intercept = async (exchange, pass) => {
        if (isMoment(exchange) && (first === 'gc' || !isHeld)) {
          isHeld = true;
          reached.resolve();
          await release.promise;
        }
        return pass();
      };
      const calls = {
        gc: () => origin.remote.gc(),
        push: () => origin.snapshots.push('base', { rehearse: false }),
      };
      const earlier = calls[first]();
      await reached.promise;
      const later = calls[first === 'gc' ? 'push' : 'gc']();
      await Promise.race([later, sleep(700)]);
      release.resolve();
      await Promise.all([earlier, later]);
      await expectSeeds(await ownVm(await folder.host(), 'base'), ...all(1));
    },
  );

  test('wrong credentials, a wrong bucket and a dead endpoint each say so at once', async () => {
    const folder = await open();
    const { credentials } = folder.options();
    const restore = async (remote) => (await folder.host(remote)).restore('base');
    const wrong = await expectFailure(
      restore({ credentials: { ...credentials, secretAccessKey: 'wrong-secret' } }),
      'PERMISSION_DENIED',
      /SignatureDoesNotMatch.*credentials/,
    );
    expect(wrong.message).not.toContain('wrong-secret');
    await expectFailure(restore({ url: 's3://no-such-bucket' }), 'REMOTE_FAILED', /NoSuchBucket/);
    await expectFailure(restore({ credentials: async () => credentials }), 'NOT_FOUND');
    const lonely = await openHost(bench.binary, { remote: false });
    await expectFailure(lonely.snapshots.push('base'), 'INVALID_STATE', /VMFORK_REMOTE/);
    const options = folder.options();
    folder.proxy[Symbol.dispose]();
    await expectFailure(
      (await openHost(bench.binary, { remote: options })).restore('base'),
      'REMOTE_FAILED',
      /ECONNREFUSED/,
    );
  });

  test('a bucket of format 1 opens, whole', async () => {
    const folder = await open();
    const fixture = fileURLToPath(new URL('../fixtures/bucket-v1', import.meta.url));
    for (const key of readdirSync(fixture, { recursive: true, encoding: 'utf8' })) {
      const path = join(fixture, key);
      if (statSync(path).isFile()) await folder.direct.put(key, await readFile(path), never);
    }
    const out = join(scratchDir(), 'out');
    await (await folder.host()).snapshots.export('stored', out);
    const sums = readdirSync(out).map((name) => [
      name,
      createHash('sha256')
        .update(readFileSync(join(out, name)))
        .digest('hex'),
    ]);
    expect(Object.fromEntries(sums)).toEqual(JSON.parse(readFileSync(`${fixture}.json`, 'utf8')));
  });

  test('a list of more than one page is whole', async () => {
    const { direct, keys } = await open();
    const wanted = Array.from({ length: 1010 }, (_, index) => `many/${index}&<`);
    for (let at = 0; at < wanted.length; at += 101) {
      await Promise.all(wanted.slice(at, at + 101).map((key) => direct.put(key, Buffer.alloc(0), never)));
    }
    expect((await keys('many')).sort()).toEqual(wanted.sort());
  });

  test('the command pushes, lists, starts, removes and collects', async () => {
    const folder = await open();
    const origin = await folder.host();
    await keep(origin);
    const main = fileURLToPath(new URL('../../dist/cli/main.js', import.meta.url));
    const env = { ...process.env, ...folder.env, VMFORK_FIRECRACKER: bench.binary };
    const vmfork = async (dir: string, ...args: string[]) =>
      JSON.parse(
        (await promisify(execFile)(process.execPath, [main, '--dir', dir, '--json', ...args], { env }))
          .stdout,
      );
    const elsewhere = scratchDir();
    const { id } = await vmfork(origin.dir, 'snapshot', 'push', 'base', '--name', 'shared');
    expect(await vmfork(elsewhere, 'snapshot', 'ls', '--remote')).toMatchObject([{ id, name: 'shared' }]);
    const started = await vmfork(elsewhere, 'start', 'shared');
    onTestFinished(async () => {
      await vmfork(elsewhere, 'kill', started.vms[0].id);
      await vi.waitUntil(() => readdirSync(join(elsewhere, 'scratch')).length === 0, 60_000);
    });
    expect(started.snapshot).toBe(id);
    await vmfork(elsewhere, 'snapshot', 'rm', '--remote', 'shared');
    expect((await vmfork(elsewhere, 'snapshot', 'gc', '--remote')).removed).toContainEqual({
      path: expect.stringContaining(id),
      bytes: expect.any(Number),
    });
  });
});
