// A live fork of Firecracker processes that you start yourself, through vmfork/memory alone.
import assert from 'node:assert/strict';
import { join } from 'node:path';
import { MemoryImage, saveVmstate } from 'vmfork/memory';
import { Probe, probeGuest } from 'vmfork/testing';
import { chooseFirecracker, dir } from './support/bench.js';
import { startFirecracker } from './support/own-firecracker.js';

const binary = await chooseFirecracker({ live: true });
const at = (name) => join(dir, name);

async function load(name, vmstate, server) {
  const vm = await startFirecracker(binary, at(name));
  const backend = { backend_type: 'Uffd', backend_path: server.path };
  await vm.call('PUT', '/snapshot/load', { snapshot_path: vmstate, mem_backend: backend, resume_vm: true });
  return { ...vm, probe: new Probe(vm) };
}

// Only a VM that was loaded through userfaultfd forks live, so begin with an ordinary snapshot.
const booted = await startFirecracker(binary, at('booted'));
await booted.call('PUT', '/machine-config', { vcpu_count: 1, mem_size_mib: 64 });
await booted.call('PUT', '/boot-source', {
  kernel_image_path: probeGuest.kernel,
  boot_args: probeGuest.bootArgs,
});
await booted.call('PUT', '/actions', { action_type: 'InstanceStart' });
await new Probe(booted).ping();
await booted.call('PATCH', '/vm', { state: 'Paused' });
await booted.call('PUT', '/snapshot/create', {
  snapshot_path: at('base.state'),
  mem_file_path: at('base.mem'),
});
await booted.kill();

const base = await MemoryImage.open([at('base.mem')]);
const baseServer = await base.serve(at('base.uffd'));
const parent = await load('parent', at('base.state'), baseServer);
const guest = await baseServer.accept();
await parent.probe.fill({ mib: 16, seed: 1 });
const checksumAtFork = await parent.probe.checksum({ mib: 16 });
await parent.probe.startWriter({ offsetMiB: 16, mib: 1 });

// The fork. No memory is copied while the parent is paused.
await guest.protectAhead();
await parent.call('PATCH', '/vm', { state: 'Paused' });
await saveVmstate(parent.apiSocket, at('fork.state'));
const capture = await guest.freeze({ dir });
await parent.call('PATCH', '/vm', { state: 'Resumed' });

const forkServer = await capture.image.serve(at('fork.uffd'));
const children = await Promise.all(['a', 'b'].map((name) => load(name, at('fork.state'), forkServer)));

// What the parent writes from now on is its own, and each child holds one instant of the writer.
await parent.probe.fill({ mib: 16, seed: 2 });
assert.notEqual(await parent.probe.checksum({ mib: 16 }), checksumAtFork);
for (const { probe } of children) {
  assert.equal(await probe.checksum({ mib: 16 }), checksumAtFork);
  assert.equal((await probe.verifyWriter()).consistent, true);
}

// From here on the children no longer need the parent's process.
await capture.drained;
await Promise.all([parent, ...children].map((vm) => vm.kill()));
for (const resource of [forkServer, capture, guest, baseServer, base]) await resource.close();
console.log(`${children.length} children hold the instant of the fork, and the parent ran on.`);
