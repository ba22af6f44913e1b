// A full file system is named as the cause, with its place, and ends only what cannot go on.
import { join } from 'node:path';
import { expect, vi } from 'vitest';
import {
  childOf,
  expectFailure,
  expectSeeds,
  hostWithVm,
  onEachBench,
  probe,
  testUnless,
  write,
} from '../vm/setup.js';
import { smallDisk, whyNoMounts } from '../vm/system.js';

const fullAt = (dir: string) => ({
  code: 'DISK_FULL',
  path: expect.stringContaining(dir),
  message: expect.stringContaining(dir),
});

onEachBench((binary) => {
  testUnless(whyNoMounts, 'a mapped VM that finds no room in a tmpfs store fails, and no other', async () => {
    const disk = await smallDisk(16);
    const { vm } = await hostWithVm(binary, {}, { dir: join(disk.dir, 'store') });
    const mapped = await childOf(vm, { memory: 'mapped' });
    await expectSeeds(mapped, 1);
    disk.fill();
    await expectFailure(probe(mapped).fill({ offsetMiB: 4, mib: 8, seed: 2 }), 'FIRECRACKER_EXITED');
    expect(await mapped.exited).toMatchObject({ reason: 'failed', error: fullAt(disk.dir) });
    await write(vm, 2, 1);
    disk.free();
    await expectSeeds(await childOf(vm), 1, 2);
  });

  testUnless(whyNoMounts, 'a full run directory is named by every call, and harms no VM', async () => {
    const disk = await smallDisk(8);
    vi.stubEnv('VMFORK_RUN_DIR', disk.dir);
    const { host, vm } = await hostWithVm(binary).finally(() => vi.unstubAllEnvs());
    const mapped = await childOf(vm, { memory: 'mapped' });
    await using point = await vm.checkpoint();
    for (const each of [vm, mapped]) await write(each, 2, 1);

    for (const call of [
      () => vm.fork(),
      () => mapped.fork(),
      () => vm.snapshot(),
      () => vm.suspend(),
      () => vm.rollback(point),
      () => host.restore(point),
    ]) {
      // A call that fails may free a file.
      disk.fill();
      await expect(call(), String(call)).rejects.toMatchObject(fullAt(disk.dir));
    }
    expect(host.vms.list().map(({ state }) => state)).toEqual(['running', 'running']);
    disk.free();
    for (const each of [vm, mapped]) await expectSeeds(await childOf(each), 1, 2);
  });
});
