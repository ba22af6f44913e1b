import { chmodSync, existsSync, readdirSync, readFileSync, statSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { simulator } from 'vmfork/testing';
import { titleOf } from '../contract/by-hand.js';
import {
  childOf,
  childPids,
  eventually,
  expectConsistent,
  expectFailure,
  expectSeeds,
  hostWithVm,
  isAlive,
  isRoot,
  lazyBenches,
  newDisk,
  openHost,
  patternOf,
  probe,
  scratchDir,
  sumOf,
  testUnless,
  write,
} from './setup.js';
import { asUser, runProgram, startProgram, whyNoMounts, whyNoUser } from './system.js';

const [, { binary, ...real }] = lazyBenches;
const skip =
  real.skip ??
  (whyNoMounts || (existsSync(join(dirname(binary), 'jailer')) ? undefined : 'there is no jailer'));
const userOf = ({ pid }) => Number(/^Uid:\s+(\d+)/m.exec(readFileSync(`/proc/${pid}/status`, 'utf8'))?.[1]);

describe.skipIf(skip)(titleOf({ name: 'jailed Firecracker', binary, skip }), () => {
  test('each VM has its own user and root, and forks in every manner while it writes', async () => {
    const { host, vm } = await hostWithVm(binary, { vsock: true }, { jailer: true, pool: 2 });
    await probe(vm).startWriter({ offsetMiB: 8, mib: 1 });
    const chain = [vm];
    for (const [strategy, memory] of [
      ['live', 'lazy'],
      ['copy', 'lazy'],
      ['live', 'mapped'],
      ['copy', 'mapped'],
      ['copy', 'lazy'],
    ]) {
      const parent = chain[chain.length - 1];
      await write(parent, chain.length + 1, chain.length);
      chain.push(await childOf(parent, { strategy, memory }));
      await probe(parent).stopWriter();
    }
    await expectSeeds(chain[5], 1, 2, 3, 4, 5, 6);
    for (const each of chain) await expectConsistent(each);
    expect(new Set([0, ...chain.map(userOf)]).size).toBe(7);
    expect(chain.map(({ pid }) => existsSync(`/proc/${pid}/root${host.dir}`))).not.toContain(true);
    expect(chain.map(({ vsockPath }) => statSync(vsockPath).isSocket())).not.toContain(false);
    await host.close();
    expect([childPids(), readdirSync(join(host.dir, 'scratch'))]).toEqual([[], []]);
  });

  test("drives are cloned, the user's files stay as they were, and snapshots leave the jail", async () => {
    const [path, shared] = [newDisk(), newDisk()];
    writeFileSync(shared, patternOf(7));
    chmodSync(shared, 0o644);
    const drives = [{ path }, { path: shared, readOnly: true }];
    const { host, vm } = await hostWithVm(binary, { drives }, { jailer: { uid: 0x6000_0001 } });
    await probe(vm).writeDisk({ mib: 1, seed: 2 });
    await (await childOf(vm)).snapshot({ name: 'jailed' });
    await probe(vm).writeDisk({ mib: 1, seed: 3 });
    await vm.rollback('jailed');
    await vm.suspend();
    await host.wake(vm.id);
    expect(userOf(vm)).toBe(0x6000_0001);

    const [free] = (await (await openHost(binary, { dir: host.dir })).restore('jailed')).children;
    for (const each of [vm, free]) {
      const sums = [await probe(each).checksumDisk({ disk: 0 }), await probe(each).checksumDisk({ disk: 1 })];
      expect(sums).toEqual([sumOf(2), sumOf(7)]);
    }
    expect([readFileSync(path).equals(patternOf(0)), statSync(path).uid]).toEqual([true, 0]);
  });

  test('jailed VMs die with their host, and the next host clears their jails', async () => {
    const body = `const host = await open({ jailer: true });
      await (await boot(host)).fork({ count: 2, memory: 'mapped' });
      report(host.vms.list().map(({ pid }) => pid));`;
    const { next, child, dir } = startProgram(binary, body);
    const pids = await next();
    expect(pids.filter(isAlive)).toHaveLength(3);
    child.kill('SIGKILL');
    await eventually(() => expect(pids.filter(isAlive)).toEqual([]));
    await (await openHost(binary, { dir })).close();
    expect(readdirSync(join(dir, 'scratch'))).toEqual([]);
  });
});

testUnless(!isRoot && 'the jailer needs root', 'a missing jailer names the way to get one', async () => {
  const jailer = { path: join(scratchDir(), 'jailer') };
  await expectFailure(openHost(simulator, { jailer }), 'TOOL_MISSING', /vmfork setup/);
});

testUnless(whyNoUser, 'an ordinary user is told that the jailer needs root', async () => {
  const body = 'await open({ jailer: true }).catch(({ code, message }) => report([code, message]));';
  expect(await runProgram(simulator, body, { under: asUser })).toEqual([
    'PERMISSION_DENIED',
    expect.stringMatching(/needs root/),
  ]);
});
