import { onTestFinished } from 'vitest';
import { Store } from 'vmfork';
import { probeGuest, simulator } from 'vmfork/testing';
import { Holder } from '#lib/cli/holder/holder.js';
import { VmManager } from '#lib/cli/holder/vm-manager.js';
import { startAgent } from '../sandbox/agent/setup.js';
import { shell } from './setup.js';

/** The real holder, in this process. Each of its VMs is simulated, and has the real agent as a host process. */
export async function withAgents(...names) {
  const sh = shell();
  const guests = {};
  class ManagerWithAgents extends VmManager {
    async guestOf(vm) {
      return guests[vm.name];
    }
  }
  const manager = new ManagerWithAgents(await Store.open({ dir: sh.dir }));
  const host = await manager.hostFor(simulator);
  for (const name of names) {
    guests[name] = await startAgent({}, { env: [`WHO=${name}`, `PATH=${process.env.PATH}`] });
    await host.boot({ ...probeGuest, memoryMiB: 16, name });
  }
  const holder = await Holder.open(manager);
  onTestFinished(() => {
    holder.leave();
    return holder.left;
  });
  return { ...sh, guests };
}
