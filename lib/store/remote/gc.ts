// A push writes its hold and then waits until there is no sweep. gc writes its sweep and then reads the holds.
// So a push never counts on an object that gc is about to free.
import { setTimeout as sleep } from 'node:timers/promises';
import { z } from 'zod/v3';
import { VmforkError } from '../../base/errors.js';
import { linkSignals } from '../../base/scope.js';
import { abortable } from '../../base/waiting.js';
import type { Bucket, Listed } from '../../remote/bucket.js';
import { Marker } from '../../remote/marker.js';
import type { Garbage } from '../file-system.js';
import { layerFile } from '../layout.js';
import { inTurns } from './downloads.js';
import { idKey, type RemoteManifest, readManifest } from './format.js';
import { allLayers } from './state-parts.js';

export const holdsFolder = 'holds';
const sweepsFolder = 'sweeps';
const sweepSeconds = 60;
const sweepPollMs = 250;
const maxHoldBytes = 16 * 2 ** 20;
/** Anything else below the prefix is somebody else's. Its first group is what a manifest or a hold names. */
const ownKey = /^(?:(layers\/[0-9a-f]{32})\/(?:\d+|start-[0-9a-f]{32})|snapshots\/snap-[0-9a-f]{16})$/;
const markerKey = /^(holds|sweeps)\/\d+-[0-9a-f-]{36}$/;

export async function waitForSweeps(bucket: Bucket, signal: AbortSignal): Promise<void> {
  while ((await markersIn(bucket, sweepsFolder, signal)).some(Marker.isLive))
    await abortable(sleep(sweepPollMs), signal);
}

export async function readNames(bucket: Bucket, signal: AbortSignal): Promise<RemoteManifest[]> {
  const keys = (await bucket.list('names', signal)).map(({ key }) => key);
  return readManifests(
    bucket,
    keys.filter((key) => /^names\/[0-9a-f]{64}$/.test(key)),
    signal,
  );
}

/** Frees nothing if a manifest cannot be read, since that may name anything. */
export async function collect(bucket: Bucket, dryRun: boolean, signal: AbortSignal): Promise<Garbage[]> {
  await using sweep = dryRun ? undefined : new Marker(bucket, sweepsFolder, sweepSeconds);
  if (sweep) await abortable(sweep.write(), signal);
  const holds = await markersIn(bucket, holdsFolder, signal);
  const needed = new Set(
    (await inTurns(holds.filter(Marker.isLive), ({ key }) => readHold(bucket, key, signal))).flat(),
  );
  // Only now, since a push writes its name before it removes its hold.
  const named = await readNames(bucket, signal);
  for (const { id } of named) needed.add(idKey(id));
  const byId = await readManifests(
    bucket,
    [...needed].filter((key) => key.startsWith('snapshots/')),
    signal,
  );
  for (const { id } of [...named, ...byId].flatMap(allLayers)) needed.add(layerFile(id));

  const unneeded = async (folder: string): Promise<Listed[]> =>
    (await bucket.list(folder, signal)).filter(({ key }) => {
      const match = ownKey.exec(key);
      return match && !needed.has(match[1] ?? key);
    });
  const markers = [...holds, ...(await markersIn(bucket, sweepsFolder, signal))];
  // Manifests go before what they name.
  const rounds = [
    await unneeded('snapshots'),
    [...(await unneeded('layers')), ...markers.filter((marker) => !Marker.isLive(marker))],
  ];
  for (const doomed of sweep ? rounds : []) {
    await inTurns(doomed, async ({ key }) => {
      using stop = linkSignals(signal, sweep?.guard());
      await bucket.delete(key, stop.signal);
    });
  }
  return rounds.flat().map(({ key, bytes }) => ({ path: `${bucket.url}/${key}`, bytes }));
}

async function markersIn(bucket: Bucket, folder: string, signal: AbortSignal): Promise<Listed[]> {
  return (await bucket.list(folder, signal)).filter(({ key }) => markerKey.test(key));
}

async function readManifests(bucket: Bucket, keys: string[], signal: AbortSignal): Promise<RemoteManifest[]> {
  const manifests = await inTurns(keys, (key) => readManifest(bucket, key, signal));
  return manifests.filter((manifest) => manifest !== undefined);
}

async function readHold(bucket: Bucket, key: string, signal: AbortSignal): Promise<string[]> {
  const bytes = await bucket.get(key, maxHoldBytes, signal);
  try {
    return bytes ? z.array(z.string()).parse(JSON.parse(bytes.toString())) : [];
  } catch (cause) {
    throw new VmforkError('LAYER_DAMAGED', `${bucket.url}/${key} is damaged. Delete it.`, { cause });
  }
}
