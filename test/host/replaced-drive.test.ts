// No guest is given another file in the place of its read-only drive.
import { chmodSync, renameSync, utimesSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import type { HostOptions } from 'vmfork';
import {
  boot,
  childOf,
  expectFailure,
  hostWithVm,
  onEachBench,
  patternOf,
  probe,
  scratchDir,
  sumOf,
} from '../vm/setup.js';
import { underJailer } from './jailed.js';

/** Puts a new file at the path. All have the same size. */
function install(path: string, seed: number, modifiedAt: number): void {
  writeFileSync(`${path}.new`, patternOf(seed));
  chmodSync(`${path}.new`, 0o644);
  utimesSync(`${path}.new`, modifiedAt, modifiedAt);
  renameSync(`${path}.new`, path);
}

function declare(binary: string, hostOptions: HostOptions): void {
  test.each([
    ['a newer file', 2e9],
    ['a file of the same size and time', 1e9],
  ])('%s is refused to every snapshot, and given to a new VM', async (_, modifiedAt) => {
    const path = join(scratchDir(), 'drive');
    install(path, 7, 1e9);
    const drives = [{ path, readOnly: true }];
    const { host, vm } = await hostWithVm(binary, { drives }, hostOptions);
    await using point = await vm.checkpoint();
    await using fork = await vm.fork();
    await host.warm({ like: vm });
    install(path, 8, modifiedAt);

    for (const call of [
      () => host.restore(point),
      () => host.restore(point, { memory: 'mapped' }),
      () => host.restore(fork.snapshot),
      () => vm.rollback(point),
      () => point.keep({ name: 'stale' }),
      () => fork.children[0].fork(),
    ]) {
      expect((await expectFailure(call(), 'DRIVE_CHANGED')).path).toBe(path);
    }
    expect(await host.snapshots.list()).toEqual([]);
    for (const old of [vm, ...fork.children]) expect(await probe(old).checksumDisk()).toBe(sumOf(7));

    const fresh = await boot(host, { drives });
    for (const each of [fresh, await childOf(fresh)]) expect(await probe(each).checksumDisk()).toBe(sumOf(8));
  });
}

onEachBench((binary) => declare(binary, {}));
underJailer((binary) => declare(binary, { jailer: true, pool: 2 }));
