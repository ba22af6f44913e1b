import { VmforkError } from '../base/errors.js';

export type RootKind = 'pmem' | 'block';

/** A guest spends this share of a pmem device's size on describing its pages. */
const descriptorShare = 1 / 64;
/** The share of its memory that those descriptors may take by default. */
const affordableShare = 1 / 8;
/** What Linux needs beside them to get through its boot. */
const minBootMiB = 64;

/** Puts on pmem what a guest can afford, starting with the last, which the most images have in common. */
export function affordableKinds(sizes: readonly number[], memoryMiB: number): RootKind[] {
  let left = (affordableShare * memoryMiB * 2 ** 20) / descriptorShare;
  const kindOf = (bytes: number): RootKind => {
    if (bytes > left) return 'block';
    left -= bytes;
    return 'pmem';
  };
  return sizes.toReversed().map(kindOf).reverse();
}

/** Such a guest would die in its boot, with nothing to say why. */
export function checkFitsPmem(sizes: readonly number[], memoryMiB: number): void {
  const neededMiB = Math.ceil((descriptorShare * sizes.reduce((sum, bytes) => sum + bytes, 0)) / 2 ** 20);
  if (neededMiB + minBootMiB <= memoryMiB || neededMiB <= affordableShare * memoryMiB) return;
  const message = `This root on pmem would take ${neededMiB} MiB of the guest's ${memoryMiB} MiB. Leave root unset, or raise memoryMiB.`;
  throw new VmforkError('RESOURCE_LIMIT', message, { neededMiB, memoryMiB });
}

/** Linux names the devices of each kind in the order in which they were attached. */
export function deviceName(kind: RootKind, index: number): string {
  return kind === 'pmem' ? `/dev/pmem${index}` : `/dev/vd${String.fromCharCode('a'.charCodeAt(0) + index)}`;
}

/** Tells the agent of a root's devices, which are attached first and from the topmost down. */
export function rootBootArgs(kinds: readonly RootKind[]): string {
  const counts = { pmem: 0, block: 0 };
  const [top, ...below] = kinds.map((kind) => deviceName(kind, counts[kind]++));
  const flags = kinds[0] === 'pmem' ? 'dax' : '';
  const layers = below.map((device, index) => (kinds[index + 1] === 'pmem' ? `${device}:dax` : device));
  const args = `vmfork.root=${top} vmfork.rootfstype=ext4 vmfork.rootflags=${flags}`;
  return layers.length > 0 ? `${args} vmfork.layers=${layers.join(',')}` : args;
}
