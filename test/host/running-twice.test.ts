// A guest that has run on from a suspension never wakes from it again.
import { expect, test } from 'vitest';
import { boot, expectFailure, onEachBench, openHost, probe, scratchDir } from '../vm/setup.js';
import { startProgram } from '../vm/system.js';

/** At each turn of its loop it stands still until its VMs do, and it dies as soon as a guest has run. */
const waker = (id: string, memory: string) => `
  import { setImmediate as nextTurn } from 'node:timers/promises';
  import { block, threadsOfChildren } from '${new URL('./threads.js', import.meta.url)}';
  const host = await open();
  void host.wake('${id}', { memory: '${memory}' });
  for (;; await nextTurn()) {
    for (let quiet = 0; quiet < 5; quiet++, block(1)) {
      const threads = threadsOfChildren();
      if (threads.some(({ state }) => state === 'R' || state === 'D')) quiet = 0;
      if (threads.every(({ ticks }) => ticks < 15)) continue;
      report('the guest ran');
      process.kill(process.pid, 'SIGKILL');
    }
  }`;

onEachBench((binary) => {
  test.each(['lazy', 'mapped'])('when its waker dies as soon as it runs, in %s memory', async (memory) => {
    const home = scratchDir();
    const host = await openHost(binary, { dir: `${home}/store` });
    const vm = await boot(host);
    await probe(vm).startWriter({ mib: 1 });
    await vm.suspend();

    const program = startProgram(binary, waker(vm.id, memory), { home });
    expect([await program.next(), await program.exited]).toEqual(['the guest ran', [null, 'SIGKILL']]);
    await expectFailure(host.wake(vm.id), 'NOT_FOUND');
    expect(await host.vms.suspended()).toEqual([]);
  });
});
