// Past the host's limits a fork is refused with RESOURCE_LIMIT, and the VMs that run go on.
import { rmSync, writeFileSync } from 'node:fs';
import { freemem } from 'node:os';
import { expect, test } from 'vitest';
import { simulator } from 'vmfork/testing';
import {
  boot,
  childOf,
  childPids,
  expectFailure,
  expectSeeds,
  hostWithVm,
  isRoot,
  mib,
  onEachBench,
  openHost,
  scratchDir,
  script,
  sumOf,
  testUnless,
} from './setup.js';
import { asUser, runProgram, whyNoUser } from './system.js';

/** Forks until it is refused. Each pass leaves one more unit of the resource, so that another step meets the limit. */
const forkUntilRefused = (passes: number, take: string) => `
  import { closeSync, openSync } from 'node:fs';
  import { spawn } from 'node:child_process';
  import { once } from 'node:events';
  const host = await open();
  const vm = await boot(host);
  await (await vm.fork()).close();
  const held = [];
  for (let unit = 0; unit < ${passes}; unit++) held.push(${take});
  const [refusals, sums] = [new Set(), new Set()];
  for (const release of held) {
    for (let isRefused = false; !isRefused; ) {
      await new Probe(vm).fill({ offsetMiB: 1, length: 4096, seed: sums.size + host.vms.list().length });
      try {
        await (await vm.fork()).drained;
      } catch (error) {
        isRefused = refusals.add(error.code === 'RESOURCE_LIMIT' && /Close some VMs/.test(error.message) ? 'typed' : error.stack);
      }
    }
    await release();
  }
  const vms = host.vms.list();
  for (const each of vms) sums.add(await checksum(each));
  for (const child of vms.slice(1)) await child.kill();
  sums.add(await checksum((await vm.fork()).children[0]));
  await vm.snapshot({ name: 'afterwards' });
  await host.close();
  report({ refusals: [...refusals], sums: [...sums], forked: vms.length > 2 });`;
const unharmed = { refusals: ['typed'], sums: [sumOf(1)], forked: true };

onEachBench((binary) => {
  test('past the limit on descriptors', async () => {
    const body = forkUntilRefused(24, "closeSync.bind(null, openSync('/dev/null'))");
    expect(await runProgram(binary, body, { under: ['prlimit', '--nofile=160'] })).toEqual(unharmed);
  });

  test('past minFreeMiB', async () => {
    const { host, vm } = await hostWithVm(binary);
    await vm.snapshot({ name: 'kept' });
    const full = await openHost(binary, { dir: host.dir, minFreeMiB: 2 ** 30 });
    await expectFailure(boot(full), 'RESOURCE_LIMIT', /lower minFreeMiB/);
    await expectFailure(full.restore('kept'), 'RESOURCE_LIMIT', /lower minFreeMiB/);

    // A thousand children are reckoned at 2000 MiB.
    const tight = await openHost(binary, {
      dir: host.dir,
      minFreeMiB: Math.max(0, Math.floor(freemem() / mib) - 1000),
    });
    const [parent] = (await tight.restore('kept')).children;
    await expectFailure(parent.fork({ count: 1000 }), 'RESOURCE_LIMIT', /1000 more/);
    expect(parent.stats().captures).toBe(0);
    await expectSeeds(await childOf(parent), 1);
  });

  test('when a child cannot map its memory', async () => {
    const flag = `${scratchDir()}/tight`;
    const { vm } = await hostWithVm(script(`[ -e '${flag}' ] && ulimit -v 1000000; exec '${binary}' "$@"`), {
      memoryMiB: 1024,
    });
    writeFileSync(flag, '');
    await expectFailure(vm.fork({ count: 2 }), 'RESOURCE_LIMIT', /Close some VMs/);
    expect(childPids()).toEqual([vm.pid]);
    rmSync(flag);
    await expectSeeds(await childOf(vm), 1);
  });
});

test('every call gives RESOURCE_LIMIT wherever it runs out of descriptors, on the simulator', async () => {
  const body = `import { closeSync, openSync, writeFileSync } from 'node:fs';
    writeFileSync('disk', Buffer.alloc(2 ** 20));
    const host = await open();
    const vm = await boot(host, { drives: [{ path: 'disk' }] });
    const [mapped] = (await vm.fork({ memory: 'mapped' })).children;
    await (await vm.snapshot({ name: 'kept' })).close();
    const drain = (fork) => fork.drained.finally(() => fork.close());
    const calls = {
      open: async () => (await open()).close(),
      boot: async () => (await boot(host)).kill(),
      fork: async () => drain(await vm.fork({ count: 3 })),
      copy: async () => drain(await mapped.fork({ count: 2, memory: 'mapped' })),
      restore: async () => drain(await host.restore('kept')),
      snapshot: async () => (await vm.snapshot({ name: 'next', replace: true })).close(),
      rollback: () => vm.rollback('kept'),
      suspend: () => vm.suspend().then(() => host.wake(vm.id)),
    };
    const [failures, sums] = [new Set(), new Set()];
    for (const spare of [0, 1, 2, 4, 7, 10, 13, 16]) {
      for (const [name, call] of Object.entries(calls)) {
        const held = [];
        assert.throws(() => { for (;;) held.push(openSync('/dev/null')); });
        for (const fd of held.splice(0, spare)) closeSync(fd);
        await call().catch(({ code, message }) => failures.add(name + (code === 'RESOURCE_LIMIT' ? '' : message)));
        for (const fd of held) closeSync(fd);
        if (vm.state === 'suspended') await host.wake(vm.id);
        assert.deepEqual(host.vms.list(), [vm, mapped]);
        sums.add(await checksum(vm)).add(await checksum(mapped));
      }
    }
    await host.close();
    report({ failures: [...failures].sort(), sums: [...sums] });`;
  expect(await runProgram(simulator, body, { under: ['prlimit', '--nofile=200'] })).toEqual({
    failures: ['boot', 'copy', 'fork', 'open', 'restore', 'rollback', 'snapshot', 'suspend'],
    sums: [sumOf(1)],
  });
});

const whyNoOwnUser = whyNoUser || (!isRoot && "the limit would count this user's other processes");

testUnless(whyNoOwnUser, 'past the limit on processes, on the simulator', async () => {
  const take = `((child) => () => child.kill() && once(child, 'exit'))(spawn('cat', { stdio: ['pipe', 'ignore', 'ignore'] }))`;
  const under = ['prlimit', '--nproc=64', ...asUser];
  expect(await runProgram(simulator, forkUntilRefused(10, take), { under })).toEqual(unharmed);
});
