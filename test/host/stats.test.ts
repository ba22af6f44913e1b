import { totalmem } from 'node:os';
import { expect, test } from 'vitest';
import { simulator } from 'vmfork/testing';
import {
  boot,
  eventually,
  expectFailure,
  hostWithVm,
  mib,
  onEachBench,
  openHost,
  probe,
} from '../vm/setup.js';

onEachBench((binary) => {
  test("each VM's state, memory and CPU time are its own", async () => {
    const host = await openHost(binary);
    const [busy, idle] = [await boot(host, { name: 'busy', memoryMiB: 64 }), await boot(host)];
    await (await boot(host)).kill();
    await idle.pause();
    const before = (await host.stats()).vms;
    expect(before).toMatchObject([
      { id: busy.id, name: 'busy', state: 'running', pid: busy.pid },
      { id: idle.id, state: 'paused', pid: idle.pid },
    ]);

    await probe(busy).fill({ mib: 32, seed: 1 });
    await probe(busy).startWriter({ mib: 1 });
    const after = await eventually(async () => {
      const { vms } = await host.stats();
      expect(vms[0].cpuMs).toBeGreaterThan(before[0].cpuMs + 100);
      return vms;
    });
    expect(after[1].cpuMs).toBeLessThan(before[1].cpuMs + 50);
    for (const figure of ['memoryBytes', 'privateBytes']) {
      const [grown, unchanged] = after.map((vm, index) => (vm[figure] - before[index][figure]) / mib);
      expect(grown).toBeGreaterThan(28);
      expect(grown).toBeLessThan(40);
      expect(Math.abs(unchanged)).toBeLessThan(4);
    }
  });

  test('the pool, the drains and the store are counted', async () => {
    const { host, vm } = await hostWithVm(binary);
    const start = await host.stats();
    expect(start).toMatchObject({
      pool: { idle: 0 },
      store: { cacheBytes: 0, snapshots: 0, suspendedVms: 0 },
    });
    expect(start.availableBytes).toBeGreaterThan(0);
    expect(start.availableBytes).toBeLessThan(totalmem());

    await host.warm({ count: 2 });
    expect((await host.stats()).pool).toEqual({ ...start.pool, idle: 2 });
    await probe(vm).fill({ mib: 8, seed: 2 });
    const fork = await vm.fork({ count: 3 });
    await fork.snapshot.keep({ name: 'kept' });
    const { hits, misses } = start.pool;
    expect((await host.stats()).pool).toEqual({ idle: 0, hits: hits + 2, misses: misses + 1 });

    await fork.children[0].suspend();
    await (await host.restore('kept', { memory: 'mapped' })).close();
    const { store, drains } = await host.stats();
    expect([store.snapshots, store.suspendedVms]).toEqual([1, 1]);
    expect(Math.min(store.bytes, store.cacheBytes)).toBeGreaterThanOrEqual(8 * mib);
    expect(drains).toMatchObject({ pending: 0, setAsideBytes: 0 });

    await host.close();
    await expectFailure(host.stats(), 'CLOSED');
  });

  test('VMs that end meanwhile do not fail it', async () => {
    const { host, vm } = await hostWithVm(binary);
    const { children } = await vm.fork({ count: 4 });
    for (const { pid } of children) process.kill(pid, 'SIGKILL');
    let { vms } = await host.stats();
    while (vms.length > 1) ({ vms } = await host.stats());
    expect(vms).toMatchObject([{ id: vm.id }]);
  });
});

// On the simulator, since KVM may ask to write a page that its guest only reads.
test('pages that mapped siblings share are divided between them, and are private to none', async () => {
  const { host, vm } = await hostWithVm(simulator, { memoryMiB: 64 });
  await probe(vm).fill({ mib: 32, seed: 2 });
  const { children } = await vm.fork({ count: 4, memory: 'mapped' });
  for (const child of children) await probe(child).checksum({ mib: 32 });
  const { vms } = await host.stats();
  expect(vms.map(({ id }) => id).sort()).toEqual([vm, ...children].map(({ id }) => id).sort());
  for (const { memoryBytes, privateBytes } of vms.filter(({ id }) => id !== vm.id)) {
    expect(memoryBytes - privateBytes).toBeGreaterThanOrEqual(8 * mib);
    expect(memoryBytes).toBeLessThan(24 * mib);
  }
});
