import { Host, type RemoteOptions, type Vm } from 'vmfork';
import { bootVm, mib, type Pattern, pageBytes, probeOf, verifyPattern } from '../guest.js';
import { effort, type Lab, openHost, type Suite, scratch } from '../lab.js';
import { BucketProxy, roundTripsInARow } from '../remote/proxy.js';
import { startBucket, whyNoBucket } from '../remote/seaweed.js';
import { atLeast, atMost } from '../results.js';
import { type Figures, sample, single, summariseEach } from '../sampling.js';

type Start = Record<'untilTouchedMs' | 'requests' | 'roundTripsInARow' | 'fetchedMiB', number>;

interface Setting {
  lab: Lab;
  proxy: BucketProxy;
  pattern: Pattern;
  workingSetMiB: number;
}

const network = { delayMs: 21, bytesPerSecond: 125e6 };
const changedMiB = 10;

/** Starts and pushes through a bucket behind a slow network. */
export const remoteSuite: Suite = async (lab) => {
  if (whyNoBucket) return { tables: [], targets: [], skipped: [`all of it, since ${whyNoBucket}`] };
  await using bucket = await startBucket({ parent: lab.diskDir });
  using proxy = await BucketProxy.open(bucket.endpoint, network);
  const remote = bucket.options('bench', { endpoint: proxy.endpoint });
  const pattern = { mib: lab.quick ? 16 : 1024, seed: 1 };
  const setting = { lab, proxy, pattern, workingSetMiB: lab.quick ? 0.25 : 32 };

  lab.progress('pushing');
  await using origin = await openHost(lab, { remote, pool: undefined });
  const pushedMiB = await pushAll(setting, origin.host);
  await origin.host.close();

  const fromEmpty = async (name: string, more: Partial<RemoteOptions>, downloads = false): Promise<Start> => {
    await using dir = await scratch(lab.dir);
    return await start(setting, dir.path, { ...remote, ...more }, name, downloads);
  };
  lab.progress('cold, second and local starts');
  const [cold, second, local]: [Start[], Start[], Start[]] = [[], [], []];
  for (let turn = 0; turn < (lab.quick ? 1 : 9); turn++) {
    await using dir = await scratch(lab.dir);
    cold.push(await start(setting, dir.path, remote, 'rehearsed'));
    second.push(await start(setting, dir.path, remote, 'rehearsed'));
    local.push(await start(setting, origin.host.dir, false, 'base'));
  }
  lab.progress('the baselines');
  const rows = {
    'an empty cache': summariseEach(cold),
    'the second start': summariseEach(second),
    'a local snapshot': summariseEach(local),
    // With no room in the cache, nothing is fetched in the background.
    '256 KiB for each fault': await sample(effort(lab, 1), () => fromEmpty('plain', { cacheBytes: 0 })),
    'downloading it all': await sample(effort(lab, 3), () => fromEmpty('plain', {}, true)),
  } satisfies Record<string, Figures<keyof Start>>;
  const ms = (name: keyof typeof rows): number => rows[name].untilTouchedMs.p50;
  const empty = rows['an empty cache'];
  return {
    tables: [
      {
        title: `Until a guest has touched ${setting.workingSetMiB} MiB scattered over ${pattern.mib} MiB`,
        rows: Object.entries(rows).map(([method, figures]) => ({ labels: { method }, figures })),
      },
      {
        title: 'Pushing a child',
        rows: [{ labels: { changedMiB }, figures: { pushedMiB: single(pushedMiB) } }],
      },
    ],
    targets: [
      atLeast(
        8,
        '256 KiB for each fault, over a start from an empty cache',
        ms('256 KiB for each fault') / ms('an empty cache'),
      ),
      atLeast(
        5,
        'Downloading it all, over a start from an empty cache',
        ms('downloading it all') / ms('an empty cache'),
      ),
      atMost(12, 'Round trips in a row, from an empty cache', empty.roundTripsInARow.p50),
      atMost(2, 'Bytes fetched, over the working set', empty.fetchedMiB.p50 / setting.workingSetMiB),
      atMost(1.1, 'The second start, over a local snapshot', ms('the second start') / ms('a local snapshot')),
      atMost(1.2, "Bytes of a child's push, over those that it changed", pushedMiB / changedMiB),
    ],
  };
};

function touch({ pattern, workingSetMiB }: Setting, vm: Vm): Promise<unknown> {
  return probeOf(vm).touch({ mib: pattern.mib, order: 'random', pages: (workingSetMiB * mib) / pageBytes });
}

/** Gives the MiB that the child's push sent. */
async function pushAll(setting: Setting, host: Host): Promise<number> {
  const { lab, proxy, pattern } = setting;
  await using vm = await bootVm(host, lab.guest, pattern.mib + 16);
  const probe = probeOf(vm);
  await probe.fill(pattern);
  await using base = await vm.snapshot({ name: 'base' });
  await host.snapshots.push(base, { name: 'plain', rehearse: false });
  await host.snapshots.push(base, {
    name: 'rehearsed',
    rehearse: async (copy) => {
      await using fork = await host.restore(copy);
      await touch(setting, fork.children[0] as Vm);
    },
  });
  await probe.fill({ mib: changedMiB, seed: 2 });
  await using child = await vm.snapshot({ name: 'child' });
  proxy.exchanges.length = 0;
  await host.snapshots.push(child);
  return proxy.exchanges.reduce((sum, { sentBytes }) => sum + sentBytes, 0) / mib;
}

/** Each start has a new host, with no snapshot open, no connection and one ready process. */
async function start(
  setting: Setting,
  dir: string,
  remote: RemoteOptions | false,
  name: string,
  downloads = false,
): Promise<Start> {
  const { lab, proxy, pattern } = setting;
  await using host = await Host.open({ firecracker: lab.firecracker, pool: 0, dir, remote });
  await (await bootVm(host, lab.guest, 16)).close();
  await host.warm({ count: 1 });
  proxy.exchanges.length = 0;
  const began = performance.now();
  if (downloads) await (await (await host.snapshots.get(name)).keep()).close();
  await using fork = await host.restore(name);
  const [vm] = fork.children as [Vm];
  await touch(setting, vm);
  const figures = {
    untilTouchedMs: performance.now() - began,
    requests: proxy.exchanges.length,
    roundTripsInARow: roundTripsInARow(proxy.exchanges),
    fetchedMiB: proxy.exchanges.reduce((sum, { receivedBytes }) => sum + receivedBytes, 0) / mib,
  };
  await verifyPattern(probeOf(vm), pattern, 0);
  return figures;
}
