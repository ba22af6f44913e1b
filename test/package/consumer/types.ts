// Compiled, never run. Each expected error would be missing if a type had decayed to `any`.
import { type Fork, Host, type Vm, VmforkError } from 'vmfork';
import { MemoryImage } from 'vmfork/memory';
import { Sandbox } from 'vmfork/sandbox';
import { Probe, probeGuest } from 'vmfork/testing';

export async function use(): Promise<void> {
  await using host = await Host.open();
  const vm: Vm = await host.boot({ ...probeGuest, memoryMiB: 64 });
  const fork: Fork = await vm.fork({ count: 2 });
  await new Probe(fork.children[0]).ping();
  await using image = await MemoryImage.open(['memory']);
  await using box = await Sandbox.create(host, 'python');

  // @ts-expect-error: no such strategy
  await vm.fork({ strategy: 'fast' });
  // @ts-expect-error: internal members are stripped
  vm.run;
  // @ts-expect-error: a size is a number
  image.size.length;
  // @ts-expect-error: a command is text
  await box.commands.run(1);
  // @ts-expect-error: no such code
  new VmforkError('NO_SUCH_CODE', '');
}
