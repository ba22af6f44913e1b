// What the fragments in the reference pages take for granted.
import { copyFileSync } from 'node:fs';
import { Host, Store } from 'vmfork';
import { MemoryImage } from 'vmfork/memory';
import { Probe, probeGuest, simulator } from 'vmfork/testing';
import { startFirecracker } from '../../../examples/support/own-firecracker.js';
import { buildImage, Sandbox } from './sandbox.js';

export { report } from './report.js';

const opened = [];

/** @type {<Value>(make: () => Promise<Value>) => () => Promise<Value>} */
const once = (make) => {
  let made;
  return () => {
    if (!made) {
      made = make();
      opened.push(made);
    }
    return made;
  };
};

const options = { ...probeGuest, memoryMiB: 16 };
const host = once(() => Host.open());
const vm = once(async () => (await host()).boot(options));

/** A VM that vmfork did not start. Its API is at `${prefix}.sock`. */
export async function bootByHand(prefix) {
  const booted = await startFirecracker(simulator, prefix);
  await booted.call('PUT', '/machine-config', { vcpu_count: 1, mem_size_mib: 16, track_dirty_pages: true });
  await booted.call('PUT', '/boot-source', {
    kernel_image_path: options.kernel,
    boot_args: options.bootArgs,
  });
  await booted.call('PUT', '/actions', { action_type: 'InstanceStart' });
  return booted;
}

/** Firecracker's own files: a Full snapshot, and a Diff on top of it, each under both of the manual's names. */
const memoryFiles = once(async () => {
  const booted = await bootByHand('booted');
  await new Probe(booted).ping();
  await booted.call('PATCH', '/vm', { state: 'Paused' });
  const save = (snapshot_type, snapshot_path, mem_file_path) =>
    booted.call('PUT', '/snapshot/create', { snapshot_type, snapshot_path, mem_file_path });
  await save('Full', 'base.state', 'base.mem');
  copyFileSync('base.mem', 'full.mem');
  await save('Diff', 'vm.state', 'fork.diff');
  await save('Diff', 'vm.state', 'diff1.mem');
  await booted.kill();
});

/** By the name of the variable that a fragment uses and does not declare. */
export const values = {
  host,
  vm,
  other: once(() => Host.open({ dir: 'other' })),
  store: once(() => Store.open()),
  probe: async () => new Probe(await vm()),
  box: once(async () => {
    await buildImage(await host(), { from: 'python:3.12-slim', name: 'python' });
    return Sandbox.create(await host(), 'python');
  }),
  image: once(async () => {
    await memoryFiles();
    return MemoryImage.open(['base.mem']);
  }),
  options: async () => options,
  kernel: async () => options.kernel,
  dir: async () => '.',
  from: async () => 'python:3.12-slim',
  name: async () => 'python',
  untrustedText: async () => '$(false)',
};

/** Files and snapshots, by the name under which an example expects them. */
export const inputs = {
  'base.mem': memoryFiles,
  'full.mem': memoryFiles,
  'logged-in': once(async () => (await vm()).snapshot({ name: 'logged-in' })),
};

export async function close() {
  for (const value of await Promise.all(opened)) await value?.close();
}
