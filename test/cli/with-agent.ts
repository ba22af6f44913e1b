import { onTestFinished } from 'vitest';
import { Host } from 'vmfork';
import { probeGuest, simulator } from 'vmfork/testing';
import { Fleet } from '#lib/cli/holder/fleet.js';
import { Holder } from '#lib/cli/holder/holder.js';
import { startAgent } from '../sandbox/agent/setup.js';
import { shell } from './setup.js';

/** The real holder, in this process. Each of its VMs is simulated, and has the real agent as a host process. */
export async function withAgents(...names) {
  const sh = shell();
  const guests = {};
  class FleetWithAgents extends Fleet {
    async guestOf(vm) {
      return guests[vm.name];
    }
  }
  const fleet = new FleetWithAgents(await Host.open({ dir: sh.dir, firecracker: simulator, pool: 0 }));
  for (const name of names) {
    guests[name] = await startAgent({}, { env: [`WHO=${name}`, `PATH=${process.env.PATH}`] });
    await fleet.store.boot({ ...probeGuest, memoryMiB: 16, name });
  }
  const holder = await Holder.open(fleet);
  onTestFinished(() => {
    holder.leave();
    return holder.left;
  });
  return { ...sh, guests };
}
