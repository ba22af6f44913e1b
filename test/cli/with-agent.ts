import { simulatedDaemon } from '../daemon/setup.js';
import { startAgent } from '../sandbox/agent/setup.js';
import { shell } from './setup.js';

/** The real daemon, in this process. Each of its VMs is simulated, and has the real agent as a host process. */
export async function withAgents(...names) {
  const sh = shell();
  const agents = {};
  for (const name of names)
    agents[name] = await startAgent({}, { env: [`WHO=${name}`, `PATH=${process.env.PATH}`] });
  const { client, guests } = await simulatedDaemon({ dir: sh.dir });
  for (const name of names) {
    guests.next = agents[name];
    await client.call('restore', { from: 'image', name });
  }
  guests.next = undefined;
  return { ...sh, client, guests: agents };
}
