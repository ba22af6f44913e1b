// Where memory cannot be shared, or a parent cannot be held, forks still work and say why.
import { expect, test } from 'vitest';
import { simulator } from 'vmfork/testing';
import { attachDebugger, denying, onEachSharingBench } from './kernel.js';
import { childPids, expectFailure, expectSeeds, hostWithVm, script, sumOf, testUnless } from './setup.js';
import { asUser, runProgram, whyNoMounts, whyNoUser, withOwnDevices } from './system.js';

const forkAndCheck = `const host = await open();
  const parent = await boot(host, { balloon: true });
  await new Probe(parent).fill({ mib: 1, seed: 1 });
  const { memory, strategy, fallback = '', children } = await parent.fork({ count: 2 });
  const sum = await new Probe(children[1]).checksum({ mib: 1 });
  const refusal = await parent.fork({ memory: 'shared' }).then(() => 'none', ({ code }) => code);
  await host.close();
  const checks = (await checkHost()).filter(({ name, ok }) => !ok && /shared|parent/.test(name));
  report({ memory, strategy, fallback, sum, refusal, failed: Object.fromEntries(checks.map(({ name, detail }) => [name, detail])) });`;

const unshared = { memory: 'lazy', sum: sumOf(1), refusal: 'SHARING_UNAVAILABLE' };

onEachSharingBench((binary) => {
  test('without ptrace, children have private pages and depend on their parent', async () => {
    const why = expect.stringMatching(/cannot be traced/);
    expect(await runProgram(binary, forkAndCheck, denying('ptrace'))).toEqual({
      ...unshared,
      strategy: 'live',
      fallback: expect.stringMatching(/ends with its VM.*traced.*cannot be shared.*traced/),
      failed: { 'shared-memory': why, 'parent-exit': why },
    });
  });

  test('without a seccomp notifier, a VM with a balloon also forks by copy', async () => {
    const why = expect.stringMatching(/seccomp notifier/);
    expect(await runProgram(binary, forkAndCheck, denying('notifiers'))).toEqual({
      ...unshared,
      strategy: 'copy',
      fallback: expect.stringMatching(/balloon.*notifier.*cannot be shared.*notifier/),
      failed: { 'shared-memory': why, 'parent-exit': why },
    });
  });

  test('a kernel that registers minor faults but cannot map a page protected loses only sharing', async () => {
    const why = expect.stringMatching(/cannot map a shared page write-protected.*6\.4/);
    expect(await runProgram(binary, forkAndCheck, denying('protected-mapping'))).toEqual({
      ...unshared,
      strategy: 'live',
      fallback: why,
      failed: { 'shared-memory': why },
    });
  });

  test('a debugger on one process costs only that VM its sharing, or its hold', async () => {
    const { host, vm } = await hostWithVm(binary);
    await host.warm({ count: 1 });
    const detach = await attachDebugger(childPids().find((pid) => pid !== vm.pid) as number);
    const mixed = await vm.fork({ count: 2 });
    await detach();
    expect(mixed).toMatchObject({
      memory: 'lazy',
      fallback: expect.stringMatching(/cannot be shared.*debugger/),
    });
    expect(mixed.children.map((child) => child.stats().memory).sort()).toEqual(['lazy', 'shared']);

    const [parent] = mixed.children;
    const detachAgain = await attachDebugger(parent.pid as number);
    const unheld = await parent.fork({ count: 2 });
    await detachAgain();
    expect(unheld).toMatchObject({
      memory: 'shared',
      fallback: expect.stringMatching(/ends with its VM.*debugger/),
    });
    for (const child of [...mixed.children, ...unheld.children]) await expectSeeds(child, 1);
    expect((await parent.fork()).fallback).toBeUndefined();
  });

  const isSimulated = binary === simulator;
  testUnless(whyNoUser || (!isSimulated && whyNoMounts), 'an ordinary user has all of it', async () => {
    const under = isSimulated ? asUser : [...withOwnDevices(), ...asUser];
    expect(await runProgram(binary, forkAndCheck, { under })).toEqual({
      memory: 'shared',
      strategy: 'live',
      fallback: '',
      sum: sumOf(1),
      refusal: 'none',
      failed: {},
    });
  });

  if (!isSimulated) return;

  test('a wrapper that stays between us and Firecracker is named as the cause', async () => {
    const { vm } = await hostWithVm(script(`setpriv --pdeathsig KILL '${simulator}' "$@"`));
    const fork = await vm.fork({ count: 2 });
    expect(fork).toMatchObject({ memory: 'lazy', fallback: expect.stringMatching(/wrapper/) });
    await expectSeeds(fork.children[0], 1);
    await expectFailure(vm.fork({ memory: 'shared' }), 'SHARING_UNAVAILABLE', /wrapper.*'auto' or 'lazy'/);
  });
});
