// Sandboxes without Linux: the simulator's vsock leads to the real agent, which runs as a host process.
import { connect } from 'node:net';
import { join } from 'node:path';
import { onTestFinished } from 'vitest';
import { Host } from 'vmfork';
import { Sandbox } from 'vmfork/sandbox';
import { probeGuest, simulator } from 'vmfork/testing';
import { toLabels } from '#lib/sandbox/label.js';
import { script } from '../vm/setup.js';
import { makeDirectory, serve, startAgent } from './agent/setup.js';

/**
 * A process on the host cannot be copied. So each VM gets a new agent, unless `next` names one for it. The
 * agent of a parent that is paused or gone is then just what a child would have.
 */
export async function simulatedGuests() {
  const agents = new Map();
  const guests = { next: undefined, binary: '', agentOf: ({ pid }) => agents.get(pid) };
  const socket = await serve((vsock) => {
    vsock.once('data', async (first) => {
      const end = first.indexOf('\n');
      const pid = Number(first.subarray(0, end));
      vsock.pause().unshift(first.subarray(end + 1));
      if (!agents.has(pid)) agents.set(pid, guests.next ?? startAgent());
      const agent = connect((await agents.get(pid)).socket).on('error', () => vsock.destroy());
      vsock.on('close', () => agent.destroy());
      vsock.pipe(agent).pipe(vsock);
    });
  });
  guests.binary = script(`VMFORK_SIMULATOR_VSOCK='${socket}' exec '${simulator}' "$@"`);
  return guests;
}

/** Keeps a snapshot that passes for a sandbox's. */
export async function storeImage(dir, firecracker, name = 'image') {
  await using host = await Host.open({ dir, firecracker, pool: 0 });
  const labels = toLabels({ envs: {}, settings: {}, positions: [] });
  const vm = await host.boot({ ...probeGuest, memoryMiB: 16, vsock: true, labels });
  await (await vm.snapshot({ name })).close();
}

export async function simulatedSandbox(options = {}) {
  const guests = await simulatedGuests();
  const dir = join(await makeDirectory(), 'store');
  await storeImage(dir, guests.binary);
  const host = await Host.open({ dir, firecracker: guests.binary, pool: 0 });
  onTestFinished(() => host.close());
  return { host, guests, box: await Sandbox.create(host, 'image', options) };
}
