import type { Command } from 'commander';
import { unless, VmforkError } from '../../base/errors.js';
import { pickSnapshot, shortId } from '../../daemon/names.js';
import type { PushOptions, Remote, Store } from '../../index.js';
import { forEach } from '../batch.js';
import { action, type Context, examples, library, openStore } from '../context.js';
import { counted, formatAge, formatBytes, formatMetadata, table } from '../text.js';
import { parseName } from '../values.js';

export function addPush(group: Command): void {
  group
    .command('push')
    .description('upload what the bucket in VMFORK_REMOTE lacks of a snapshot')
    .argument('<snapshot>', 'a name or an id')
    .option('--name <name>', 'its name in the bucket (default: the one that it has here)', parseName)
    .option('--replace', 'take the name over from another snapshot')
    .option('--no-rehearse', 'do not run it for a moment to find what a start touches')
    .addHelpText('after', examples('VMFORK_REMOTE=s3://bucket/prefix vmfork snapshot push logged-in'))
    .action(action(push));
}

/** It runs here and not in the daemon, which may have been started with another bucket or older credentials. */
async function push(
  context: Context,
  word: string,
  given: { name?: string; replace?: boolean; rehearse: boolean },
): Promise<void> {
  const { output, signal, dir, firecracker } = context;
  await using store = await openStore(context);
  const { url } = remoteOf(store);
  const { reference } = pickSnapshot(word, await store.snapshots.list({ signal }));
  const options: PushOptions = {
    ...{ name: given.name, replace: given.replace, signal },
    onProgress: ({ uploadedBytes, totalBytes }) =>
      output.progress(`Pushing: ${formatBytes(uploadedBytes)} of ${formatBytes(totalBytes)}`),
  };
  output.progress('Pushing');
  const [{ Host }, { Sandbox }] = await Promise.all([library(), import('../../sandbox/index.js')]);
  await using host = given.rehearse
    ? await Host.open({ dir, firecracker, pool: 0, signal }).catch(unless('FIRECRACKER_NOT_FOUND'))
    : undefined;
  const { snapshots } = host ?? store;
  await using snapshot = await snapshots.get(reference, { signal });
  const pushed = await (host && Sandbox.isSandbox(snapshot)
    ? Sandbox.push(host, snapshot, options)
    : snapshots.push(snapshot, options));
  await output.result(pushed, [pushed.id]);
  output.remark(`Pushed ${pushed.name} to ${url}, which took ${formatBytes(pushed.uploadedBytes)}.`);
}

export async function listRemote(context: Context, quiet: boolean | undefined): Promise<void> {
  await using store = await openStore(context);
  const found = await remoteOf(store).list({ signal: context.signal });
  const rows = found.map(({ id, name, memoryBytes, bytes, pushedAt, metadata }) => [
    ...[shortId(id), name, formatBytes(memoryBytes), formatBytes(bytes)],
    ...[formatAge(pushedAt), formatMetadata(metadata)],
  ]);
  await context.output.result(found, () =>
    quiet
      ? [...new Set(found.map(({ id }) => id))]
      : table([['ID', 'NAME', 'MEMORY', 'SIZE', 'AGE', 'METADATA'], ...rows]),
  );
}

export async function removeRemote(context: Context, names: string[]): Promise<number> {
  await using store = await openStore(context);
  const remote = remoteOf(store);
  const known = new Map(
    (await remote.list({ signal: context.signal }).catch(unless('LAYER_DAMAGED')))?.map(({ name, id }) => [
      name,
      id,
    ]),
  );
  const doomed = names.map((name) => ({ id: known.get(name) ?? name, name }));
  return await forEach(context, doomed, 'Removing', async ({ name }) => {
    await remote.delete(name, { signal: context.signal });
    return {};
  });
}

export async function collectRemote(context: Context, dryRun: boolean): Promise<void> {
  await using store = await openStore(context);
  context.output.progress('Collecting garbage');
  const report = await remoteOf(store).gc({ dryRun, signal: context.signal });
  await context.output.result({ ...report, dryRun }, [
    `${dryRun ? 'Would free' : 'Freed'} ${formatBytes(report.freedBytes)} in ${counted(report.removed.length, 'object')}.`,
  ]);
}

function remoteOf({ remote }: Store): Remote {
  if (remote) return remote;
  throw new VmforkError('INVALID_STATE', 'No bucket is named. Set VMFORK_REMOTE, as s3://bucket/prefix.');
}
