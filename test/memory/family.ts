// VMs that are started by hand and forked through vmfork/memory alone, each with a model of its arena.
import { describe, expect, onTestFinished } from 'vitest';
import {
  type FreezeOptions,
  type MemoryCapture,
  type MemoryGuest,
  type MemoryImage,
  type MemoryServer,
  type ServeOptions,
  saveVmstate,
} from 'vmfork/memory';
import { arenaFileOffset, checksumOf, fillPattern } from 'vmfork/testing';
import { benches, titleOf, whyNoUffd } from '../contract/by-hand.js';
import { type BootOptions, boot, paused, resumed, snapshot, start, type TestVm } from '../contract/steps.js';
import { closing, expectBytes, mib, newPath, open } from './setup.js';

/** All that a VM can be loaded from. */
export interface Instant {
  binary: string;
  vmstate: string;
  image: MemoryImage;
  /** What the start of the arena must hold. The rest is left to the writer. */
  model: Buffer;
}

export type Captured = Instant & MemoryCapture;

export interface Member extends TestVm {
  binary: string;
  guest: MemoryGuest;
  model: Buffer;
}

export const modelBytes = 8 * mib;
export const writerRange = { offset: modelBytes, mib: 1 };

export function onEachBench(title: string, define: (binary: string) => void): void {
  for (const usual of benches) {
    const bench = { ...usual, skip: usual.skip ?? whyNoUffd(usual) };
    describe.skipIf(bench.skip)(`${title}, on ${titleOf(bench)}`, () => define(bench.binary));
  }
}

/** A Full snapshot of a guest whose first 4 MiB of arena hold data. */
export async function firstInstant(binary: string, options: BootOptions = {}) {
  const vm = await boot(binary, { memoryMiB: 12, ...options });
  const model = Buffer.alloc(modelBytes);
  await fill({ probe: vm.probe, model }, 0, 4 * mib, 1000);
  const { snapshot_path: vmstate, mem_file_path: memoryPath } = await snapshot(vm, 'Full');
  await vm.close();
  return { binary, vmstate, memoryPath, image: await open(memoryPath), model };
}

export async function serve(image: MemoryImage, options?: ServeOptions): Promise<MemoryServer> {
  return closing(await image.serve(newPath('uffd'), options));
}

export function loadRequest(vmstate: string, server: MemoryServer): object {
  const mem_backend = { backend_type: 'Uffd', backend_path: server.path };
  return { snapshot_path: vmstate, mem_backend, resume_vm: true };
}

export async function loadFrom(server: MemoryServer, { binary, vmstate, model }: Instant): Promise<Member> {
  const vm = await start(binary);
  await vm.must('PUT', '/snapshot/load', loadRequest(vmstate, server));
  const guest = await server.accept();
  onTestFinished(() => guest.close());
  return { ...vm, binary, guest, model: Buffer.from(model) };
}

/** Leaves no server behind, so that only the VM uses the image. */
export async function load(instant: Instant, options?: ServeOptions): Promise<Member> {
  await using server = await serve(instant.image, options);
  return await loadFrom(server, instant);
}

export async function fork(vm: Member, options?: FreezeOptions): Promise<Captured> {
  const vmstate = newPath('vmstate');
  await vm.guest.protectAhead();
  await vm.must('PATCH', '/vm', paused);
  try {
    await saveVmstate(vm.apiSocket, vmstate);
    const capture = closing(await vm.guest.freeze(options));
    return { ...capture, binary: vm.binary, vmstate, model: Buffer.from(vm.model) };
  } finally {
    await vm.must('PATCH', '/vm', resumed);
  }
}

type Modelled = Pick<Member, 'probe' | 'model'>;

export async function fill(vm: Modelled, offset: number, length: number, seed: number, stride = 1) {
  await vm.probe.fill({ offset, length, seed, stride });
  fillPattern(vm.model.subarray(offset, offset + length), offset, seed, stride);
}

export async function discard(vm: Modelled, offset: number, length: number): Promise<void> {
  await vm.probe.discard({ offset, length });
  vm.model.fill(0, offset, offset + length);
}

/** The guest itself reads every byte of its model. */
export async function expectGuest({ probe, model }: Modelled): Promise<void> {
  expect(await probe.checksum({ length: model.length })).toBe(checksumOf(model, 0));
}

export async function expectInstant({ image, model }: Instant): Promise<void> {
  expectBytes(await image.read(arenaFileOffset, model.length), model);
}

export async function expectKilled(vm: Pick<TestVm, 'exited'>): Promise<void> {
  expect(await vm.exited).toEqual({ code: null, signal: 'SIGKILL' });
}
