// VMs whose first MiBs hold the pattern of seed 1.
import { expect } from 'vitest';
import type { Host, Vm } from 'vmfork';
import { boot, probe, sumOf } from './setup.js';

export async function filledVm(host: Host, sizeMiB = 32, options = {}): Promise<Vm> {
  const vm = await boot(host, { memoryMiB: 2 * sizeMiB + 8, ...options });
  await probe(vm).fill({ mib: sizeMiB, seed: 1 });
  return vm;
}

export async function expectFilled(vms: readonly Vm[], sizeMiB = 32): Promise<void> {
  const sums = await Promise.all(vms.map((vm) => probe(vm).checksum({ mib: sizeMiB })));
  expect(sums).toEqual(vms.map(() => sumOf(1, 0, sizeMiB)));
}
