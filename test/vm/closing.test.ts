import { once } from 'node:events';
import { mkdirSync, readdirSync } from 'node:fs';
import { expect, test } from 'vitest';
import type { Vm } from 'vmfork';
import { simulator } from 'vmfork/testing';
import {
  boot,
  bytesHeld,
  childOf,
  childPids,
  eventually,
  expectFailure,
  expectSeeds,
  hostWithVm,
  isAlive,
  mib,
  onEachBench,
  openHost,
  probe,
  reopen,
  scratchDir,
  script,
  sumOf,
  write,
} from './setup.js';

const states = (vms: readonly Vm[]) => vms.map(({ state }) => state);

onEachBench((binary) => {
  test('closing a fork kills the children that were not taken, and releases its snapshot', async () => {
    const { host, vm } = await hostWithVm(binary);
    const fork = await vm.fork({ count: 3 });
    const [first, winner] = fork.children;
    const grandchild = await childOf(first);
    expect(fork.take(winner)).toBe(winner);
    expect(() => fork.take(vm)).toThrow(TypeError);
    await Promise.all([fork.close(), fork.close()]);

    expect(states(fork.children)).toEqual(['exited', 'running', 'exited']);
    expect([await first.exited, isAlive(first.pid as number)]).toEqual([
      { reason: 'killed', signal: 'SIGKILL' },
      false,
    ]);
    expect(host.vms.list()).toEqual([vm, winner, grandchild]);
    expect(() => fork.take(first)).toThrow(expect.objectContaining({ code: 'CLOSED' }));
    await expectFailure(host.restore(fork.snapshot), 'CLOSED');
    await Promise.all([vm.close(), vm.close()]);
    for (const each of [winner, grandchild]) await expectSeeds(each, 1);
  });

  test('forkSettled gives every child, and leaving it early kills those not given', async () => {
    const { host, vm } = await hostWithVm(binary);
    const given: Vm[] = [];
    for await (const result of vm.forkSettled({ count: 4, each: (index) => ({ name: `n${index}` }) })) {
      expect(result).toMatchObject({ status: 'fulfilled', value: { name: `n${result.index}` } });
      given.push(result.value);
    }
    expect(given.map(({ name }) => name).sort()).toEqual(['n0', 'n1', 'n2', 'n3']);
    for await (const result of vm.forkSettled({ count: 8 })) if (given.push(result.value) === 6) break;

    expect(new Set(host.vms.list())).toEqual(new Set([vm, ...given]));
    expect(childPids()).toHaveLength(7);
    for (const child of given) await expectSeeds(child, 1);
  });

  test('a signal ends restoreSettled, and the children that were given go on', async () => {
    const { host, vm } = await hostWithVm(binary);
    await using point = await vm.checkpoint();
    const controller = new AbortController();
    const results = host.restoreSettled(point, { count: 6, signal: controller.signal });
    const { value: child } = (await results.next()).value;
    controller.abort();
    await expectFailure(results.next(), 'ABORTED');
    expect(host.vms.list()).toEqual([vm, child]);
    await expectSeeds(child, 1);
  });

  test('pages stay while a VM, a handle, a name or a suspension needs them, and then go without gc', async () => {
    const host = await openHost(binary);
    const holders = {
      child: async (vm: Vm) => {
        const child = await childOf(vm);
        return () => child.kill();
      },
      mappedChild: async (vm: Vm) => {
        const child = await childOf(vm, { memory: 'mapped' });
        return () => child.kill();
      },
      handle: async (vm: Vm) => {
        const point = await vm.checkpoint();
        return () => point.close();
      },
      name: async (vm: Vm) => {
        await (await vm.snapshot({ name: 'kept' })).close();
        return () => host.snapshots.delete('kept');
      },
      suspension: async (vm: Vm) => {
        await vm.suspend();
        return () => host.vms.discard(vm.id);
      },
    };
    for (const [name, hold] of Object.entries(holders)) {
      const vm = await boot(host);
      await write(vm, 1);
      const release = await hold(vm);
      await vm.close();
      expect(bytesHeld(host), name).toBeGreaterThan(mib);
      await release();
      await eventually(() => expect(bytesHeld(host), name).toBe(0));
    }
    expect((await host.lineage.roots()).length).toBe(5);
  });

  test('closing the host finishes pending keeps, and kills its VMs but not suspended ones', async () => {
    const { host, vm } = await hostWithVm(binary, { memoryMiB: 64 }, { pool: 2 });
    const [sleeper, other] = (await vm.fork({ count: 2 })).children;
    await probe(vm).fill({ offsetMiB: 1, seed: 2 });
    const point = await vm.checkpoint();
    const pending = [point.keep({ name: 'keep' }), other.snapshot({ name: 'snapshot' }), sleeper.suspend()];
    await Promise.all([host.close(), host.close(), ...pending]);

    expect([states([vm, other, sleeper]), childPids()]).toEqual([['exited', 'exited', 'suspended'], []]);
    for (const call of [
      () => boot(host),
      () => host.restore('keep'),
      () => host.wake(sleeper.id),
      () => vm.fork(),
    ]) {
      await expectFailure(call(), 'CLOSED');
    }
    const next = await reopen(host);
    const [kept] = (await next.restore('keep')).children;
    expect(await probe(kept).checksum({ offsetMiB: 61 })).toBe(sumOf(2, 61));
    await expectSeeds((await next.restore('snapshot')).children[0], 1, 0);
    await expectSeeds(await next.wake(sleeper.id), 1, 0);
  });

  test('closing the host at any moment of a boot and a fork leaves no process or descriptor', async () => {
    const dir = scratchDir();
    const counts: number[] = [];
    for (const delayMs of [400, 0, 2, 5, 10, 15, 20, 30, 40, 60]) {
      const host = await openHost(binary, { dir, pool: 2 });
      const work = boot(host).then((vm) => vm.fork({ count: 4 }));
      const outcome = work.then(
        () => 'CLOSED',
        (error) => error.code,
      );
      await Promise.race([outcome, new Promise((resolve) => setTimeout(resolve, delayMs))]);
      await host.close();
      expect([await outcome, childPids(), readdirSync(`${dir}/scratch`)]).toEqual(['CLOSED', [], []]);
      counts.push(readdirSync('/proc/self/fd').length);
    }
    await eventually(() => expect(readdirSync('/proc/self/fd').length).toBeLessThanOrEqual(counts[0]));
  });

  test('a guest that reboots ends its VM and its console, and later calls say so', async () => {
    const { host, vm } = await hostWithVm(binary);
    const announced = once(host, 'exit');
    await probe(vm).reboot();
    expect(await announced).toEqual([vm, { reason: 'exited', code: 0 }]);
    expect([vm.state, host.vms.get(vm.id)]).toEqual(['exited', undefined]);
    await eventually(() => expect(vm.console.readableEnded).toBe(true));
    for (const call of [vm.fork(), vm.pause(), vm.suspend()].map((each) =>
      expectFailure(each, 'INVALID_STATE', /has ended/),
    ))
      await call;
    await vm.kill();
    expect((await host.lineage.get(vm)).ended).toMatchObject({ reason: 'exited', code: 0 });
  });

  test('a console that nobody reads keeps its last 256 KiB, and never holds the guest up', async () => {
    const { vm } = await hostWithVm(binary);
    const bytes = binary === simulator ? 2 * mib : 2000;
    vm.console.pause().write(`@AAAo${bytes.toString(36)}\n`);
    await eventually(() => expect(vm.console.recent().subarray(-8).toString()).toContain('=AAA'));
    expect(vm.console.recent().length).toBeGreaterThanOrEqual(Math.min(bytes, 2 ** 18));
    expect(vm.console.recent().length + vm.console.readableLength).toBeLessThanOrEqual(2 ** 19);
    await expectSeeds(vm, 1);
  });

  test('the host announces each step of a life', async () => {
    const host = await openHost(binary);
    const seen: string[] = [];
    const names = ['start', 'pause', 'resume', 'checkpoint', 'fork', 'rollback', 'suspend', 'wake', 'exit'];
    for (const name of names) host.on(name, (subject) => seen.push(`${name} ${subject.name ?? ''}`.trim()));
    const vm = await boot(host, { name: 'a' });
    await Promise.all([vm.pause(), vm.pause(), vm.resume(), vm.resume()]);
    const fork = await vm.fork({ each: () => ({ name: 'b' }) });
    await vm.rollback(fork.snapshot);
    await vm.suspend();
    await host.wake('a');
    await fork.close();
    await host.close();
    expect(seen.join(', ')).toBe(
      'start a, pause a, resume a, checkpoint a, start b, fork, rollback a, checkpoint a, suspend a, wake a, exit b, exit a',
    );
  });
});

