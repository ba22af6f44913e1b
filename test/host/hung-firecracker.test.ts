// Every request to Firecracker has a deadline, and killing and closing always end.
import { expect, onTestFinished, test } from 'vitest';
import type { Vm } from 'vmfork';
import { simulator } from 'vmfork/testing';
import {
  boot,
  childOf,
  childPids,
  eventually,
  expectFailure,
  expectSeeds,
  hostWithVm,
  isAlive,
  onEachBench,
  openHost,
  write,
} from '../vm/setup.js';
import { threadsOf } from './threads.js';

/** Long enough for the requests that must succeed, on a loaded machine. */
const impatient = { requestTimeoutMs: 1500 };
/** Longer than a test may last, so that it passes only if nothing waits for the deadline. */
const patient = { requestTimeoutMs: 600_000 };

async function stop(pid: number): Promise<void> {
  process.kill(pid, 'SIGSTOP');
  onTestFinished(() => void (childPids().includes(pid) && process.kill(pid, 'SIGKILL')));
  await eventually(() => expect(threadsOf(pid).filter(({ state }) => state !== 'T')).toEqual([]));
}

onEachBench((binary) => {
  test('a rollback replaces it', async () => {
    const { vm } = await hostWithVm(binary, {}, impatient);
    await using point = await vm.checkpoint();
    await write(vm, 2);
    const { pid } = vm;
    await stop(pid);
    await vm.rollback(point);
    await expectSeeds(vm, 1);
    await eventually(() => expect(isAlive(pid)).toBe(false));
  });

  test('calls give TIMEOUT, and once it goes on the VM runs and forks with every write', async () => {
    const { host, vm: first } = await hostWithVm(binary, {}, impatient);
    const cases: [memory: string, call: (vm: Vm) => Promise<unknown>][] = [
      ['lazy', (vm) => vm.snapshot({ name: 'never' })],
      ['lazy', (vm) => vm.fork()],
      ['lazy', (vm) => vm.fork({ strategy: 'copy' })],
      ['mapped', (vm) => vm.fork()],
      ['lazy', (vm) => vm.pause()],
      ['lazy', (vm) => vm.suspend()],
    ];
    const vms: Vm[] = [];
    for (const [memory] of cases) {
      const vm = await childOf(first, { memory });
      await write(vm, 2, 1);
      await stop(vm.pid);
      vms.push(vm);
    }
    const calls = cases.map(([, call], index) =>
      expectFailure(call(vms[index]), 'TIMEOUT', /requestTimeoutMs/),
    );
    await expectSeeds(await childOf(first), 1);
    await Promise.all(calls);

    for (const vm of vms) {
      process.kill(vm.pid, 'SIGCONT');
      await write(vm, 3, 2);
      await expectSeeds(await childOf(vm), 1, 2, 3);
      await expectSeeds(vm, 1, 2, 3);
      expect(vm.state).toBe('running');
    }
    expect([await host.snapshots.list(), await host.vms.suspended()]).toEqual([[], []]);
  });

  test('kill and close end it, also behind a call that hangs, and its child lives', async () => {
    const host = await openHost(binary, impatient);
    const ending: Promise<void>[] = [];
    for (const end of [(vm: Vm) => vm.kill(), (vm: Vm) => vm.close()]) {
      const vm = await boot(host);
      await write(vm, 1);
      const child = await childOf(vm);
      await stop(vm.pid);
      const { pid } = vm;
      ending.push(
        Promise.all([expect(vm.checkpoint()).rejects.toThrow(), end(vm)]).then(async () => {
          expect([(await vm.exited).reason, isAlive(pid)]).toEqual(['killed', false]);
          await expectSeeds(child, 1);
        }),
      );
    }
    await Promise.all(ending);
  });

  test('force waits for no deadline, also after a rollback', async () => {
    const { vm } = await hostWithVm(binary, {}, patient);
    await using point = await vm.checkpoint();
    const { pid } = vm;
    await stop(pid);
    const rollingBack = vm.rollback(point);
    await eventually(() => expect(vm.pid).not.toBe(pid));
    await stop(vm.pid);
    await Promise.all([expect(vm.checkpoint()).rejects.toThrow(), vm.kill({ force: true }), rollingBack]);
    expect([vm.state, childPids()]).toEqual(['exited', []]);
  });

  test('closing the host ends, although a snapshot and a suspension are pending', async () => {
    const { host, vm } = await hostWithVm(binary, {}, impatient);
    const other = await boot(host);
    await host.warm({ count: 2 });
    for (const pid of childPids()) await stop(pid);
    const code = expect.stringMatching(/^(TIMEOUT|CLOSED)$/);
    const calls = [vm.snapshot(), other.suspend()].map((call) =>
      expect(call).rejects.toMatchObject({ code }),
    );
    await Promise.all([host.close(), ...calls]);
    expect(childPids()).toEqual([]);
  });

  test('one in the pool costs at most the fork that takes it', async () => {
    const { host, vm } = await hostWithVm(binary, {}, impatient);
    await host.warm({ count: 1 });
    const [pooled] = childPids().filter((pid) => pid !== vm.pid);
    await stop(pooled);
    await childOf(vm).then(
      (child) => expectSeeds(child, 1),
      (error) => expect(error.code).toBe('TIMEOUT'),
    );
    await eventually(() => expect(isAlive(pooled)).toBe(false));
    await write(vm, 2, 1);
    await expectSeeds(await childOf(vm), 1, 2);
  });
});

test.each([-1, Number.NaN, '8'])('a deadline of %s is refused by name', async (requestTimeoutMs) => {
  await expect(openHost(simulator, { requestTimeoutMs })).rejects.toThrow(/^requestTimeoutMs must be/);
});
