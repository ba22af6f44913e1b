// The children of one fork are all loaded before any of them runs.
import { expect, test } from 'vitest';
import type { Vm } from 'vmfork';
import {
  childPids,
  expectFailure,
  expectSeeds,
  faultySimulator,
  hostWithVm,
  onEachBench,
  probe,
} from './setup.js';

onEachBench((binary) => {
  test('no child answers before the last is loaded, and none loses what it was sent meanwhile', async () => {
    const { host, vm } = await hostWithVm(binary, {}, { concurrency: 1 });
    const events: string[] = [];
    const answers: Promise<unknown>[] = [];
    host.on('start', (child) => {
      events.push('start');
      answers.push(expectSeeds(child, 1).then(() => events.push('answer')));
    });
    await vm.fork({ count: 4 });
    await Promise.all(answers);
    expect(events).toEqual([...Array(4).fill('start'), ...Array(4).fill('answer')]);
  });

  test('a child of forkSettled does not wait for its siblings', async () => {
    const { host, vm } = await hostWithVm(binary, {}, { concurrency: 1 });
    for await (const result of vm.forkSettled({ count: 200 })) {
      await probe(result.value).ping();
      expect(host.vms.list().length).toBeLessThan(200);
      break;
    }
    expect(host.vms.list()).toHaveLength(2);
  });

  test("what a listener for 'start' does to a child holds after the fork", async () => {
    const { host, vm } = await hostWithVm(binary, {}, { concurrency: 1 });
    const deeds = [
      (child: Vm) => child.pause(),
      (child: Vm) => child.kill(),
      (child: Vm) => child.kill({ force: true }),
      (child: Vm) => child.fork(),
    ];
    const done = [];
    host.on('start', (child) => done.push(deeds.shift()?.(child)));
    const { children } = await vm.fork({ count: 5 });
    const [, , , fork] = await Promise.all(done);
    expect(children.map(({ state }) => state)).toEqual(['paused', 'exited', 'exited', 'running', 'running']);
    let hasAnswered = false;
    const answer = probe(children[0])
      .ping()
      .then(() => (hasAnswered = true));
    await expectSeeds(fork.children[0], 1);
    await expectSeeds(children[3], 1);
    expect(hasAnswered).toBe(false);
    await children[0].resume();
    await answer;
  });
});

test.each([
  ['fail-resume', 'FIRECRACKER_API'],
  ['exit-resume', 'FIRECRACKER_EXITED'],
  ['hang-resume', 'ABORTED'],
])('children that are loaded and then %s leave only the parent (%s)', async (fault, code) => {
  const { binary, setFaults } = faultySimulator();
  const { host, vm } = await hostWithVm(binary);
  setFaults(fault);
  const stop = new AbortController();
  let loaded = 0;
  host.on('start', () => {
    if (++loaded === 3 && code === 'ABORTED') setImmediate(() => stop.abort());
  });
  await expectFailure(vm.fork({ count: 3, signal: stop.signal }), code);
  expect(loaded).toBe(3);
  expect(childPids()).toEqual([vm.pid]);
  await expectSeeds(vm, 1);
});