test('when some children fail, fork gives none and forkSettled gives the others', async () => {
  const tickets = scratchDir();
  // Each process takes the first free number, and every second one fails its load.
  const binary = script(`n=0; until mkdir '${tickets}'/$n 2>/dev/null; do n=$((n + 1)); done
    [ -d '${tickets}/failing' ] && [ $((n % 2)) = 0 ] && export VMFORK_SIMULATOR_FAULTS=fail-load
    exec '${simulator}' "$@"`);
  const { host, vm } = await hostWithVm(binary);
  mkdirSync(`${tickets}/failing`);
  await expectFailure(vm.fork({ count: 6 }), 'FIRECRACKER_API', /fail-load/);
  expect([host.vms.list(), childPids()]).toEqual([[vm], [vm.pid]]);

  const results = [];
  for await (const result of vm.forkSettled({ count: 6 })) results.push(result);
  expect(results.map(({ index }) => index).sort()).toEqual([0, 1, 2, 3, 4, 5]);
  expect(results.flatMap(({ reason }) => reason?.code ?? [])).toEqual(Array(3).fill('FIRECRACKER_API'));
  for (const { value } of results) if (value) await expectSeeds(value, 1);
});

test('the pool fills by itself once a VM runs, and children take its processes', async () => {
  const { vm } = await hostWithVm(simulator, {}, { pool: 3 });
  await eventually(() => expect(childPids()).toHaveLength(4));
  const ready = childPids();
  expect(ready).toContain((await childOf(vm)).pid);
  await eventually(() => expect(childPids()).toHaveLength(5));
});
