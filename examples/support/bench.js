// What lets the examples run anywhere: a temporary directory, and Firecracker or else the simulator.
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { Host, VmforkError } from 'vmfork';
import { probeGuest, simulator } from 'vmfork/testing';

export const dir = mkdtempSync(join(tmpdir(), 'vmfork-example-'));
process.once('exit', () => rmSync(dir, { recursive: true, force: true }));

/** The path of a Firecracker that boots here, and forks live if that is asked for, or of the simulator. */
export async function chooseFirecracker({ live = false } = {}) {
  let host;
  let obstacle;
  try {
    host = await Host.open({ dir: join(dir, 'trial'), pool: 0 });
    const vm = await host.boot({ ...probeGuest, memoryMiB: 32 });
    if (live) obstacle = vm.stats().whyNotLive;
  } catch (error) {
    if (!(error instanceof VmforkError)) throw error;
    obstacle = error.message;
  } finally {
    await host?.close();
  }
  console.log(obstacle ? `This run is simulated. ${obstacle}` : `Using ${host.firecracker.description}.`);
  return obstacle ? simulator : host.firecracker.path;
}
