import { expect, test } from 'vitest';
import { simulator } from 'vmfork/testing';
import { hostWithVm, probe, sumOf } from './setup.js';

test("a suspended VM's state goes on under the same id", async () => {
  const { host, vm } = await hostWithVm(simulator);
  await vm.suspend();
  await using state = await host.vms.snapshotOf(vm.id);
  expect(await host.vms.suspended()).toMatchObject([{ vm: vm.id, snapshot: state.id }]);
  expect((await state.info()).origin).toEqual(host.origin);
  await vm.kill();

  await using fork = await host.restore(state, { each: () => ({ id: vm.id }) });
  expect(host.vms.get(vm.id)).toBe(fork.children[0]);
  expect(await probe(fork.children[0]).checksum({ mib: 1 })).toBe(sumOf(1));
  await expect(host.restore(state, { each: () => ({ id: '../x' }) })).rejects.toThrow('16 hex digits');
});
