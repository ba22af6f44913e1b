// Timings, and failures that have no caller, go to node:diagnostics_channel.
import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import { rmSync, writeFileSync } from 'node:fs';
import { expect, onTestFinished, test } from 'vitest';
import { VmforkError } from 'vmfork';
import { simulator } from 'vmfork/testing';
import {
  childOf,
  eventually,
  expectSeeds,
  hostWithVm,
  newDisk,
  onEachBench,
  scratchDir,
  script,
} from '../vm/setup.js';

function listen(channel: string) {
  const messages = [];
  const note = (message: unknown) => void messages.push(message);
  subscribe(channel, note);
  onTestFinished(() => void unsubscribe(channel, note));
  return messages;
}

onEachBench((binary) => {
  test('a fork gives the timings of its capture, its starts, its drain and itself', async () => {
    const { vm } = await hostWithVm(binary);
    await (await vm.snapshot()).close();
    const messages = listen('vmfork:timing');
    const named = (wanted: string) => messages.filter(({ name }) => name === wanted);
    const fork = await vm.fork({ count: 2 });
    await fork.drained;
    await eventually(() => expect(named('drain')).not.toEqual([]));

    const { prepareMs, pauseMs } = fork.timings;
    expect(named('capture')).toMatchObject([{ id: fork.snapshot.id, timings: { prepareMs, pauseMs } }]);
    expect(pauseMs).toBeGreaterThan(0);
    expect(named('capture')[0].timings.captureMs).toBeGreaterThanOrEqual(pauseMs);
    expect([named('start').length, named('fork').length]).toEqual([2, 1]);
    for (const { id, timings } of messages) {
      expect(id).toMatch(/./);
      expect(Math.min(...Object.values<number>(timings))).toSatisfy((ms) => Number.isFinite(ms) && ms >= 0);
    }
  });

  test('a life in which nothing goes wrong reports no error', async () => {
    const errors = listen('vmfork:error');
    const { host, vm } = await hostWithVm(binary, { drives: [{ path: newDisk() }] }, { pool: 2 });
    await (await vm.fork({ count: 2 })).close();
    await (await childOf(vm, { memory: 'mapped' })).kill({ force: true });
    await (await vm.snapshot({ name: 'kept' })).close();
    await vm.rollback('kept');
    await vm.suspend();
    await expectSeeds(await host.wake(vm.id), 1);
    await host.snapshots.delete('kept');
    await host.close();
    expect(errors).toEqual([]);
  });
});

test('a pool that cannot refill reports why, and fails no call', async () => {
  const broken = `${scratchDir()}/broken`;
  const binary = script(`[ -e '${broken}' ] && echo out of order >&2 && exit 3; exec '${simulator}' "$@"`);
  const { host, vm } = await hostWithVm(binary, {}, { pool: 1 });
  await host.warm();
  const errors = listen('vmfork:error');
  writeFileSync(broken, '');
  await expectSeeds(await childOf(vm), 1);
  await eventually(() => expect(errors).not.toEqual([]));
  expect(errors[0]).toEqual({ during: expect.stringMatching(/./), error: expect.any(VmforkError) });
  expect(errors[0].error.message).toMatch(/out of order/);
  rmSync(broken);
  await expectSeeds(await childOf(vm), 1);
});
