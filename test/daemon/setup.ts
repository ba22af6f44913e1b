import { join } from 'node:path';
import { DaemonClient } from '#lib/daemon/client.js';
import { Daemon } from '#lib/daemon/daemon.js';
import { daemonPaths } from '#lib/daemon/paths.js';
import { atEnd } from '../lifetime.js';
import { makeDirectory } from '../sandbox/agent/setup.js';
import { simulatedGuests, storeImage } from '../sandbox/simulated.js';

/** A daemon in this process, whose store has an image named "image". `open` starts its successor. */
export async function simulatedDaemon(settings = {}) {
  const guests = await simulatedGuests();
  const dir = settings.dir ?? join(await makeDirectory(), 'store');
  await storeImage(dir, guests.binary);
  const client = new DaemonClient(daemonPaths(dir).socket);
  let daemon: Daemon;
  const open = async () => {
    daemon = await Daemon.open({ dir, firecracker: guests.binary, stays: true, ...settings });
  };
  const leave = () => {
    daemon.leave();
    return daemon.left;
  };
  await open();
  // It runs before the agents that were started earlier end, and after those that were started later.
  atEnd(async () => {
    for (const { id } of await client.call('listVms', {}).catch(() => []))
      await client.call('kill', { vm: id, force: true });
    client.close();
    await leave();
  });
  return { dir, client, guests, open, leave };
}
