// Three servers in network namespaces, on Firecracker, under seeded faults. VMFORK_TEST_FLEET_SEEDS=1,2,3 runs more.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { expect, test } from 'vitest';
import { Store } from 'vmfork';
import { unless } from '#lib/base/errors.js';
import { startPostgres, whyNoPostgres } from '#lib/bench/fleet/postgres.js';
import { DaemonClient } from '#lib/daemon/client.js';
import { daemonPaths } from '#lib/daemon/paths.js';
import { askAdmin } from '#lib/fleet/calls.js';
import { Database } from '#lib/fleet/tables/database.js';
import { eventually, main } from '../cli/setup.js';
import { atEnd } from '../lifetime.js';
import { whyNoLab } from '../network/lab/lab.js';
import { startBucket, whyNoBucket } from '../support/bucket.js';
import { lazyBenches, scratchDir } from '../vm/setup.js';
import { type History, violationsOf } from './checker.js';
import { makeNetwork } from './network.js';
import { read, storeProbe } from './probe.js';
import { seeded, Workload } from './workload.js';

const { binary, skip } = lazyBenches.at(-1);
const whyNot = skip ?? whyNoLab() ?? whyNoPostgres ?? whyNoBucket;
const seeds = (process.env.VMFORK_TEST_FLEET_SEEDS ?? '1').split(',').map(Number);

test('the checker finds two owners, old bytes and a loss', () => {
  const run = (host, from, to) => ({ vm: 'v', host, from, to });
  const sound = {
    runs: [run('a', 0, 5), run('b', 5, 9)],
    reads: [{ what: 's', allowed: [1, 2], found: 2 }],
    stored: ['s'],
  };
  expect(violationsOf(sound)).toEqual([]);
  expect(violationsOf({ ...sound, runs: [run('a', 0, 6), run('b', 5, 9)] })).toEqual([
    'v ran on a and b at once',
  ]);
  expect(violationsOf({ ...sound, reads: [{ what: 's', allowed: [2], found: 1 }] })).toEqual([
    's held 1, and not 2',
  ]);
  expect(violationsOf({ ...sound, reads: [] })).toEqual(['s was lost']);
});

function server(name: string, node, env: object) {
  const dir = join(scratchDir(), 'store');
  const paths = daemonPaths(dir);
  const host = {
    ...{ name, dir, ...node, log: '', killedAt: [], child: undefined, exited: undefined },
    fleet: new DaemonClient(paths.fleetSocket),
    own: new DaemonClient(paths.socket),
    async start() {
      const flags = [
        '--name',
        name,
        '--host',
        node.address,
        '--lease',
        '3s',
        '--pool',
        '0',
        '--no-limits',
        '--no-jailer',
      ];
      const [program, ...args] = [
        ...node.enter,
        process.execPath,
        main,
        '--dir',
        dir,
        '--json',
        'serve',
        ...flags,
      ];
      host.child = spawn(program, args, { env });
      host.child.stderr.on('data', (chunk) => (host.log += chunk));
      host.exited = once(host.child, 'exit');
      const died = host.exited.then(() => Promise.reject(new Error(host.log)));
      return JSON.parse((await Promise.race([once(host.child.stdout, 'data'), died]))[0]);
    },
    async kill() {
      host.child?.kill('SIGKILL');
      await host.exited;
      host.killedAt.push(Date.now());
    },
    /** A killed daemon cannot record the end of its VMs, which die with it. */
    async runs(): Promise<History['runs']> {
      await using store = await Store.open({ dir });
      return (await store.lineage.find({ kind: 'run' })).map(({ vm, createdAt, ended }) => {
        const from = Date.parse(createdAt);
        const ends = [Date.parse(ended?.at ?? '2999-01-01'), ...host.killedAt.filter((at) => at > from)];
        return { vm, host: name, from, to: Math.min(...ends) };
      });
    },
  };
  atEnd(() => host.kill().finally(() => [host.fleet, host.own].map((client) => client.close())));
  return host;
}

async function startFleet() {
  const network = await makeNetwork(3);
  const keep = (service) => {
    atEnd(() => service[Symbol.asyncDispose]());
    return service;
  };
  const [postgres, bucket] = await Promise.all([
    startPostgres(network.address).then(keep),
    startBucket({ host: network.address }).then(keep),
  ]);
  const { PATH, VMFORK_NATIVE_DIR } = process.env;
  const env = {
    ...{ PATH, VMFORK_NATIVE_DIR, HOME: scratchDir(), VMFORK_FIRECRACKER: binary, ...bucket.env },
    ...{ VMFORK_DATABASE: postgres.url, VMFORK_REMOTE: bucket.url },
  };
  const hosts = network.nodes.map((node, index) => server(`host-${index}`, node, env));
  await storeProbe(hosts[0].dir, binary);
  const access = await Promise.all(hosts.map((host) => host.start()));
  await askAdmin(hosts[0].fleet, 'publish', { snapshot: 'probe', rehearse: false }, {});
  return { postgres, bucket, hosts, access };
}

