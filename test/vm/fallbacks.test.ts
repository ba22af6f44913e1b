// What `auto` does where a live fork or lazy memory cannot work.
import { chmodSync, copyFileSync, existsSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test, vi } from 'vitest';
import type { Vm } from 'vmfork';
import { simulator } from 'vmfork/testing';
import {
  boot,
  childOf,
  expectConsistent,
  expectFailure,
  expectSeeds,
  faultySimulator,
  hostWithVm,
  lazyBenches,
  onEachBench,
  openHost,
  probe,
  scratchDir,
  script,
  sumOf,
  testUnless,
  write,
} from './setup.js';
import { asUser, ramfsDisk, runProgram, whyNoMounts, whyNoUser } from './system.js';

/** Checks the reason that is given, and that forks by copy are right for two generations. */
async function expectCopies(vm: Vm, memory: string, reason: RegExp): Promise<void> {
  await expectFailure(vm.fork({ strategy: 'live' }), 'LIVE_UNAVAILABLE', reason);
  expect(vm.stats().whyNotLive).toMatch(reason);
  await probe(vm).startWriter({ offsetMiB: 8, mib: 1 });
  const fork = await vm.fork();
  expect(fork).toMatchObject({ strategy: 'copy', memory, fallback: expect.stringMatching(reason) });
  const [child] = fork.children;
  for (const each of [vm, child]) await probe(each).stopWriter();
  await write(vm, 2, 1);
  await write(child, 3, 2);
  const [sibling, grandchild] = [await childOf(vm), await childOf(child)];
  await expectSeeds(sibling, 1, 2, 0);
  await expectSeeds(grandchild, 1, 0, 3);
  for (const each of [sibling, grandchild]) await expectConsistent(each);
}

async function expectMapped(binary: string): Promise<void> {
  const { vm } = await hostWithVm(binary);
  await expectFailure(vm.fork({ memory: 'lazy' }), 'USERFAULTFD_UNAVAILABLE', /setfacl.*'mapped'/);
  await expectCopies(vm, 'mapped', /userfaultfd/);
}

onEachBench((binary) => {
  test('a VM that was booted without `ready` forks by copy, and its children fork live', async () => {
    const { vm } = await hostWithVm(binary, { ready: undefined });
    expect(vm.stats().memory).toBe('booted');
    await expectCopies(vm, 'lazy', /without `ready`/);
    expect((await (await childOf(vm)).fork()).strategy).toBe('live');
  });

  test('a VM in mapped memory forks by copy', async () => {
    const { vm } = await hostWithVm(binary);
    await expectCopies(await childOf(vm, { memory: 'mapped' }), 'lazy', /'mapped'/);
  });

  testUnless(
    whyNoMounts,
    'where holes are not exact, a Diff does not wipe the pages that it left out',
    async () => {
      vi.stubEnv('VMFORK_RUN_DIR', await ramfsDisk());
      const { vm } = await hostWithVm(binary, { ready: undefined }).finally(() => vi.unstubAllEnvs());
      await expectCopies(vm, 'lazy', /without `ready`/);
    },
  );
});

test('a binary that cannot save its vmstate alone fails the trial, and forks by copy into lazy memory', async () => {
  const { vm } = await hostWithVm(faultySimulator('no-vmstate-on-enotdir').binary);
  await expectCopies(vm, 'lazy', /trial of a live fork failed/);
});

test('a simulator without userfaultfd forks by copy into mapped memory', () =>
  expectMapped(faultySimulator('no-userfaultfd').binary));

const [, real] = lazyBenches;
const whyNotDenied =
  real.skip ?? (whyNoMounts || (!existsSync('/dev/userfaultfd') && 'there is no /dev/userfaultfd'));

testUnless(whyNotDenied, 'so does a Firecracker that may not use userfaultfd', () => {
  const hideDevice = 'mount --bind /dev/null /dev/userfaultfd && exec "$0" "$@"';
  return expectMapped(script(`exec unshare --mount sh -c '${hideDevice}' '${real.binary}' "$@"`));
});

const forkTwice = `
  const host = await open();
  const vm = await boot(host);
  await new Probe(vm).startWriter({ offsetMiB: 8, mib: 1 });
  const { children, strategy, memory, fallback } = await vm.fork();
  await vm.kill();
  await (await children[0].snapshot({ name: 'kept' })).close();
  const [last] = (await host.restore('kept', { memory: 'mapped' })).children;
  const { consistent } = await new Probe(last).verifyWriter();
  report({ isRoot: process.geteuid() === 0, strategy, memory, fallback, consistent, sum: await checksum(last) });
  await host.close();`;
const whole = { isRoot: false, memory: 'lazy', consistent: true, sum: sumOf(1) };

testUnless(whyNoUser, 'an ordinary user forks the simulator live', async () => {
  expect(await runProgram(simulator, forkTwice, { under: asUser })).toEqual({ ...whole, strategy: 'live' });
});

testUnless(whyNoUser, 'a process that we may not trace forks by copy into lazy memory', async () => {
  const home = scratchDir();
  const binary = join(home, 'firecracker');
  copyFileSync(simulator, binary);
  // The kernel lets no ordinary user trace a program that they can run but not read.
  chmodSync(binary, 0o111);
  const result = await runProgram(binary, forkTwice, { under: asUser, home });
  expect(result).toEqual({ ...whole, strategy: 'copy', fallback: expect.stringMatching(/ptrace/) });
});

test('a shortage during the trial is not held against the binary', async () => {
  const { binary, setFaults } = faultySimulator('fail-memory-write');
  const host = await openHost(binary);
  await expectFailure(boot(host), 'DISK_FULL');
  setFaults('');
  expect((await (await boot(host)).fork()).strategy).toBe('live');
});

test.each(['1.8.0', '1.10.1', '1.12.1', '1.13.0', '1.14.0', '1.17.0'])(
  'release %s forks in every manner',
  async (version) => {
    const { vm } = await hostWithVm(faultySimulator('', version).binary, { vsock: true, entropy: true });
    const mapped = await childOf(vm, { strategy: 'live', memory: 'mapped' });
    await write(mapped, 2, 1);
    const lazy = await childOf(mapped, { memory: 'lazy' });
    await write(lazy, 3, 2);
    await expectSeeds(await childOf(lazy, { strategy: 'copy' }), 1, 2, 3);
  },
);

test('a balloon of a release that does not report discards still gives zeros in children', async () => {
  const { vm } = await hostWithVm(faultySimulator('', '1.10.1').binary, { balloon: true });
  await write(vm, 2, 1);
  await probe(vm).discard({ mib: 2 });
  await write(vm, 3, 1);
  await expectSeeds(await childOf(vm), 0, 3);
});
