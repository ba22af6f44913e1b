import { once } from 'node:events';
import { type AddressInfo, connect, createServer, type Socket } from 'node:net';
import { join } from 'node:path';
import { vi } from 'vitest';
import { startPostgres, whyNoPostgres } from '#lib/bench/fleet/postgres.js';
import { DaemonClient } from '#lib/daemon/client.js';
import { Daemon } from '#lib/daemon/daemon.js';
import { daemonPaths } from '#lib/daemon/paths.js';
import { startGateway } from '#lib/e2b/gateway.js';
import { Fleet } from '#lib/fleet/fleet.js';
import { Database } from '#lib/fleet/tables/database.js';
import { atEnd } from '../lifetime.js';
import { makeDirectory } from '../sandbox/agent/setup.js';
import { simulatedGuests, storeImage } from '../sandbox/simulated.js';
import { startBucket, whyNoBucket } from '../support/bucket.js';
import { storeProbe } from './probe.js';

export const whyNoFleet = whyNoPostgres ?? whyNoBucket;
export const leaseMs = 8000;
const apiKey = `e2b_${'5a'.repeat(20)}`;

/** Leads to the database, and can drop the answer to a statement that has committed. */
async function relayTo(url: string) {
  const target = new URL(url);
  const relay = { url: '', dropAnswerTo: undefined as string | undefined };
  const server = createServer({ noDelay: true }, (client) => {
    const upstream = connect({ port: Number(target.port), host: target.hostname, noDelay: true });
    const both = (act: (socket: Socket) => unknown) => [client, upstream].map(act);
    both((socket) => socket.on('error', () => {}).on('close', () => both((each) => each.destroy())));
    client.pipe(upstream).pipe(client);
    client.on('data', (chunk) => {
      if (!relay.dropAnswerTo || !chunk.includes(relay.dropAnswerTo)) return;
      relay.dropAnswerTo = undefined;
      // Z is "ready for a query", which follows the commit.
      upstream
        .unpipe(client)
        .on('data', (answer) => answer.includes('Z\0\0\0\x05') && upstream.destroy())
        .resume();
    });
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  atEnd(() => void server.close());
  relay.url = url.replace(target.port, String((server.address() as AddressInfo).port));
  return relay;
}

/**
 * Three hosts in this process, with simulated guests, room for four each, and two snapshots to publish. The agent of "image"
 * is a process of this machine, so a pause drops the wrong memory as free. "probe" has no agent.
 */
export async function simulatedFleet() {
  const keep = (service) => {
    atEnd(() => service[Symbol.asyncDispose]());
    return service;
  };
  const [postgres, bucket] = await Promise.all([startPostgres().then(keep), startBucket().then(keep)]);
  const [guests, relay, db] = [
    await simulatedGuests(),
    await relayTo(postgres.url),
    keep(new Database(postgres.url)),
  ];
  for (const [name, value] of Object.entries({ ...bucket.env, VMFORK_REMOTE: bucket.url }))
    vi.stubEnv(name, value);

  const start = async (name: string) => {
    const dir = join(await makeDirectory(), 'store');
    if (name === 'a') await storeImage(dir, guests.binary).then(() => storeProbe(dir, guests.binary));
    const daemon = await Daemon.open({ dir, firecracker: guests.binary, stays: true, pool: 0 });
    const settings = { database: relay.url, name, address: '127.0.0.1', port: 0, capacityMiB: 64, leaseMs };
    const fleet = await Fleet.join(daemon.manager, settings, { info() {}, warn() {} });
    const secret = await fleet.secret('tokens');
    const gateway = await startGateway(
      { dir, apiKey, secret, isFleet: true, logLevel: 'silent' },
      { host: '127.0.0.1', port: 0 },
    );
    const client = new DaemonClient(daemonPaths(dir).fleetSocket);
    atEnd(async () => {
      await gateway.close();
      client.close();
      await fleet.leave();
      daemon.leave();
      await daemon.left;
    });
    const url = `http://127.0.0.1:${gateway.port}`;
    const running = () => daemon.manager.running().map(({ id }) => id);
    return {
      name,
      dir,
      daemon,
      client,
      running,
      url,
      sdk: { apiUrl: url, sandboxUrl: url, apiKey, domain: 'localhost' },
    };
  };
  const hosts = await Promise.all(['a', 'b', 'c'].map(start));
  const ownerOf = (id: string) => hosts.find((host) => host.running().includes(id));
  return {
    postgres,
    bucket,
    db,
    relay,
    hosts,
    ownerOf,
    strangersTo: (id: string) => hosts.filter((host) => host !== ownerOf(id)),
  };
}