for (const seed of seeds) {
  const title = `no sandbox has two owners, and nothing that was stored is lost, with seed ${seed}`;
  test.skipIf(whyNot)(whyNot ? `${title} (skipped: ${whyNot})` : title, { timeout: 600_000 }, async () => {
    const { postgres, bucket, hosts, access } = await startFleet();
    const pick = seeded(seed);
    const members = (asked) => askAdmin(asked.fleet, 'hosts', { all: true }, {});
    const living = async (asked) =>
      (await members(asked)).filter(({ state, hasLease }) => state !== 'dead' && hasLease);
    const whole = () => eventually(async () => (await living(hosts[0])).length).toBe(3);
    const statesOn = async (host) =>
      (await host.own.call('stats', {})).vms.map(({ id, state }) => ({ id, state }));
    /** A fault on a host that runs nothing would show nothing. */
    const victim = async () => {
      let busy = [];
      await eventually(async () => {
        busy = (await living(hosts[0])).filter(({ sandboxes }) => sandboxes > 0);
        return busy.length;
      }).toBeGreaterThan(0);
      const { id, name } = pick(busy);
      const other = hosts.find((host) => host.name !== name);
      const death = () =>
        eventually(async () => (await members(other)).find((row) => row.id === id).state).toBe('dead');
      return { host: hosts.find((host) => host.name === name), death };
    };
    const faults = {
      async kill() {
        const { host, death } = await victim();
        await host.kill();
        await Promise.all([host.start(), death()]);
      },
      async cut() {
        const { host, death } = await victim();
        await host.cut();
        await death();
        await eventually(() => host.fleet.call('health', {}).catch(({ message }) => message)).toMatch(
          'cut off',
        );
        const zombies = (await statesOn(host)).filter(({ state }) => state === 'paused').map(({ id }) => id);
        await eventually(async () =>
          (await statesOn(host)).filter(({ state }) => state === 'running'),
        ).toEqual([]);
        await host.mend();
        await eventually(async () => (await statesOn(host)).filter(({ id }) => zombies.includes(id))).toEqual(
          [],
        );
      },
      async database() {
        await postgres.crash();
        await sleep(pick([200, 1000, 2000]));
        await postgres.start();
      },
    };

    const [workload, stop] = [new Workload(hosts.map(({ fleet }) => fleet)), new AbortController()];
    const clients = [1, 2, 3].map((number) => workload.runClient(seeded(1000 * seed + number), stop.signal));
    // One host after another takes nothing, so that wakes and forks have to move.
    const shuffle = async () => {
      await using db = new Database(postgres.url);
      const sql = `UPDATE vmfork.hosts SET state = CASE name WHEN $1 THEN 'draining' ELSE 'ready' END WHERE state <> 'dead'`;
      for (let turn = 0; !stop.signal.aborted; await sleep(300))
        await db.query(sql, hosts[turn++ % hosts.length].name).catch(unless('CLOSED'));
      await db.query(sql, '');
    };
    clients.push(shuffle());
    const progress = async (step, more) => {
      const goal = (workload.succeeded[step] ?? 0) + more;
      await eventually(() => workload.succeeded[step] ?? 0).toBeGreaterThanOrEqual(goal);
    };
    try {
      const withoutBucket = pick(Object.keys(faults));
      for (const left = Object.keys(faults); left.length > 0; ) {
        await Promise.all([whole(), progress('wake', 1), progress('write', 1)]);
        const [name] = left.splice(left.indexOf(pick(left)), 1);
        // SeaweedFS takes 15 s to come back, so one of the other faults happens meanwhile.
        await Promise.all([faults[name](), name === withoutBucket && bucket.stop().then(bucket.start)]);
      }
      await Promise.all([
        whole(),
        progress('wake', 1),
        progress('snapshot', workload.succeeded.snapshot ? 0 : 1),
      ]);
    } finally {
      stop.abort();
      await Promise.all(clients);
    }
    await workload.readBack(hosts[2].fleet);

    // A host that is told to stop hands its sandboxes on, and the others' gateways have the same key.
    const [{ id: vm, host: owner }] = (await hosts[0].fleet.call('restore', { from: 'probe' })).vms;
    const { name } = (await living(hosts[0])).find(({ id }) => id === owner);
    const [leaving, staying] = [
      hosts.find((host) => host.name === name),
      hosts.find((host) => host.name !== name),
    ];
    leaving.child.kill('SIGTERM');
    expect((await leaving.exited)[0], leaving.log).toBe(0);
    const url = `${access[hosts.indexOf(staying)].E2B_API_URL}/v1/vms/${vm}`;
    const reply = await fetch(url, { headers: { 'x-api-key': access[hosts.indexOf(leaving)].E2B_API_KEY } });
    expect(await reply.json()).toMatchObject({ state: 'running' });
    expect(await read(staying.fleet, vm)).toBe(0);

    for (const host of hosts.filter((host) => host !== leaving)) await host.own.call('listVms', {});
    const runs = (await Promise.all(hosts.map((host) => host.runs()))).flat();
    expect([
      ...violationsOf({ runs, reads: workload.reads, stored: workload.stored }),
      ...workload.surprises,
    ]).toEqual([]);
    expect(runs.filter((run) => run.vm === vm)).toHaveLength(2);
    expect(hosts.map(({ log }) => log).join('')).not.toContain(access[0].E2B_API_KEY);
  });
}
