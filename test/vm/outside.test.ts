// Firecrackers that somebody else started, and Firecracker's own files.
import { cpSync, existsSync, readFileSync, truncateSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { join } from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import * as byHand from '../contract/steps.js';
import {
  childOf,
  childPids,
  expectConsistent,
  expectFailure,
  expectSeeds,
  hostWithVm,
  mib,
  newDisk,
  onEachBench,
  openHost,
  patternOf,
  probe,
  scratchDir,
  sumOf,
  write,
} from './setup.js';

onEachBench((binary) => {
  async function attached(options: byHand.BootOptions = {}) {
    const theirs = await byHand.boot(binary, { memoryMiB: 16, ...options });
    await theirs.probe.fill({ mib: 1, seed: 1 });
    const host = await openHost(binary);
    return { theirs, host, vm: await host.attach({ apiSocket: theirs.apiSocket }) };
  }

  test.each([false, true])(
    "an attached VM forks whole, whatever its owner's snapshots did (tracking: %s)",
    async (track) => {
      const { theirs, vm } = await attached({ track, vcpus: 2 });
      expect(vm).toMatchObject({ pid: theirs.pid, state: 'running', memoryMiB: 16, vcpus: 2 });
      await theirs.probe.startWriter({ offsetMiB: 8, mib: 1 });
      const fork = await vm.fork();
      expect(fork).toMatchObject({
        strategy: 'copy',
        memory: 'lazy',
        fallback: expect.stringMatching(/attached/),
      });
      await Promise.all([theirs.probe.stopWriter(), probe(fork.children[0]).stopWriter()]);
      await theirs.probe.fill({ offsetMiB: 1, mib: 1, seed: 2 });
      await theirs.probe.fill({ mib: 1, seed: 0 });
      await byHand.snapshot(theirs, track ? 'Diff' : 'Full');

      await expectSeeds(await childOf(vm), 0, 2);
      const grandchild = await childOf(fork.children[0], { strategy: 'live' });
      await expectSeeds(grandchild, 1, 0);
      await expectConsistent(grandchild);
    },
  );

  test('closing an attached VM or its host leaves it running, and kill() ends it', async () => {
    const { theirs, host, vm } = await attached();
    for (const call of [() => vm.suspend(), () => vm.rollback('any')]) {
      await expectFailure(call(), 'UNSUPPORTED', /Fork it/);
    }
    await vm.close();
    expect(await vm.exited).toEqual({ reason: 'detached' });
    const forking = (await host.attach({ apiSocket: theirs.apiSocket })).fork({ count: 4 });
    await Promise.all([expectFailure(forking, 'CLOSED'), host.close()]);
    expect(await theirs.probe.checksum({ mib: 1 })).toBe(sumOf(1));

    await (await (await openHost(binary)).attach({ apiSocket: theirs.apiSocket })).kill();
    expect(await theirs.exited).toEqual({ code: null, signal: 'SIGKILL' });
  });

  test('an attached VM that its owner paused stays paused, and its end is noticed', async () => {
    const { theirs, vm } = await attached();
    await theirs.must('PATCH', '/vm', byHand.paused);
    const child = await childOf(vm);
    expect([vm.state, (await theirs.must('GET', '/'))?.state]).toEqual(['paused', 'Paused']);
    await theirs.close();
    expect(await vm.exited).toEqual({ reason: 'exited' });
    await expectSeeds(child, 1);
  });

  test("children of an attached VM get their own drive and vsock, never the owner's", async () => {
    const [path, uds_path] = [newDisk(), join(scratchDir(), 'vsock')];
    const devices = { ...byHand.drive('data', path), '/vsock': { guest_cid: 3, uds_path } };
    const { theirs, vm } = await attached({ devices });
    await theirs.probe.writeDisk({ mib: 1, seed: 2 });
    const { children } = await vm.fork({ count: 2 });
    await probe(children[0]).writeDisk({ mib: 1, seed: 3 });
    const family = [...children, await childOf(children[0])];
    const sums = await Promise.all(family.map((each) => probe(each).checksumDisk({ mib: 1 })));
    expect(sums).toEqual([sumOf(3), sumOf(2), sumOf(3)]);
    expect(readFileSync(path).equals(patternOf(2))).toBe(true);
    const sockets = family.map(({ vsockPath }) => vsockPath as string);
    expect([new Set([uds_path, ...sockets]).size, sockets.every(existsSync)]).toEqual([4, true]);
  });

  test('a drive that the owner has swapped is noticed, and attaching again follows it', async () => {
    const { theirs, host, vm } = await attached({ devices: byHand.drive('data', newDisk()) });
    await theirs.must('PATCH', '/drives/data', { drive_id: 'data', path_on_host: newDisk() });
    await theirs.probe.writeDisk({ mib: 1, seed: 2 });
    await expectFailure(vm.fork(), 'DRIVE_CHANGED', /attach it again/);
    await vm.close();
    const child = await childOf(await host.attach({ apiSocket: theirs.apiSocket }));
    expect(await probe(child).checksumDisk({ mib: 1 })).toBe(sumOf(2));
  });

  test('attach says what it found instead of a VM', async () => {
    const host = await openHost(binary);
    const apiSocket = join(scratchDir(), 'socket');
    await expectFailure(host.attach({ apiSocket }), 'FIRECRACKER_NOT_FOUND', /--api-sock/);
    const server = createServer((_, response) => response.end('{}')).listen(apiSocket);
    onTestFinished(() => void server.close());
    await expectFailure(host.attach({ apiSocket }), 'FIRECRACKER_API', /--api-sock/);
    const idle = await byHand.start(binary);
    await expectFailure(host.attach({ apiSocket: idle.apiSocket }), 'INVALID_STATE', /Start or load/);
  });

  test('a Full file and its Diffs are imported, and the drive that they name is never written', async () => {
    const path = newDisk();
    const theirs = await byHand.boot(binary, { track: true, devices: byHand.drive('data', path) });
    await theirs.probe.fill({ mib: 3, seed: 1 });
    const files = [await byHand.snapshot(theirs, 'Full')];
    await theirs.probe.writeDisk({ mib: 1, seed: 5 });
    for (const [offsetMiB, seed] of [
      [1, 0],
      [2, 3],
    ]) {
      await theirs.probe.fill({ offsetMiB, mib: 1, seed });
      files.push(await byHand.snapshot(theirs, 'Diff'));
    }
    await theirs.close();

    const host = await openHost(binary);
    const memory = files.map((each) => each.mem_file_path);
    await host.snapshots.import({ vmstate: files[2].snapshot_path, memory, name: 'theirs' });
    for (const each of memory) writeFileSync(each, '');
    for (const mode of ['lazy', 'mapped'] as const) {
      const [vm] = (await host.restore('theirs', { memory: mode })).children;
      expect(await probe(vm).checksumDisk({ mib: 1 })).toBe(sumOf(5));
      await probe(vm).writeDisk({ mib: 1, seed: 6 });
      const child = await childOf(vm);
      await expectSeeds(child, 1, 0, 3);
      expect(await probe(child).checksumDisk({ mib: 1 })).toBe(sumOf(6));
    }
    expect(readFileSync(path).equals(patternOf(5))).toBe(true);
  });

  test.each([4, 12])('a memory file of %i MiB for a VM of 8 is refused', async (sizeMiB) => {
    const files = await byHand.snapshot(await byHand.boot(binary), 'Full');
    truncateSync(files.mem_file_path, sizeMiB * mib);
    const host = await openHost(binary);
    const snapshot = await host.snapshots.import({
      vmstate: files.snapshot_path,
      memory: files.mem_file_path,
    });
    for (const memory of ['lazy', 'mapped'] as const) {
      await expectFailure(host.restore(snapshot, { memory }), 'INVALID_FILE', /belong together|one snapshot/);
    }
    expect(childPids()).toHaveLength(1);
  });

  test('an export loads without vmfork, with its drives', async () => {
    const { host, vm } = await hostWithVm(binary, { drives: [{ path: newDisk() }], vsock: true });
    await write(vm, 2, 1);
    const child = await childOf(vm);
    await write(child, 0, 0);
    await probe(child).writeDisk({ mib: 1, seed: 3 });
    await probe(child).startWriter({ offsetMiB: 8, mib: 1 });
    const dir = join(scratchDir(), 'export');
    await host.snapshots.export(await child.checkpoint(), dir);
    await host.close();

    const plain = await byHand.start(binary);
    cpSync(dir, plain.dir, { recursive: true });
    await plain.must(
      'PUT',
      '/snapshot/load',
      byHand.loadBody({ snapshot_path: 'vmstate', mem_file_path: 'memory' }),
    );
    expect(await plain.probe.checksum({ mib: 1 })).toBe(sumOf(0));
    expect(await plain.probe.checksum({ offsetMiB: 1, mib: 1 })).toBe(sumOf(2, 1));
    expect(await plain.probe.checksumDisk({ mib: 1 })).toBe(sumOf(3));
    expect((await plain.probe.verifyWriter()).consistent).toBe(true);
    await plain.close();

    const other = await openHost(binary);
    const again = await other.snapshots.import({
      vmstate: join(dir, 'vmstate'),
      memory: join(dir, 'memory'),
    });
    const [restored] = (await other.restore(again)).children;
    await expectSeeds(restored, 0, 2);
    expect(await probe(restored).checksumDisk({ mib: 1 })).toBe(sumOf(3));
  });
});
